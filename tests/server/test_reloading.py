import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

import rlexport
from tests.cases import assert_same
from tests.server.test_socket import ask
from tests.server.zoo import POLE, assert_error, lstm_steps, metric
from tests.servers import eventually, http_client, publish, serving

STEP = {"obs": lstm_steps()[0]["obs"], "reward": 1, "include": ["dist_inputs"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with serving(folder, "--poll", 0.05, "--device", "cpu") as server:
        assert_error(server.http.get("/readyz"), 503, "busy")
        assert_error(server.http.post("/act", json={"obs": POLE}), 503, "busy")
        server.folder = folder
        yield server
        assert "Traceback" not in server.log()


class Model:
    def __init__(self, server, name, http=None):
        self.server, self.name, self.folder = server, name, server.folder / name
        self.http = http or server.http

    def post(self, **body):
        return self.http.post("/act", json={"model": self.name, **STEP, "state": None, **body})

    def act(self, **body):
        return self.post(**body).raise_for_status().json()

    def await_version(self, version, artifact=None):
        def arrived():
            found = self.server.http.get(f"/models/{self.name}").json()
            return found.get("version") == version and (artifact is None or found["artifact"] == artifact.id)

        eventually(arrived)

    def await_log(self, words):
        eventually(
            lambda: any(self.name in line and words in line for line in self.server.log().splitlines())
        )


@pytest.fixture
def model(server, request):
    return Model(server, request.node.originalname)


def logits(artifact, steps=1):
    episode = rlexport.load(artifact).episode()
    return [episode.decide(STEP["obs"], 1).dist_inputs for _ in range(steps)][-1]


def test_the_highest_number_answers_and_any_can_be_asked_for(model, lstms):
    for label, artifact in zip(["000002", "9", "10", ".11"], lstms, strict=True):
        shutil.copytree(artifact, model.folder / label)
    model.await_version("10")
    for version, label, artifact in [(None, "10", 2), ("9", "9", 1), (2, "000002", 0), (lstms[1].id, "9", 1)]:
        reply = model.act(version=version)
        assert reply["version"] == label
        assert_same(reply["dist_inputs"], logits(lstms[artifact]))
    assert_error(model.post(version=11), 404, "not-found", "'10', '9', '000002'")
    assert_error(model.post(version=9, state=model.act()["state"]), 422, "bad-state", "version '9'")


def test_a_pin_rolls_back_and_a_bad_pin_changes_nothing(model, lstms):
    for number in (1, 2):
        publish(lstms[number], model.folder / str(number))
    model.await_version("2")
    (model.folder / "pin").write_text("1\r\n", "utf-16")
    model.await_version("1")
    listed = next(
        item for item in model.server.http.get("/models").json()["models"] if item["name"] == model.name
    )
    assert listed["pinned"] and [item["version"] for item in listed["versions"]] == ["1", "2"]
    (model.folder / "pin").write_text("17")
    model.await_log("not '17'")
    assert model.act()["version"] == "1"
    (model.folder / "pin").unlink()
    model.await_version("2")


def test_a_broken_version_is_logged_and_taken_once_it_is_whole(model, lstms, tmp_path):
    publish(lstms[0], model.folder / "1")
    model.await_version("1")
    broken = shutil.copytree(lstms[1], tmp_path / "broken", ignore=shutil.ignore_patterns("act.onnx"))
    publish(broken, model.folder / "2")
    model.await_log("act.onnx is missing")
    assert model.act()["version"] == "1"
    refused = model.post(version=2)
    assert_error(refused, 404, "not-found", "log")
    assert str(model.folder) not in refused.text
    shutil.copy(lstms[1].path / "default_policy/act.onnx", model.folder / "2/default_policy")
    model.await_version("2")
    text = model.server.http.get("/metrics").text
    assert metric(text, "reloads_total", model=model.name, outcome="loaded") == 1
    assert metric(text, "reloads_total", model=model.name, outcome="failed") >= 1


def test_damage_to_the_serving_version_does_not_fall_back_to_an_older_one(model, lstms):
    for number in (1, 2):
        publish(lstms[number], model.folder / str(number))
    model.await_version("2")
    (model.folder / "2/spec.json").write_text("{")
    model.await_log("damaged")
    assert_same(model.act()["dist_inputs"], logits(lstms[2]))


def test_an_episode_stays_on_its_artifact_until_that_is_gone(model, lstms):
    publish(lstms[0], model.folder)
    state = model.act()["state"]
    with connect(model.server.ws_url) as socket:
        ask(socket, model=model.name, state=None, **STEP)
        publish(lstms[1], model.folder)
        model.await_version(lstms[1].id)
        assert_same(model.act(state=state)["dist_inputs"], logits(lstms[0], 2))

        batch = {"observations": [STEP["obs"]] * 3, "states": [None, state, None], "rewards": [1] * 3}
        mixed = model.server.act(model=model.name, include=["dist_inputs"], **batch)
        assert mixed["versions"] == [lstms[1].id, lstms[0].id, lstms[1].id]
        assert_same(mixed["dist_inputs"], [logits(lstms[1]), logits(lstms[0], 2), logits(lstms[1])])

        publish(lstms[2], model.folder)
        model.await_version(lstms[2].id)
        assert_error(model.post(state=state), 409, "gone", lstms[0].id, '"state": null')
        assert_same(ask(socket, **STEP)["dist_inputs"], logits(lstms[0], 2))
        assert ask(socket, model=model.name, state=None, **STEP)["version"] == lstms[2].id


def test_no_request_fails_while_artifacts_are_replaced(model, lstms):
    for number in (1, 2):
        publish(lstms[number], model.folder / str(number))
    model.await_version("2")
    done, versions = threading.Event(), set()

    def keep_asking():
        # A client shared between threads may close a connection on which another thread has its reply.
        with http_client(model.server.url) as http:
            own = Model(model.server, model.name, http)
            while not done.is_set():
                versions.add(own.act()["version"])

    with ThreadPoolExecutor() as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        try:
            for artifact in [lstms[0], lstms[3]] * 3:
                publish(artifact, model.folder / "2")
                model.await_version("2", artifact)
        finally:
            done.set()
    assert [future.result() for future in asking] == [None, None] and versions == {"2"}


@pytest.mark.skipif(os.name == "nt", reason="Symlinks need a privilege there.")
def test_a_swapped_symlink_is_followed(model, lstms):
    for artifact in lstms[:2]:
        (model.server.folder / ".next").symlink_to(artifact)
        (model.server.folder / ".next").replace(model.folder)
        model.await_version(artifact.id)
        assert_same(model.act()["dist_inputs"], logits(artifact))


def test_a_new_replica_goes_on_with_episodes_of_older_and_newer_versions(tmp_path, lstms):
    for number in range(3):
        publish(lstms[number], tmp_path / str(number))
    with serving(tmp_path, "--poll", 1000, "--device", "cpu") as server:
        versions = server.http.get("/models").json()["models"][0]["versions"]
        assert [(item["version"], item["loaded"]) for item in versions] == [
            ("2", True),
            ("1", True),
            ("0", False),
        ]
        publish(lstms[3], tmp_path / "3")
        for number, artifact in enumerate(lstms):
            episode = rlexport.load(artifact).episode()
            episode.act(STEP["obs"])
            reply = server.act(**STEP, state=episode.state)
            assert reply["version"] == str(number)
            assert_same(reply["dist_inputs"], logits(artifact, 2))


@pytest.mark.slow
def test_a_model_outlives_its_folder_only_for_a_while(model, lstms):
    publish(lstms[0], model.folder)
    model.await_version(lstms[0].id)
    shutil.rmtree(model.folder)
    assert model.post().is_success
    model.await_log("unloaded")
    assert not model.post().is_success


@pytest.mark.slow
def test_memory_is_flat_over_100_reloads(model, lstms):
    import psutil

    sizes = []
    for number in range(120):
        publish(lstms[number % 4], model.folder / str(number))
        model.await_version(str(number))
        model.act()
        sizes.append(psutil.Process(model.server.process.pid).memory_info().rss)
    print([size >> 20 for size in sizes[::10]])
    assert max(sizes[-20:]) < max(sizes[10:30]) * 1.05
