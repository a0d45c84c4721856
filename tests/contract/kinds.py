"""One real checkpoint for each kind of policy that the interface treats differently."""

from contextlib import contextmanager

import pytest

import rlexport
from tests.cases import CARTPOLE, Case

CONTINUOUS = "2.61.0-ppo-torch-mean-std-filter"
DQN = "2.40.0-dqn-torch-distributional"
ES = "1.13.0-es-tf-pendulum"
FRAMES = "2.61.0-ppo-torch-frame-stacking"
LSTM = "2.61.0-ppo-torch-lstm-prev-action-reward"
MULTI_AGENT = "2.61.0-ppo-torch-multi-agent"
MULTI_DISCRETE = "2.6.3-appo-torch-mlp-1"
NESTED_ACTIONS = "2.61.0-ppo-torch-dict-actions"
NESTED_OBSERVATIONS = "2.61.0-ppo-torch-dict-obs"
PIXELS = "2.61.0-ppo-torch-old-stack-atari"
SAC = "2.61.0-sac-torch-pendulum"

STATELESS = [CARTPOLE, CONTINUOUS, DQN, ES, NESTED_ACTIONS, NESTED_OBSERVATIONS, PIXELS, SAC]
STATEFUL = [FRAMES, LSTM]
KINDS = [*STATELESS, *STATEFUL, MULTI_AGENT, MULTI_DISCRETE]


def steps(name):
    """The first episode that RLlib played."""
    return Case(name).episodes()[0]


def observations(name):
    return [step["obs"] for step in steps(name)]


def play(episode, some_steps):
    """The distribution's inputs on each step, which show a wrong state where an action may not."""
    return tuple(episode.decide(step["obs"], step["reward"]).dist_inputs for step in some_steps)


@contextmanager
def refused(code, *words):
    with pytest.raises(rlexport.Error) as caught:
        yield
    assert caught.value.code == code
    for word in words:
        assert word in str(caught.value)
