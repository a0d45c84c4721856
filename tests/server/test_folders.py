"""No folder harms what another serves, and none is ignored in silence."""

import os
import re
import shutil
import signal
import sys

import pytest

from rlexport.server import following
from rlexport.server.app import create_app
from rlexport.server.options import ServerOptions
from tests.cases import run_cli
from tests.server.test_batching import run, together
from tests.server.zoo import POLE, assert_error, metric
from tests.servers import eventually, publish, serving, with_stand_ins

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="FIFOs, signals, and any bytes as a name")


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_GRACE", 0)
    return tmp_path / "models"


def app_for(folder, artifact, *names):
    for name in names:
        publish(artifact, folder / name)
    return create_app(ServerOptions((folder,)))


def look(app):
    """Poll until every change has had its effect."""

    async def scenario(_):
        for _ in range(3):
            for path in app.service.repository.follower._paths:
                await path.own.look_anew()
                await path.look_anew()
                for folder in path.folders[1:]:
                    await folder.look_anew()

    run(app, scenario)


def version(app, **fields):
    reply = together(app, [{"obs": POLE, **fields}])[0].json()
    return reply.get("version", reply.get("code"))


@pytest.mark.parametrize("stray", ["11", "v2", "1.0"])
def test_a_stray_version_changes_nothing_and_is_logged(models, cartpole, stray, caplog):
    app = app_for(models, cartpole, "walker/10")
    publish(cartpole, models / stray)
    look(app)
    assert (version(app), version(app, model="walker"), list(app.service.repository.models)) == (
        "10",
        "10",
        ["walker"],
    )
    assert caplog.text.count(f"{models / stray} lies in a folder of models") == 1

    restarted = app_for(models, cartpole)
    assert [version(restarted, model=name) for name in ("walker", "models", None)] == [
        "10",
        stray,
        "bad-argument",
    ]
    assert "holds both versions and the model walker" in caplog.text


def test_an_artifacts_files_in_a_folder_of_models_change_nothing(models, cartpole):
    app = app_for(models, cartpole, "walker/10")
    shutil.copytree(cartpole, models, dirs_exist_ok=True)
    look(app)
    assert version(app) == "10"


def test_a_model_may_be_called_v2(models, cartpole):
    app = app_for(models, cartpole, "walker/10", "v2/1")
    assert (version(app, model="walker"), version(app, model="v2")) == ("10", "1")


@pytest.mark.parametrize("at_start", [True, False])
def test_a_folder_beside_the_versions_answers_only_by_name(
    models, cartpole, other_cartpole, at_start, caplog
):
    app = None if at_start else app_for(models, cartpole, "10")
    publish(other_cartpole, models / "best")
    app = app or app_for(models, cartpole, "10")
    look(app)
    assert (
        list(app.service.repository.models) == ["models"]
        and f"{models / 'best'} is no version" in caplog.text
    )
    assert (version(app, model="best"), version(app)) == (other_cartpole.id, "10")


def test_any_name_is_served_or_logged(models, cartpole, caplog):
    names = {"my\xa0model": "my\xa0model", "a\nb": "a\nb", os.fsdecode(b"caf\xe9"): "caf\ufffd"}
    misplaced = ["walker/11\xa0", "walker/11 (copy)", "team/walker"]
    publish(cartpole, models / "team/walker/1")
    app = app_for(models, cartpole, *(f"{name}/1" for name in names), "walker/10", *misplaced[:2])
    assert {version(app, model=name) for name in names.values()} == {"1"}
    assert all(f"{models / name} is not served" in caplog.text for name in misplaced)
    for route in ("/models", "/metrics", "/openapi.json"):
        assert "caf\ufffd" in run(app, lambda client, route=route: client.get(route)).text


def test_only_a_deleted_model_is_unloaded(models, cartpole, tmp_path, caplog):
    publish(cartpole, tmp_path / "disk" / "1")
    models.mkdir()
    (models / "linked").symlink_to(tmp_path / "disk")
    app = app_for(models, cartpole, "emptied/1", "deleted/1")
    for folder in (tmp_path / "disk", models / "emptied/1", models / "deleted"):
        shutil.rmtree(folder)
    look(app)
    assert list(app.service.repository.models) == ["emptied", "linked"]
    assert all(f"{models / name} holds no artifact now" in caplog.text for name in ("emptied", "linked"))


def test_models_outlive_their_mount(models, cartpole, tmp_path, caplog):
    app = app_for(models, cartpole, "walker/1")
    models.rename(tmp_path / "away")
    look(app)
    assert version(app) == "1" and "can't be read" in caplog.text
    models.mkdir()
    look(app)
    assert version(app) == "1" and "not mounted" in caplog.text
    (tmp_path / "away").replace(models)
    publish(cartpole, models / "walker/2")
    look(app)
    assert version(app) == "2"


