"""State and rewards."""

import copy
import pickle

import numpy as np
import pytest

from tests.cases import CARTPOLE, assert_same
from tests.contract.kinds import FRAMES, LSTM, STATEFUL, observations, play, refused, steps


def assert_goes_on(episode, name, start, stop=None):
    rest = steps(name)[start:stop]
    assert_same(play(episode, rest), [step["dist_inputs"] for step in rest])


def begun(policy, name, count=3):
    episode = policy.episode()
    play(episode, steps(name)[:count])
    return episode


@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_policy_points_to_episode(opened, name):
    policy, obs = opened(name), observations(name)[0]
    for ask, argument in [
        (policy.act, obs),
        (policy.decide, obs),
        (policy.act_batch, [obs]),
        (policy.decide_batch, [obs]),
    ]:
        with refused("bad-state", "episode()"):
            ask(argument)


def test_episodes_keep_apart(opened):
    first, second = begun(opened(LSTM), LSTM, 3), begun(opened(LSTM), LSTM, 1)
    for offset in range(3):
        assert_goes_on(first, LSTM, 3 + offset, 4 + offset)
        assert_goes_on(second, LSTM, 1 + offset, 2 + offset)


def test_act_advances_what_decide_reads(opened):
    episode, (*earlier, last) = opened(LSTM).episode(), steps(LSTM)
    for step in earlier:
        assert episode.act(step["obs"], step["reward"]) == step["action"]
    assert_same(episode.decide(last["obs"], last["reward"]).value, last["value"])


@pytest.mark.parametrize("name", [*STATEFUL, CARTPOLE])
def test_a_state_can_be_saved_rewound_and_cleared(opened, name):
    assert opened(name).episode().state is None
    episode = begun(opened(name), name)
    saved = episode.state
    assert isinstance(saved, str)
    assert_goes_on(episode, name, 3, 6)
    episode.state = saved
    assert episode.state == saved
    assert_goes_on(episode, name, 3, 6)
    episode.state = None
    assert episode.state is None
    assert_goes_on(episode, name, 0, 3)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_state_moves_between_implementations(opened, reference, name):
    here, there = begun(opened(name), name, 2), reference(name).episode()
    there.state = here.state
    assert_goes_on(there, name, 2, 4)
    here.state = there.state
    assert_goes_on(here, name, 4)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copied_episode_goes_on_by_itself(opened, clone):
    episode = begun(opened(LSTM), LSTM)
    assert_goes_on(clone(episode), LSTM, 3)
    assert_goes_on(episode, LSTM, 3)


def test_a_bad_state_is_refused_and_changes_nothing(opened):
    episode = begun(opened(LSTM), LSTM)
    good = episode.state
    flipped = good[:40] + ("A" if good[40] != "A" else "B") + good[41:]
    for bad in ("", good[:-8], flipped, "é", 7, [good], begun(opened(FRAMES), FRAMES).state):
        with refused("bad-state"):
            episode.state = bad
    assert_goes_on(episode, LSTM, 3)


def test_a_failed_step_changes_nothing(opened):
    episode, obs = begun(opened(LSTM), LSTM), observations(LSTM)[3]
    with refused("bad-observation"):
        episode.act([np.nan] * 5, 0)
    with refused("bad-argument", "reward"):
        episode.act(obs)
    for reward in (np.nan, np.inf, 1e39, 10**400, "1", [1, 2], {"agent": 1}):
        with refused("bad-argument", "reward"):
            episode.act(obs, reward)
    assert_goes_on(episode, LSTM, 3)


def test_the_reward_counts_from_the_second_step(opened):
    policy, (first, second, *_) = opened(LSTM), observations(LSTM)

    def after(first_reward, second_reward):
        episode = policy.episode()
        episode.act(first, first_reward)
        return episode.decide(second, reward=second_reward).dist_inputs

    assert not np.allclose(after(None, 0), after(None, 1), atol=1e-4)
    for rewards in [(5, 1), (None, 1.0), (None, np.float32(1)), (None, np.int64(1)), (None, np.array([1.0]))]:
        assert_same(after(*rewards), after(None, 1))


@pytest.mark.parametrize("name", [CARTPOLE, FRAMES])
def test_a_policy_that_uses_no_reward_ignores_it(opened, name):
    episode = opened(name).episode()
    for step, reward in zip(steps(name), [None, None, 3.0, np.nan], strict=False):
        assert_same(episode.decide(step["obs"], reward).dist_inputs, step["dist_inputs"])
