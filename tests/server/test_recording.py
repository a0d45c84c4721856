"""`serve --record`."""

import json
import os
import shutil
import sys
import time
from collections import Counter

import numpy as np
import pytest

import rlexport
from rlexport.formats.recording import by_episode, read_steps
from tests.cases import Case, assert_same, run_cli
from tests.server.zoo import LSTM, POLE, ZOO, lstm_steps, metric
from tests.servers import eventually, serving


def recorded(server, outcome):
    return metric(server.http.get("/metrics").text, "recorded_steps_total", outcome=outcome)


def test_every_way_to_ask_is_recorded_and_flushed_at_the_end(cartpole, tmp_path):
    start = time.time()
    with serving(cartpole.path, "--record", tmp_path / "new folder") as server:
        drawn = server.act(obs=POLE, explore=True, include=["logp"], reward=2, episode_id="é", request_id="r")
        server.act(observations=[POLE] * 2, action_masks=[[0, 1], None], episode_ids=[1, 2])
        server.act(observations={"left": POLE}, rewards={"left": 3})
        tensor = {"name": "observation", "datatype": "FP32", "shape": [1, 4], "data": POLE}
        server.http.post(
            f"/v2/models/{cartpole.path.name}/infer", json={"inputs": [tensor]}
        ).raise_for_status()
        with rlexport.connect(server.ws_url) as remote:
            remote.episode(episode_id="socket").act(POLE)
        assert server.http.post("/act", json={"obs": [1]}).status_code == 422
    one, masked, plain, agent, _, on_socket = steps = list(read_steps(tmp_path / "new folder"))
    for step in steps:
        assert (step.model, step.version, step.policy) == (cartpole.path.name, cartpole.id, "default_policy")
        assert start < step.time < time.time()
        assert_same(step.observation, POLE)
    assert (one.action, one.logp) == (drawn["action"], pytest.approx(drawn["logp"]))
    assert (one.reward, one.episode_id, one.request_id) == (2, "é", "r")
    assert (masked.action_mask, masked.action, masked.episode_id) == ([0, 1], 1, "1")
    assert (plain.action_mask, plain.logp) == (None, None)
    assert (agent.agent, agent.reward) == ("left", 3)
    assert (on_socket.episode_id, on_socket.step) == ("socket", 0)


@pytest.mark.parametrize("name", ["dict", "nested", "atari"])
def test_nested_and_large_steps_come_back_whole(name, converted, tmp_path):
    artifact, steps = converted(ZOO[name]), Case(ZOO[name]).episodes()[0][:3]
    with serving(artifact.path, "--record", tmp_path) as server, rlexport.connect(server.url) as remote:
        remote.act_batch([step["obs"] for step in steps])
    policy = rlexport.load(artifact)
    for ours, theirs in zip(read_steps(tmp_path), steps, strict=True):
        assert_same(theirs["obs"], ours.observation)
        assert_same(policy.act(ours.observation), ours.action)


def test_a_share_is_of_whole_episodes_across_workers(converted, tmp_path):
    steps = lstm_steps()[:4]
    with serving(converted(LSTM).path, "--record", tmp_path, "--record-share", 0.5, "--workers", 2) as server:
        server.http.headers["Connection"] = "close"
        for _ in range(60):
            state = None
            for step in steps:
                state = server.act(obs=step["obs"], reward=step["reward"], state=state)["state"]
    episodes = by_episode(read_steps(tmp_path))
    assert 10 <= len(episodes) <= 50
    for episode in episodes:
        assert [(step.step, step.action) for step in episode] == list(enumerate(s["action"] for s in steps))


def test_the_limit_keeps_the_newest_steps_and_other_files(cartpole, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with serving(cartpole.path, "--record", tmp_path, "--record-limit", "20kB") as server:
        for number in range(30):
            server.act(observations=[POLE] * 10, request_id=number)
    assert 15_000 < sum(path.stat().st_size for path in tmp_path.glob("steps-*")) <= 20_000
    counts = Counter(step.request_id for step in read_steps(tmp_path))
    assert (counts["0"], counts["29"], (tmp_path / "notes.txt").read_text()) == (0, 10, "mine")


def test_a_kill_leaves_readable_files(cartpole, tmp_path):
    with serving(cartpole.path, "--record", tmp_path, "--device", "cpu") as server:
        eventually(lambda: server.act(observations=[POLE] * 1000) and recorded(server, "written") > 5000)
        server.process.kill()
    assert len(list(read_steps(tmp_path))) > 5000


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_a_full_disk_drops_steps_and_fails_no_request(cartpole, tmp_path):
    import resource

    with serving(cartpole.path, "--record", tmp_path, "--device", "cpu") as server:
        _, most = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (10_000, most))
        server.act(observations=[POLE] * 1000)
        eventually(lambda: recorded(server, "dropped") == 1000)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        shutil.rmtree(tmp_path)
        server.act(obs=POLE)
        eventually(lambda: "recorded again" in server.log())
        assert server.log().count("Steps are not recorded") == 1
    assert [json.loads(path.read_text())["policy"] for path in tmp_path.iterdir()] == ["default_policy"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a named pipe")
def test_a_disk_that_hangs_drops_steps_and_delays_no_request(converted, tmp_path):
    frames = np.stack([Case(ZOO["atari"]).episodes()[0][0]["obs"]] * 64)
    with (
        serving(converted(ZOO["atari"]).path, "--record", tmp_path, "--device", "cpu") as server,
        rlexport.connect(server.url) as remote,
    ):
        remote.act(frames[0])
        eventually(lambda: recorded(server, "written"))
        (file,) = tmp_path.iterdir()
        file.unlink()
        os.mkfifo(file)  # Opening it waits for a reader.
        eventually(lambda: remote.act_batch(frames) and recorded(server, "dropped"))
        assert recorded(server, "written") == 1
        server.process.kill()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--record", __file__], "needs a folder"),
        (["--record", "s3://bucket/steps"], "local folder"),
        (["--record-limit", "lots"], "such as 500MB"),
        (["--record-share", "10"], "from 0 to 1"),
    ],
)
def test_bad_options_end_the_command(cartpole, words, said):
    done = run_cli("serve", cartpole.path, "--port", 0, *words)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
