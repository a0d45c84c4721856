"""A policy's life in production, with real processes: an S3 server, two workers, and the commands."""

import json
import pickle
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import numpy as np

import rlexport
from rlexport.formats.recording import read_steps
from tests.cases import Case, run_cli
from tests.server.zoo import metric
from tests.servers import eventually, serving
from tests.stores import local_s3, needs_s3
from tests.test_docs import ROOT
from tests.workflows import envs

MODEL = "s3://bucket/models/crossing"
TEAM = Case("2.61.0-ppo-torch-multi-agent")
CARS = {"car_0": "driver", "car_1": "driver"}  # The checkpoint knows the agents "car" and "light".


def game(**_):
    """A PettingZoo game for two policies, which pays the light its action."""
    from pettingzoo import ParallelEnv

    class Game(envs.Crossing, ParallelEnv):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | {key: actions[key] for key in {"light"} & actions.keys()}, *rest

    return Game()


def release(version, action, scratch):
    """Publish the team with a light that takes this action."""
    checkpoint = shutil.copytree(TEAM.checkpoint, scratch / f"checkpoint {version}")
    path = checkpoint / "learner_group/learner/rl_module/signal/module_state.pkl"
    weights = pickle.loads(path.read_bytes())
    weights["pi.net.mlp.0.bias"] = 100 * np.eye(4, dtype=np.float32)[action]
    path.write_bytes(pickle.dumps(weights))
    done = run_cli("convert", checkpoint, "-o", f"{MODEL}/{version}")
    assert done.returncode == 0, done.stderr


def play(team, name):
    """Return the light's action, which tells the version. It must not change within the episode."""
    env, episode, lights = game(), team.episode(episode_id=name), set()
    (observations, _), rewards = env.reset(), None
    while env.agents:
        actions = episode.act({agent: observations[agent] for agent in env.agents}, rewards)
        lights |= {actions.get("light")}
        observations, rewards, *_ = env.step(actions)
    (light,) = lights - {None}
    return light


@contextmanager
def traffic(*urls):
    """Play at each address throughout the block. Any failed request is raised at its end."""
    stop = threading.Event()

    def keep_playing(url):
        with rlexport.connect(url, multi_agent=True, policy=CARS) as team:
            for number in count():
                play(team, f"{url} {number}")
                if stop.wait(0.02):
                    return

    with ThreadPoolExecutor() as pool:
        players = [pool.submit(keep_playing, url) for url in urls]
        try:
            yield
        finally:
            stop.set()
        for player in players:
            player.result()


def compare(version, *words):
    done = run_cli("compare", f"{MODEL}/1", f"{MODEL}/{version}", *words, "--json", cwd=ROOT)
    return done.returncode, json.loads(done.stdout)


@needs_s3
def test_serve_record_reject_canary_promote_and_roll_back(tmp_path):
    steps, played = tmp_path / "steps", ("--env", "tests.test_release_story:game", "--max-drop", 0.5)
    with local_s3("bucket") as s3:
        release(1, 2, tmp_path)
        s3.fs.pipe(f"{MODEL}/pin", b"1")
        with (
            serving("s3://bucket/models", "--record", steps, "--poll", 0.1, "--workers", 2) as server,
            rlexport.connect(server.url, multi_agent=True, policy=CARS) as team,
        ):

            def pin(text, expected):
                def is_everywhere():
                    fresh = {"Connection": "close"}  # So that either worker answers.
                    replies = [server.http.get("/models", headers=fresh).json() for _ in range(20)]
                    return all(reply["models"][0].get("shares", {text: 1}) == expected for reply in replies)

                s3.fs.pipe(f"{MODEL}/pin", text.encode())
                default = next(iter(expected))
                eventually(
                    lambda: metric(server.http.get("/metrics").text, "model_workers", version=default) == 2
                )
                eventually(is_everywhere)

            def lights(episodes):
                return Counter(play(team, f"game {number}") for number in range(episodes))

            with traffic(server.url, server.ws_url):
                assert lights(10) == {2: 10}

                release(2, 0, tmp_path)
                status, worse = compare(2, "--on", steps, "--min-agreement", 0.9, *played)
                assert (status, worse["returns"]["mean_difference"]) == (1, -4)
                assert {name: part["agreement"] for name, part in worse["policies"].items()} == {
                    "driver": 1,
                    "signal": 0,
                }

                release(3, 3, tmp_path)
                status, better = compare(3, *played)
                assert (status, better["returns"]["mean_difference"]) == (0, 2)
                assert lights(10) == {2: 10}

                pin("1 90\n3 10\n", {"1": 0.9, "3": 0.1})
                canary = lights(200)
                assert canary.keys() == {2, 3} and 10 <= canary[3] <= 30
                pin("3", {"3": 1})
                assert lights(10) == {3: 10}
                pin("1", {"1": 1})
                assert lights(10) == {2: 10}

            text = server.http.get("/metrics").text
            for route in ("/act", "/ws"):
                assert (
                    0
                    < metric(text, "requests_total", route=route)
                    == metric(text, "requests_total", route=route, status="200")
                )
            assert metric(text, "recorded_steps_total", outcome="dropped") == 0

    versions = {(step.episode, step.version) for step in read_steps(steps)}
    assert {version for _, version in versions} == {"1", "3"} and len(dict(versions)) == len(versions)
