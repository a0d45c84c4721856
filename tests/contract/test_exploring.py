"""Seeds. Whether samples follow their distribution is tested in tests/runtime."""

import numpy as np
import pytest

from tests.cases import CARTPOLE, assert_same
from tests.contract.kinds import CONTINUOUS, DQN, ES, LSTM, NESTED_ACTIONS, SAC, observations, refused, steps


def drawn(decisions):
    return tuple((decision.action, decision.logp) for decision in decisions)


@pytest.mark.parametrize("name", [CARTPOLE, CONTINUOUS, NESTED_ACTIONS, SAC])
def test_a_seed_gives_the_same_samples_everywhere(opened, reference, name):
    batch = observations(name)[:6]
    found, expected = (
        drawn(policy.decide_batch(batch, explore=True, seed=7)) for policy in (opened(name), reference(name))
    )
    assert_same(found, expected)
    assert_same(tuple(opened(name).act_batch(batch, explore=True, seed=7)), [row[0] for row in expected])


def test_a_rows_sample_depends_on_the_seed_and_its_index_alone(opened):
    policy, (obs, other, *_) = opened(SAC), observations(SAC)
    rows = policy.act_batch([obs] * 5, explore=True, seed=3)
    assert len({row.item() for row in rows}) == 5
    assert_same(policy.act_batch([other, other, obs], explore=True, seed=3)[2], rows[2])
    assert_same(policy.act(obs, explore=True, seed=np.int64(3)), rows[0])
    assert_same(policy.episode(explore=True, seed=3).act(obs), rows[0])
    assert policy.act(obs, explore=True, seed=2**63 - 1) != rows[0]


def test_without_a_seed_every_sample_is_new(opened):
    policy, obs = opened(SAC), observations(SAC)[0]
    actions = [policy.act(obs, explore=True) for _ in range(4)] + policy.act_batch([obs] * 4, explore=True)
    assert len({action.item() for action in actions}) > 5


def test_a_seed_alone_does_not_explore(opened):
    assert_same(opened(SAC).act(observations(SAC)[0], seed=1), steps(SAC)[0]["action"])


def test_a_seeded_episode_draws_anew_on_each_step_and_resumes(opened, reference):
    obs, episode = observations(SAC)[0], opened(SAC).episode(explore=True, seed=0)
    first, saved = episode.act(obs), episode.state
    rest = tuple(episode.act(obs) for _ in range(3))
    assert len({action.item() for action in (first, *rest)}) == 4
    resumed = reference(SAC).episode(explore=True, seed=0)
    resumed.state = saved
    assert_same(tuple(resumed.act(obs) for _ in range(3)), rest)


def test_a_recurrent_policy_explores_the_same_everywhere(opened, reference):
    episodes = (policy.episode(explore=True, seed=5) for policy in (opened(LSTM), reference(LSTM)))
    found, expected = (
        drawn(episode.decide(step["obs"], step["reward"]) for step in steps(LSTM)) for episode in episodes
    )
    assert_same(found, expected)


@pytest.mark.parametrize("name", [DQN, ES])
def test_exploring_is_refused_where_there_is_no_distribution(opened, name):
    policy, obs = opened(name), observations(name)[0]
    for ask, arguments in [(policy.act, [obs]), (policy.decide_batch, [[obs]]), (policy.episode, [])]:
        with refused("unsupported", "explore"):
            ask(*arguments, explore=True)


@pytest.mark.parametrize(
    "bad", [*({"seed": seed} for seed in (-1, 1.5, "1", True, 2**63)), {"explore": "no"}]
)
def test_a_bad_option_is_refused(opened, bad):
    policy, obs = opened(CARTPOLE), [0, 0, 0, 0]
    for ask, arguments in [(policy.act, [obs]), (policy.act_batch, [[obs]]), (policy.episode, [])]:
        with refused("bad-argument", *bad):
            ask(*arguments, **{"explore": True, **bad})
