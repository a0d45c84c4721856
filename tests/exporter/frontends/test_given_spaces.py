import json

import gymnasium
import numpy as np
import pytest

import rlexport
from rlexport.exporter.frontends.environments import recorded_env_spaces
from rlexport.exporter.frontends.given_spaces import read_spaces
from rlexport.formats.spaces import Box, Discrete, leaves
from rlexport.formats.spaces.gym import from_gym

CLEAN = {
    "observation": {"type": "Box", "shape": [2, 1], "low": [0, 1], "high": "inf"},
    "action": {"type": "Discrete", "n": 3},
}
PAIR = (Box((2, 1), "float32", (0, 1), "inf"), Discrete(3))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "spaces.json").write_text(json.dumps(CLEAN, indent=2), encoding, newline="\r\n")
    assert read_spaces(tmp_path / "spaces.json") == {None: PAIR}


@pytest.mark.parametrize("high", [float("inf"), "Infinity", "+inf", [["inf"]]])
def test_bounds_as_people_write_them(high):
    observation = {"type": "box", "shape": [2, 1], "low": [[0], [1]], "high": high}
    assert read_spaces({"observation_space": observation, "action_space": CLEAN["action"]}) == {None: PAIR}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"observation": 1, "observation": 2}', "twice"),
        (json.dumps({"observation": CLEAN["observation"]}), "must be"),
        (json.dumps(CLEAN).replace('"n"', '"size"'), "unknown field `size`"),
        (json.dumps(CLEAN).replace("Discrete", "Graph"), "'Graph'"),
        (json.dumps(CLEAN).replace('"n": 3', '"n": 0'), ">= 1"),
        (json.dumps(CLEAN).replace("[0, 1]", "[0, 1, 2]"), "3 numbers"),
        (json.dumps(CLEAN).replace('"inf"', "-1"), "low must not be above high"),
        (json.dumps(CLEAN).replace('"inf"', "null"), "`high` must hold numbers"),
        (json.dumps(CLEAN).replace('"inf"', "{}"), "the observation space"),
        (json.dumps(CLEAN).replace("[2, 1]", "[99999, 99999]"), "past the limit"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, cause):
    (tmp_path / "spaces.json").write_text(text)
    with pytest.raises(rlexport.Error) as caught:
        read_spaces(tmp_path / "spaces.json")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1", "FrozenLake-v1",
     "FrozenLake8x8-v1", "CliffWalking-v1", "Blackjack-v1"],
)  # fmt: skip
def test_the_table_of_environments_agrees_with_gymnasium(name):
    env = gymnasium.make(name)
    for ours, theirs in zip(
        recorded_env_spaces(name), (env.observation_space, env.action_space), strict=True
    ):
        for (_, leaf), (_, other) in zip(leaves(ours), leaves(from_gym(theirs)), strict=True):
            if isinstance(leaf, Box):
                np.testing.assert_allclose(
                    *(np.clip(box.bounds(), -1e30, 1e30) for box in (leaf, other)), rtol=1e-6
                )
            else:
                assert leaf == other
