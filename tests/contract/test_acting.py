"""Actions, decisions and batches."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlexport
from tests.cases import CARTPOLE, Case, assert_same
from tests.contract.kinds import (
    CONTINUOUS,
    DQN,
    LSTM,
    MULTI_AGENT,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    SAC,
    STATEFUL,
    STATELESS,
    observations,
    play,
    refused,
    steps,
)


@pytest.mark.parametrize("name", STATELESS + STATEFUL)
def test_episodes_give_rllibs_answers(opened, name):
    Case(name).assert_matches(opened(name))


@pytest.mark.parametrize("name", STATELESS)
def test_every_way_to_ask_gives_rllibs_action(opened, name):
    policy, batch = opened(name), observations(name)[:4]
    expected = [step["action"] for step in steps(name)[:4]]
    assert_same(tuple(policy.act(obs) for obs in batch), expected)
    assert_same(tuple(policy.decide(obs).action for obs in batch), expected)
    assert_same(tuple(policy.act_batch(batch)), expected)
    assert_same(tuple(decision.action for decision in policy.decide_batch(batch)), expected)
    assert_same(policy.episode().act(batch[0]), expected[0])


def test_an_action_is_what_the_environment_takes(opened):
    policy, obs = opened(NESTED_ACTIONS), observations(NESTED_ACTIONS)[0]
    for action in (policy.act(obs), policy.act_batch([obs])[0], policy.decide(obs, explore=True).action):
        assert list(action) == ["tool", "move", "fire"]
        assert [type(part) for part in action.values()] == [tuple, np.ndarray, int]
        assert action["move"].dtype == np.float32
        assert policy.action_space.contains(action)
    assert type(opened(CARTPOLE).act_batch([[0, 0, 0, 0]])[0]) is int
    torque = opened(CONTINUOUS).act_batch([[1, 0, 0]])[0]
    assert (torque.shape, torque.dtype) == ((1,), np.float32)


@pytest.mark.parametrize(("name", "has_value"), [(CARTPOLE, True), (DQN, False), (SAC, False)])
def test_a_decision_has_a_value_where_the_algorithm_has_one(opened, name, has_value):
    policy, batch = opened(name), observations(name)[:2]
    for decision in (policy.decide(batch[1]), policy.decide_batch(batch)[1]):
        assert isinstance(decision, rlexport.Decision)
        assert decision.dist_inputs.dtype == np.float32
        assert_same(decision.dist_inputs, steps(name)[1]["dist_inputs"])
        assert decision.logp is None
        assert type(decision.value) is (float if has_value else type(None))
        assert not has_value or decision.value == pytest.approx(steps(name)[1]["value"], rel=1e-4, abs=1e-4)


def test_results_are_the_callers_to_keep(opened):
    policy, (first, second, *_) = opened(CONTINUOUS), observations(CONTINUOUS)
    decision = policy.decide(first)
    policy.decide(second)
    assert_same(decision.dist_inputs, steps(CONTINUOUS)[0]["dist_inputs"])
    decision.action[:] = decision.dist_inputs[:] = 99
    assert_same(policy.act(first), steps(CONTINUOUS)[0]["action"])


def test_an_empty_batch_has_no_actions(opened):
    assert opened(CARTPOLE).act_batch([]) == []
    assert opened(CARTPOLE).act_batch(np.zeros((0, 4))) == []
    assert opened(NESTED_OBSERVATIONS).decide_batch([], explore=True) == []


def test_a_vector_environments_batch_is_read_by_column(opened):
    from gymnasium.vector.utils import concatenate, create_empty_array

    policy, rows = opened(NESTED_OBSERVATIONS), observations(NESTED_OBSERVATIONS)[:3]
    space = policy.observation_space
    decisions = policy.decide_batch(concatenate(space, rows, create_empty_array(space, 3)))
    expected = [step["dist_inputs"] for step in steps(NESTED_OBSERVATIONS)[:3]]
    assert_same(tuple(decision.dist_inputs for decision in decisions), expected)


def test_threads_share_a_policy(opened):
    stateless, stateful = opened(CARTPOLE), opened(LSTM)
    plain, recurrent = steps(CARTPOLE)[:8], steps(LSTM)[:5]

    def work(index):
        step = plain[index % len(plain)]
        assert_same(stateless.decide(step["obs"]).dist_inputs, step["dist_inputs"])
        assert stateless.act_batch([step["obs"]] * (index + 1)) == [step["action"]] * (index + 1)
        assert_same(play(stateful.episode(), recurrent), [step["dist_inputs"] for step in recurrent])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(32)))


def test_one_of_several_policies_is_chosen_by_name(opened):
    for name in ("driver", "signal"):
        assert opened(MULTI_AGENT, name).name == name
        Case(MULTI_AGENT).assert_matches(opened(MULTI_AGENT, name), name)
    with refused("bad-argument", "driver", "signal"):
        opened(MULTI_AGENT)
    with refused("not-found", "pilot", "driver"):
        opened(MULTI_AGENT, "pilot")


def test_a_policy_describes_itself(opened, converted, request):
    policy = opened(LSTM)
    assert isinstance(policy, rlexport.Policy)
    assert policy.artifact_id == converted(LSTM).id
    assert policy.spec == converted(LSTM).spec["policies"]["default_policy"]
    assert (policy.stateful, opened(CARTPOLE).stateful) == (True, False)
    assert (policy.observation_space.shape, policy.action_space.n) == ((5,), 3)
    assert policy.device == ("cuda:0" if "cuda" in request.node.name else "cpu")
    assert "Discrete(3)" in repr(policy)
    assert all(word in policy._repr_html_() for word in ("PPO", "Discrete(3)", "lstm", policy.engine))


def test_a_pickled_policy_acts_the_same(opened):
    with pickle.loads(pickle.dumps(opened(CARTPOLE))) as copy:
        assert copy.engine == opened(CARTPOLE).engine
        Case(CARTPOLE).assert_matches(copy)