def test_a_hung_folder_holds_up_nothing_else(models, cartpole):
    for name in ("a/1", "a/2", "a/3", "hung/1", "z/1"):
        publish(cartpole, models / name)
    os.mkfifo(models / "hung/pin")
    with serving(models, "--poll", 0.05, "--drain", 0) as server:
        os.mkfifo(models / "z/pin")
        eventually(lambda: f"{models / 'z'} is slow to answer" in server.log())
        (models / "a/pin").write_text("2")
        eventually(lambda: server.act(model="a", obs=POLE)["version"] == "2")
        publish(cartpole, models / "new")
        for fields in ({"model": "a", "version": 1}, {"model": "new"}, {"model": "z"}):
            assert "action" in server.act(obs=POLE, **fields)
        assert_error(server.http.post("/act", json={"model": "typo", "obs": POLE}), 404, "not-found")
        for fields in ({"model": "hung"}, {"model": "z", "version": 2}):
            assert_error(
                server.http.post("/act", json={"obs": POLE, **fields}), 503, "busy", "does not answer"
            )
        server.process.terminate()
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("paths", [["."], ["dead", "live"]], ids=["in a folder of models", "among paths"])
def test_a_dead_mount_does_not_hold_up_the_start(paths, models, cartpole):
    for name in ("dead/1", "live/1"):
        publish(cartpole, models / name)
    env = {**with_stand_ins(0), "STAND_IN_DEAD_MOUNT": str(models / "dead")}
    with serving(*(models / path for path in paths), "--drain", 0, env=env) as server:
        assert "action" in server.act(model="live", obs=POLE)
        assert f"{models / 'dead'} is slow to answer" in server.log()
    assert server.process.returncode == 0


def worker_ids(server):
    return re.findall(r'"pid": (\d+), "message": "Model', server.log())


def scrape(server):
    return server.http.get("/metrics", headers={"connection": "close"}).text


def replace_a_worker(server):
    eventually(lambda: metric(scrape(server), "model_workers") == 2)
    os.kill(int(worker_ids(server)[-1]), signal.SIGKILL)
    eventually(lambda: "Starting another" in server.log())


def test_a_new_worker_serves_as_its_sibling_under_a_wrong_pin_and_a_stray_version(models, cartpole, tmp_path):
    for name in ("walker/1", "walker/2", "walker/3"):
        publish(cartpole, models / name)
    (models / "walker/pin").write_text("2")
    (tmp_path / "temp").mkdir()
    flags = ["--workers", 2, "--poll", 0.05, "--log-format", "json"]
    with serving(models, *flags, env={"TMPDIR": str(tmp_path / "temp")}) as server:
        for _ in range(20):
            server.http.post("/act", json={"obs": POLE}, headers={"connection": "close"}).raise_for_status()
        (models / "walker/pin").write_text("17")
        publish(cartpole, models / "11")
        shutil.rmtree(tmp_path / "temp")
        eventually(lambda: metric(scrape(server), "requests_total", route="/act") == 20)
        replace_a_worker(server)
        eventually(lambda: len(worker_ids(server)) == 3 and metric(scrape(server), "model_workers") == 2, 60)
        assert metric(scrape(server), "model_workers", model="walker", version="2") == 2
        assert {metric(scrape(server), "requests_total", route="/act") for _ in range(8)} == {20}


@pytest.mark.slow
def test_a_new_worker_does_not_serve_an_older_version_beside_its_sibling(models, cartpole):
    for name in ("1", "2"):
        publish(cartpole, models / name)
    with serving(models, "--workers", 2, "--log-format", "json") as server:
        (models / "2/spec.json").write_text("{")
        replace_a_worker(server)
        eventually(lambda: "The other workers serve version 2" in server.log(), 60)
        assert metric(scrape(server), "model_workers", version="1") == 0
        shutil.copy(cartpole.path / "spec.json", models / "2")
        eventually(lambda: metric(scrape(server), "model_workers", version="2") == 2, 60)


def test_a_model_can_be_named_apart_from_its_folder(cartpole, tmp_path):
    publish(cartpole, tmp_path / "models")
    with serving(tmp_path / "models", env={"RLEXPORT_NAME": "pole"}) as server:
        assert server.act(model="pole", obs=POLE)["version"] == cartpole.id
        assert server.http.get("/v2/models/pole/ready").is_success
    for paths in ([tmp_path], [cartpole.path, tmp_path / "models"]):
        assert "--name is for one model" in run_cli("serve", *paths, "--port", 0, "--name", "pole").stderr
