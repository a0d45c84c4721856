"""A whole multi-agent step. Each agent must get what RLlib gave it in an episode of its own."""

import copy
import pickle

import numpy as np
import pytest

from tests.cases import CARTPOLE, Case, assert_same
from tests.contract.kinds import LSTM, MULTI_AGENT, observations, refused

FIRST, SECOND = Case(LSTM).episodes()[:2]


def take(episode, steps, rewards=None):
    """Give each agent one of RLlib's steps, and check what it decides."""
    earned = {agent: step["reward"] for agent, step in steps.items()} if rewards is None else rewards
    decisions = episode.decide({agent: step["obs"] for agent, step in steps.items()}, earned)
    assert list(decisions) == list(steps)
    for agent, step in steps.items():
        for field in ("action", "dist_inputs", "value"):
            assert_same(getattr(decisions[agent], field), step[field])


@pytest.fixture
def episode(opened):
    return opened(LSTM, multi_agent=True).episode()


def test_each_agent_gets_its_own_policy(opened):
    team, case = opened(MULTI_AGENT, multi_agent=True), Case(MULTI_AGENT)
    for car, light in zip(case.episodes("driver")[0], case.episodes("signal")[0], strict=False):
        actions = team.act({"signal": light["obs"], "driver": car["obs"]})
        assert list(actions) == ["signal", "driver"]
        assert_same(actions, {"signal": light["action"], "driver": car["action"]})
    assert (type(actions["signal"]), actions["driver"].dtype) == (int, np.float32)
    assert team.act({}) == {}


def test_an_agent_with_no_known_policy_is_refused_until_one_is_stated(opened):
    step = Case(MULTI_AGENT).episodes("signal")[0][0]
    with refused("not-found", "'bus'", "'driver'", "`policy`"):
        opened(MULTI_AGENT, multi_agent=True).act({"bus": step["obs"]})
    assert opened(MULTI_AGENT, "signal", multi_agent=True).act({"bus": step["obs"]}) == {
        "bus": step["action"]
    }


def test_agents_join_and_leave(episode):
    for at in range(8):
        steps = {"early": FIRST[at]} if at < 5 else {}
        take(episode, steps | ({7: SECOND[at - 2]} if at >= 2 else {}))
    assert episode.states.keys() == {"early", "7"}


def test_rewards_add_up_while_an_agent_waits_for_its_turn(episode):
    scripts = {"white": FIRST, "black": SECOND}
    take(episode, {"white": FIRST[0]}, {})
    for turn in range(1, 10):
        mover, other = ("black", "white") if turn % 2 else ("white", "black")
        now, coming = scripts[mover][turn // 2], scripts[other][(turn + 1) // 2]
        take(episode, {mover: now}, {mover: (now["reward"] or 0) * 0.25, other: coming["reward"] * 0.75})


def test_states_can_be_saved_copied_and_forgotten(episode):
    assert episode.states == {}
    for at in range(3):
        take(episode, {"a": FIRST[at], "b": SECOND[at]})
    saved = episode.states
    for other in (copy.deepcopy(episode), pickle.loads(pickle.dumps(episode)), episode):
        take(other, {"a": FIRST[3], "b": SECOND[3]})
    episode.states = saved
    take(episode, {"a": FIRST[3], "b": SECOND[3]})
    episode.states = {"a": saved["a"]}
    take(episode, {"a": FIRST[3], "b": FIRST[0]})


def test_a_step_that_fails_names_the_agent_and_changes_nothing(episode):
    take(episode, {"a": FIRST[0], "b": SECOND[0]})
    both = {"a": FIRST[1]["obs"], "b": SECOND[1]["obs"]}
    with refused("bad-observation", "'b'"):
        episode.act(both | {"b": [1]}, {"a": 5, "b": 5})
    with refused("bad-argument", "'a'", "reward"):
        episode.act(both)
    with refused("bad-argument", "'B'"):
        episode.act(both, {"a": 5, "B": 5})
    with refused("bad-argument", "'A'"):
        episode.act(both, {"a": 5, "b": 5}, action_masks={"A": [1, 0, 0]})
    with refused("bad-observation", "dict by agent"):
        episode.act(list(both.values()))
    take(episode, {"a": FIRST[1], "b": SECOND[1]})


def test_a_policy_with_memory_points_to_episode(opened):
    with refused("bad-state", "episode()"):
        opened(LSTM, multi_agent=True).act({"a": FIRST[0]["obs"]})


def test_each_agent_has_its_own_mask(opened):
    obs = observations(CARTPOLE)[0]
    actions = opened(CARTPOLE, multi_agent=True).act(
        dict.fromkeys("abc", obs), action_masks={"a": [1, 0], "b": [0, 1]}
    )
    assert actions == {"a": 0, "b": 1, "c": opened(CARTPOLE).act(obs)}


def test_an_agents_seeded_noise_does_not_depend_on_the_others(opened):
    team, crowd = opened(CARTPOLE, multi_agent=True), dict.fromkeys(range(40), np.zeros(4))
    actions = team.act(crowd, explore=True, seed=3)
    assert set(actions.values()) == {0, 1}
    some = team.act({agent: crowd[agent] for agent in range(39, 0, -3)}, explore=True, seed=3)
    assert some.items() <= actions.items()
