"""A masked step leaves the same memory as a step that drew that action by itself, for every kind of memory."""

import numpy as np
import pytest

import rlexport
from tests.cases import Case, all_cases, assert_same
from tests.released import ARTIFACTS, LSTM


def one_hot(action, space):
    counts = space.get("nvec", [space.get("n")])
    picks = np.ravel(action) - space.get("start", 0)
    return np.concatenate([np.arange(count) == pick for count, pick in zip(counts, picks, strict=True)])


def assert_remembers(policy, case):
    space = case.facts["spaces"]["default_policy"]["action"]
    drawing, masked = policy.episode(explore=True, seed=1), policy.episode()
    for step in case.episodes()[0][:12]:
        drawn = drawing.decide(step["obs"], step["reward"])
        mask = one_hot(drawn.action, space)
        forced = masked.decide(step["obs"], step["reward"], action_mask=mask)
        assert_same(forced.action, drawn.action)
        assert_same(forced.dist_inputs[mask], drawn.dist_inputs[mask])


def may_remember_actions(case):
    if case.facts["algorithm"] == "R2D2":  # It can't explore.
        return False
    space = case.facts.get("spaces", {}).get("default_policy", {}).get("action", {})
    covers = f"{case.name} {case.facts.get('covers')}".lower()
    is_discrete = space.get("type") in ("Discrete", "MultiDiscrete")
    return (
        case.converts_plainly
        and is_discrete
        and any(word in covers for word in ("prev", "lstm", "attention"))
    )


@pytest.mark.parametrize("name", [case.name for case in all_cases() if may_remember_actions(case)])
def test_every_memory_holds_the_masked_action(name, converted):
    assert_remembers(rlexport.load(converted(name)), Case(name))


def test_an_artifact_of_format_1_holds_it_too():
    assert_remembers(rlexport.load(ARTIFACTS / LSTM), Case(LSTM))
