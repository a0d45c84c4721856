"""Samples follow the distribution that `dist_inputs` describes, and `logp` is their density.

The seeds are fixed, and each bound would fail a right sampler less than once in 10,000 seeds.
"""

import math
from statistics import NormalDist

import numpy as np
import pytest

import rlexport
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.transforms import unsquash_action
from rlexport.formats.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from tests.built import linear_policy
from tests.contract.kinds import SAC, observations

COUNT = 10_000


@pytest.fixture
def policy_of(tmp_path):
    def policy_of(space, dist_inputs, kind="gaussian", **facts):
        folder = linear_policy(
            tmp_path / "a", Box((1,)), space, dist_inputs, rule=ActionDistribution(kind), **facts
        )
        return rlexport.load(folder)

    return policy_of


def sample(policy, obs=(0,), seed=1):
    decisions = policy.decide_batch(np.tile(obs, (COUNT, 1)), explore=True, seed=seed)
    return [decision.action for decision in decisions], np.array([decision.logp for decision in decisions])


def categorical_logp(picks, logits):
    """Check the picks' frequencies, and give their log-probabilities."""
    logits = np.array(logits, float)
    logps = logits - np.log(np.exp(logits).sum())
    expected = np.exp(logps)
    found = np.bincount(picks, minlength=len(logits)) / len(picks)
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(picks))).all()
    return logps[picks]


def gaussian_logp(values, mean, log_std):
    """Check the values by Kolmogorov and Smirnov's test, and give their log-densities."""
    normal = (np.asarray(values, float) - mean) / math.exp(log_std)
    ranks = np.array([NormalDist().cdf(value) for value in np.sort(normal)])
    assert np.abs(ranks - (np.arange(len(ranks)) + 0.5) / len(ranks)).max() < 2.3 / math.sqrt(len(ranks))
    return -(normal**2) / 2 - log_std - math.log(math.tau) / 2


def assert_unrelated(*columns):
    correlations = np.corrcoef(columns) - np.eye(len(columns))
    assert np.abs(correlations).max() < 4.5 / math.sqrt(len(columns[0]))


def test_categorical(policy_of):
    logits = [1, -3, 0, -1e30, 2.5]
    actions, logps = sample(policy_of(Discrete(5), logits))
    np.testing.assert_allclose(logps, categorical_logp(actions, logits), atol=1e-5)


def test_multi_categorical(policy_of):
    actions, logps = sample(policy_of(MultiDiscrete((2, 3)), [0, 1, 0.5, -1, 1]))
    first, second = np.transpose(actions)
    expected = categorical_logp(first, [0, 1]) + categorical_logp(second, [0.5, -1, 1])
    np.testing.assert_allclose(logps, expected, atol=1e-5)
    assert_unrelated(first, second)


def test_gaussian(policy_of):
    actions, logps = sample(policy_of(Box((2,)), [3, -1, -2, 1]))
    first, second = np.transpose(actions)
    np.testing.assert_allclose(logps, gaussian_logp(first, 3, -2) + gaussian_logp(second, -1, 1), atol=1e-4)
    assert_unrelated(first, second, (first - 3) ** 2, (second + 1) ** 2)


def test_a_clipped_gaussian_piles_up_at_its_bounds(policy_of):
    actions, logps = sample(
        policy_of(Box((1,), low=2, high=6), [0, 0], action_transforms={"unsquash": unsquash_action})
    )
    actions, tail = np.ravel(actions), NormalDist().cdf(-1)
    categorical_logp((actions > 2).astype(int) + (actions == 6), np.log([tail, 1 - 2 * tail, tail]))
    # As in RLlib, it is the density of the sample before rescaling and clipping.
    inside, peak = (actions > 2) & (actions < 6), -math.log(math.tau) / 2
    np.testing.assert_allclose(logps[inside], peak - ((actions[inside] - 4) / 2) ** 2 / 2, atol=1e-4)
    assert (logps[~inside] < peak - 0.499).all()


def test_squashed_gaussian(converted):
    policy, obs = rlexport.load(converted(SAC)), observations(SAC)[0]
    actions, logps = sample(policy, obs)
    squashed = np.ravel(actions).astype(float) / 2  # The bounds are -2 and 2.
    density = gaussian_logp(np.arctanh(squashed), *policy.decide(obs).dist_inputs.tolist())
    steady = np.abs(squashed) < 0.999  # Past this, float32 says little of what went into tanh.
    assert steady.mean() > 0.9
    np.testing.assert_allclose(logps[steady], (density - np.log(1 - squashed**2))[steady], atol=2e-3)


def test_nested_members_take_their_inputs_by_sorted_key(policy_of):
    space = Dict({"tool": Tuple((Discrete(3), Box((1,)))), "fire": Discrete(2)})
    actions, logps = sample(policy_of(space, [2, 0, -1, 0, 1, 5, -1]))
    fire, tool, force = zip(
        *((item["fire"], item["tool"][0], item["tool"][1][0]) for item in actions), strict=True
    )
    expected = categorical_logp(list(fire), [2, 0]) + categorical_logp(list(tool), [-1, 0, 1])
    np.testing.assert_allclose(logps, expected + gaussian_logp(force, 5, -1), atol=1e-4)
    assert_unrelated(fire, tool, force)


def test_steps_seeds_and_rows_draw_unrelated_samples(policy_of):
    policy, count = policy_of(Box((1,)), [0, 0]), 2000
    episode = policy.episode(explore=True, seed=1)
    series = [
        np.ravel([episode.act(0) for _ in range(count)]),
        np.ravel([policy.act(0, explore=True, seed=seed) for seed in range(count)]),
        np.ravel(policy.act_batch([0] * count, explore=True, seed=1)),
    ]
    for values in series:
        gaussian_logp(values, 0, 0)
    assert_unrelated(*(values[1:] for values in series), *(values[:-1] for values in series))


def test_unseeded_samples_have_the_right_moments(policy_of):
    actions, _ = sample(policy_of(Box((1,)), [0, 0]), seed=None)
    assert (np.mean(actions), np.std(actions)) == pytest.approx((0, 1), abs=0.08)  # Eight standard errors.
