"""One policy's tensors, out of whatever its release wraps them in."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.rllib.checkpoint.files import collect_errors
from rlexport.exporter.frontends.rllib.checkpoint.stored import StoredPolicy, Weights
from rlexport.exporter.safe_load.limits import Budget, PastLimit
from rlexport.exporter.safe_load.stubs import Stub, kind_of
from rlexport.formats.spaces import Array

MAX_WEIGHT_BYTES = 4 * 2**30  # Of one policy. A tensor under several names counts once for each.
MAX_TENSORS = 100_000


_NOT_WEIGHTS = ("_optimizer_variables", "_exploration_state")


def policy_from_state(state: Any) -> StoredPolicy:
    """Start a policy from what `Policy.get_state()` returned."""
    keys: set[str] = set()
    if isinstance(state, dict) and "_state" in state:  # Eager TensorFlow, up to Ray 1.4.
        keys.update(key for key in state if isinstance(key, str))
        state = state["_state"]
    if isinstance(state, dict) and "weights" in state and not _is_only_tensors(state):
        keys.update(key for key in state if isinstance(key, str))
        state = state["weights"]
        if isinstance(state, dict) and list(state) == ["_state"]:  # MADDPG.
            state = state["_state"]
    elif isinstance(state, dict):
        keys.update(key for key in _NOT_WEIGHTS if key in state)
    elif _has_exploration_settings(state):
        state = state[0]
    policy = policy_from_weights(state)
    policy.state_keys = frozenset(keys)
    return policy


def policy_from_weights(stored: Any) -> StoredPolicy:
    policy = StoredPolicy(None)
    with collect_errors(policy.problems, "The set of weights"):
        policy.weights = _weights(stored, policy.problems)
        _check_finite(policy.weights)
    return policy


def _is_only_tensors(state: dict[Any, Any]) -> bool:
    """Return whether `weights` is one tensor, and not the wrapper of them all.

    A model may well have a parameter that is called `weights`.
    """
    return isinstance(state["weights"], np.ndarray) and "global_timestep" not in state


def _has_exploration_settings(state: Any) -> bool:
    """Return whether the state is a list of the weights and exploration settings.

    Up to Ray 0.8, DQN stores [weights, epsilon], and DDPG [weights, noise scale, phase].
    """
    if not isinstance(state, list) or len(state) not in (2, 3):
        return False
    is_layer = isinstance(state[0], np.ndarray) and state[0].ndim != 1
    return not is_layer and all(isinstance(item, int | float | np.generic) for item in state[1:])


def _weights(stored: Any, problems: list[Error]) -> Weights:
    named: dict[str, Array] = {}
    foreign: dict[str, str] = {}
    for name, value in _walk(stored, "", Budget("it", MAX_TENSORS), 0):
        if isinstance(value, np.ndarray | np.number | np.bool_ | float) or type(value) in (int, bool):
            if name in named or (array := np.asarray(value)).dtype == object:
                raise ValueError(f"{brief(name)} is stored twice, or is no tensor")
            named[name] = array
        elif value is not None:
            foreign[name] = kind_of(value)
    if sum(array.nbytes for array in named.values()) > MAX_WEIGHT_BYTES:
        raise PastLimit(f"it is larger than {MAX_WEIGHT_BYTES // 2**30} GiB")
    if foreign:
        error = Error(
            "unsupported",
            f"The weights {listing(foreign)} are not arrays of numbers, but {next(iter(foreign.values()))}.",
        )
        if not named:
            raise error
        problems.append(error)
    if not any(array.size for array in named.values()):
        raise Error(
            "no-weights",
            "RLlib saved no weights for this policy. Either it has no network (a random or scripted "
            "policy), or its model did not register its variables, and then they are lost: fix the model "
            "and train again.",
        )
    if isinstance(stored, np.ndarray):
        return stored
    is_flat_list = isinstance(stored, list | tuple) and list(named) == list(map(str, range(len(stored))))
    return list(named.values()) if is_flat_list else named


def _walk(stored: Any, name: str, budget: Budget, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each stored tensor with its name.

    A nested entry gets a dotted name.
    """
    budget.visit(depth)
    if isinstance(stored, Stub) and (stored.entries or stored.elements):
        stored = stored.entries or stored.elements
    if not isinstance(stored, dict | list | tuple):
        yield name, stored
        return
    for key, item in stored.items() if isinstance(stored, dict) else enumerate(stored):
        if not isinstance(key, str | int) or len(str(key)) > 1000:
            raise ValueError(f"a tensor's name is too long, or stored as {kind_of(key)}")
        if key not in _NOT_WEIGHTS:
            yield from _walk(item, f"{name}.{key}" if depth else str(key), budget, depth + 1)


def _check_finite(weights: Weights) -> None:
    """Refuse weights that hold NaN or infinity.

    Healthy runs do keep NaN in a running average that has not started, and infinity in a bound.
    """
    named = {"vector": weights} if isinstance(weights, np.ndarray) else weights
    broken = [
        name
        for name, array in (named.items() if isinstance(named, dict) else enumerate(named))
        if array.size > 1 and (not np.isfinite(array).all() if array.ndim > 1 else np.isnan(array).any())
    ]
    if broken:
        raise Error(
            "not-finite",
            f"The weights {listing(broken, 3)} hold NaN or infinity: training diverged before this "
            "checkpoint. Use an earlier one.",
        )
