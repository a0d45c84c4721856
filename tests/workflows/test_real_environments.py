"""Atari against RLlib's own wrappers, and the real classes of RLlib and PettingZoo."""

import gymnasium
import numpy as np
import pytest

import rlexport
from rlexport.isolation.guest.envs.adapters import SINGLE_AGENT
from rlexport.isolation.guest.envs.atari import AtariAdapter
from tests.workflows import envs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def wrapped_by_rllib(name, skips=False):
    from ray.rllib.env.wrappers.atari_wrappers import wrap_deepmind

    return wrap_deepmind(gymnasium.make(f"ale_py:{name}"), dim=42, noframeskip=skips)


@pytest.mark.parametrize(
    "name", ["BreakoutNoFrameskip-v4", "ALE/MsPacman-v5"], ids=["skips-and-fires", "neither"]
)
def test_every_frame_of_a_game_is_rllibs(name):
    theirs = wrapped_by_rllib(name, skips="NoFrameskip" in name)
    wrappers = {
        "NoopReset": {"noop_max": 30},
        **({"MaxAndSkip": {"skip": 4}} if "NoFrameskip" in name else {}),
        "EpisodicLife": {},
        "FireReset": {},
        "WarpFrame": {"size": 42},
        "FrameStack": {"frames": 4},
    }
    ours, actions = AtariAdapter(gymnasium.make(name), wrappers, (42, 42, 4)), np.random.default_rng(0)
    turn, expected, lives = ours.start(5), (theirs.reset(seed=5)[0], None), 0
    while not ours.over:
        np.testing.assert_equal(turn[SINGLE_AGENT], expected)
        action = actions.integers(theirs.action_space.n)
        turn, (*expected, ended, _, _) = ours.step({SINGLE_AGENT: action}), theirs.step(action)
        if ended:
            expected, lives = (theirs.reset()[0], None), lives + 1
    assert lives >= 3
    assert theirs.get_wrapper_attr("get_episode_rewards")() == [ours.returns[SINGLE_AGENT]]


def test_an_atari_policy_scores_a_whole_game_as_in_rllib(converted):
    artifact, name = converted("2.61.0-ppo-torch-old-stack-atari"), "ALE/Qbert-v5"
    result = rlexport.evaluate(artifact, name, episodes=1, seed=3, explore=True)
    env, policy = wrapped_by_rllib(name), rlexport.load(artifact)
    observation, episode = env.reset(seed=3)[0], policy.episode(explore=True, seed=3)
    while not (scores := env.get_wrapper_attr("get_episode_rewards")()):
        observation, _, ended, _, _ = env.step(episode.act(observation))
        if ended:
            observation, episode = env.reset()[0], policy.episode(explore=True, seed=3)
    assert result.returns == scores
    assert scores[0] > 0
    assert rlexport.evaluate(artifact, lambda: wrapped_by_rllib(name), episodes=1, max_steps=5).lengths == [5]


def test_rllibs_multi_agent_class(cartpole):
    env = "ray.rllib.examples.envs.classes.multi_agent:MultiAgentCartPole"
    result = rlexport.evaluate(cartpole, env, env_config={"num_agents": 3}, episodes=2, envs=2)
    assert result.returns == [1500, 1500]
    assert result.policies["default_policy"].returns == [500, 500]


def test_pettingzoos_classes(converted):
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

    crossing = type("Crossing", (envs.Crossing, ParallelEnv), {"metadata": {}, "render_mode": None})
    artifact = converted("2.61.0-ppo-torch-multi-agent")
    assert rlexport.evaluate(artifact, lambda: BaseParallelWrapper(crossing())).mean_return == 40
    with pytest.raises(rlexport.Error, match="parallel_env"):
        rlexport.evaluate(artifact, lambda: parallel_to_aec(crossing()))
