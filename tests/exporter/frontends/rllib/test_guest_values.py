"""A config's values reach the user's code as they were in training, or are refused where they are used."""

import argparse
import collections
import copy
import dataclasses
import enum
import fractions
import pickle

import gymnasium as gym
import numpy as np
import pytest

from rlexport.exporter.frontends.rllib.checkpoint.files import load_pickle
from rlexport.exporter.frontends.rllib.guest_values import plain_value
from rlexport.isolation.guest.envs.making import CHECKPOINT, make_env
from rlexport.isolation.guest.errors import Refusal

Cell = collections.namedtuple("Cell", "row column")


class Mode(enum.Enum):
    RAW, MIRRORED = 1, "mirrored"


@dataclasses.dataclass
class Robot:
    mode: object = Mode.RAW


def make(config):
    env = gym.make("CartPole-v1")
    env.given = config["value"]
    return env


def as_given(value):
    """What an environment gets for a value in the checkpoint's env_config."""
    config = plain_value(load_pickle(pickle.dumps({"value": value})), "env_config")
    return make_env(make, {**config, CHECKPOINT: "checkpoint"}, 0).given


@pytest.mark.parametrize(
    "value",
    [
        Mode.MIRRORED,
        Robot(Mode.MIRRORED),
        {(0, 1): 1.0, np.int64(2): 0.5},
        {Mode.RAW: [Cell(1, 2)]},
        {1, 2},
        range(1, 9, 2),
        argparse.Namespace(gain=2),
        np.float32,
        gym.spaces.Discrete(3),
    ],
    ids=repr,
)
def test_data_arrives_as_it_was(value):
    given = as_given(value)
    assert given == value and type(given) is type(value)


@pytest.mark.parametrize("use", [float, bool, hash, lambda item: item == 1, lambda item: item.numerator])
def test_another_object_is_of_its_class_and_cannot_be_used(use):
    given = copy.deepcopy(as_given(fractions.Fraction(1, 3)))
    assert isinstance(given, fractions.Fraction)
    with pytest.raises(Refusal, match=r"--set env_config\.value="):
        use(given)


def test_a_dict_is_refused_rather_than_given_without_some_keys():
    with pytest.raises(Refusal, match="objects for keys"):
        as_given({fractions.Fraction(1, 3): 1, "plain": 2}).get("plain")


def test_objects_in_a_circle_end():
    robot = Robot()
    robot.mode = [robot, robot]
    assert isinstance(as_given(robot).mode[0], Robot)
