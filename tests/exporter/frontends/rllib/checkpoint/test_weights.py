"""The wrappings that releases have put around a policy's tensors."""

import numpy as np
import pytest

from rlexport.exporter.frontends.rllib.checkpoint.weights import policy_from_state
from rlexport.exporter.safe_load.stubs import Stub

KERNEL, VECTOR = np.ones((2, 3)), np.ones(5)
NAMED = {"kernel": KERNEL, "log_alpha": np.float32(2)}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (VECTOR, VECTOR),
        ([VECTOR, 0.1], VECTOR),
        ([NAMED, 0.1, False], NAMED),
        ([[KERNEL, VECTOR], 0.1], [KERNEL, VECTOR]),
        ([KERNEL, np.float32(2)], [KERNEL, 2]),
        (NAMED | {"_optimizer_variables": {"slot": KERNEL}}, NAMED),
        ({"_state": [KERNEL, VECTOR], "_optimizer_variables": [Stub("variable")]}, [KERNEL, VECTOR]),
        ({"_state": {"weights": [KERNEL], "global_timestep": 1}}, [KERNEL]),
        ({"weights": NAMED, "global_timestep": 1}, NAMED),
        ({"weights": KERNEL, "bias": VECTOR}, {"weights": KERNEL, "bias": VECTOR}),
        ({"model": {"kernel": KERNEL}, "mixer": None}, {"model.kernel": KERNEL}),
    ],
)
def test_unwrapping(state, expected):
    policy = policy_from_state(state)
    assert (type(policy.weights), policy.problems) == (type(expected), [])
    np.testing.assert_equal(policy.weights, expected)


@pytest.mark.parametrize("state", [None, {}, [], np.zeros(0), {"weights": None, "global_timestep": 1}])
def test_no_weights(state):
    policy = policy_from_state(state)
    assert (policy.weights, [problem.code for problem in policy.problems]) == (None, ["no-weights"])


@pytest.mark.parametrize("broken", [KERNEL * np.nan, KERNEL * np.inf, VECTOR * np.nan])
def test_diverged_weights_are_named_and_kept(broken):
    policy = policy_from_state({"good": KERNEL, "bad": broken})
    (problem,) = policy.problems
    assert (problem.code, list(policy.weights)) == ("not-finite", ["good", "bad"])
    assert "'bad'" in problem.message and "good" not in problem.message


def test_a_healthy_run_may_hold_infinite_bounds_and_an_unstarted_average():
    assert policy_from_state({"high": VECTOR * np.inf, "average": np.float32("nan")}).problems == []


def test_an_object_among_the_weights_is_named():
    (problem,) = policy_from_state({"kernel": KERNEL, "table": Stub("mine.Table")}).problems
    assert problem.code == "unsupported"
    assert "'table'" in problem.message and "mine.Table" in problem.message


def test_one_tensor_under_endless_names_is_refused():
    for state in ([[[KERNEL] * 100] * 100] * 100, [np.broadcast_to(1.0, 2**28)] * 4):
        assert [problem.code for problem in policy_from_state(state).problems] == ["too-large"]
