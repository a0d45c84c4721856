import json
import os
import sys
from typing import ClassVar

import gymnasium
import numpy as np
import pytest

import rlexport
from tests.cases import run_cli
from tests.contract.kinds import MULTI_AGENT, refused
from tests.workflows import envs


class Drawn(envs.Walk):
    """Its picture has odd sizes, grows brighter with each step, and draws from the global generator."""

    metadata: ClassVar = {"render_fps": 10}

    def render(self):
        assert self.config["render_mode"] == "rgb_array"
        np.random.rand()
        if self.steps == self.config.get("breaks_at"):
            raise RuntimeError("no display")
        return np.full((21, 33, 3), self.steps * 20, self.config.get("dtype", "uint8"))


class OldDrawn(envs.OldCartPole):
    def render(self, mode="human"):
        return np.zeros((8, 8, 4), np.uint8) if mode == "rgb_array" else None


class DrawnCrossing(envs.Crossing):
    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Blank(envs.Walk):
    def render(self):
        return None


class Distracted(Drawn):
    def render(self):
        self.length = 2
        return super().render()


def frames(path):
    import av

    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def test_the_name_and_the_extra_are_checked_before_playing(cartpole, tmp_path, monkeypatch):
    with refused("bad-argument", "--video", ".mp4 or .webm or .gif", "notes.txt"):
        rlexport.evaluate(cartpole, "missing:Env", video=tmp_path / "notes.txt")
    monkeypatch.setitem(sys.modules, "av", None)
    with refused("needs-extra", "`video` extra"):
        rlexport.evaluate(cartpole, "missing:Env", video=tmp_path / "episode.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_the_video_is_the_first_episode_and_changes_no_return(cartpole, tmp_path, caplog, suffix):
    options = {"env_config": {"global_noise": True}, "episodes": 4, "envs": 2, "seed": 3}
    result = rlexport.evaluate(cartpole, Drawn, video=tmp_path / f"episode.{suffix}", **options)
    assert result == rlexport.evaluate(cartpole, Drawn, **options) and not caplog.records
    times, pictures = zip(*frames(tmp_path / f"episode.{suffix}"), strict=True)
    steps = np.arange(result.lengths[0] + 1)
    assert times == pytest.approx(steps / 10)
    assert [picture.mean() for picture in pictures] == pytest.approx(
        steps * 20, abs=25 if suffix == "gif" else 4
    )


@pytest.mark.slow
def test_old_gym_several_agents_and_another_python(cartpole, converted, tmp_path):
    rlexport.evaluate(cartpole, OldDrawn, episodes=1, max_steps=7, video=tmp_path / "old.mp4")
    rlexport.evaluate(converted(MULTI_AGENT), DrawnCrossing, workers=1, video=tmp_path / "team.mp4")
    options = {"env_config": {"length": 3}, "python": sys.executable}
    rlexport.evaluate(cartpole, "tests.workflows.test_video:Drawn", video=tmp_path / "hosted.mp4", **options)
    assert [len(frames(tmp_path / f"{name}.mp4")) for name in ("old", "team", "hosted")] == [8, 6, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "config", "words"),
    [
        (Blank, None, "render() gave None"),
        (envs.Walk, None, "NotImplementedError"),
        (Drawn, {"dtype": "float32"}, "an array of float32"),
        (Drawn, {"breaks_at": 2}, "no display"),
        (gymnasium.make("CartPole-v1"), None, "its render_mode is None"),
    ],
)
def test_an_environment_that_does_not_render_costs_no_file(cartpole, tmp_path, env, config, words):
    (tmp_path / "episode.mp4").write_text("mine")
    with refused("unsupported", "does not render", words):
        rlexport.evaluate(cartpole, env, env_config=config, video=tmp_path / "episode.mp4")
    assert os.listdir(tmp_path) == ["episode.mp4"] and (tmp_path / "episode.mp4").read_text() == "mine"


@pytest.mark.slow
def test_a_video_of_another_episode_is_warned_of(cartpole, tmp_path, caplog):
    result = rlexport.evaluate(cartpole, Distracted, env_config={"length": 5}, video=tmp_path / "short.gif")
    assert set(result.lengths) == {5} and "in 2 steps, and the evaluation's first has" in caplog.text


@pytest.mark.slow
def test_the_command_films_cartpole(cartpole, tmp_path):
    options = "--episodes", 2, "--max-steps", 20, "--json", "--video", tmp_path / "cartpole.mp4"
    done = run_cli("eval", cartpole.path, "--env", "CartPole-v1", *options)
    assert json.loads(done.stdout)["lengths"] == [20, 20]
    pictures = [picture for _, picture in frames(tmp_path / "cartpole.mp4")]
    assert (len(pictures), pictures[0].shape) == (21, (400, 600, 3)) and pictures[0].std() > 1
