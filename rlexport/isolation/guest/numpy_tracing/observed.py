"""What a bare environment really gives. Its wrappers compute with that, whatever its space declares."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..envs.adapters import reset
from ..errors import Refusal
from ..spaces import from_gym
from ..tracing import nests
from .arrays import can_hold
from .tracer import Tracer, by_space

_STEPS = 8


class Observed:
    def __init__(self, env: Any) -> None:
        self.space = from_gym(env.observation_space)  # With float64 where the environment gives that.
        self.advice = ""  # For code that fails on a list or tuple which the environment gives for an array.
        self._examples: list[Any] = []
        self._dtypes: dict[nests.Path, Any] = {}
        with suppress(Exception):  # A stand-in for the simulator may have nothing but spaces.
            self._examples.append(by_space(self._array, reset(env, 0), env.observation_space))
            for _ in range(_STEPS):
                observation, _, *endings, _ = env.step(env.action_space.sample())
                self._examples.append(by_space(self._array, observation, env.observation_space))
                if any(endings):
                    break
        self._note_dtypes(self.space, ())

    def _array(self, leaf: Any) -> Any:
        if isinstance(leaf, (list, tuple)):
            kind = "list" if isinstance(leaf, list) else "tuple"
            self.advice = (
                f"The environment gives a {kind} where its space has an array, and the trace takes an array. Begin "
                f"the innermost wrapper's code with `obs = {kind}(obs)`, which makes both the same."
            )
        array = np.array(leaf)
        is_pythons_truth = array.dtype.kind == "b" and not isinstance(leaf, (np.ndarray, np.generic))
        return array.astype(np.int64) if is_pythons_truth else array

    def _note_dtypes(self, space: dict[str, Any], path: nests.Path) -> None:
        if "spaces" in space:
            members = space["spaces"]
            for key, member in members.items() if isinstance(members, dict) else enumerate(members):
                self._note_dtypes(member, (*path, key))
            return
        seen = [flat[path] for flat in map(nests.flatten, self._examples) if path in flat]
        if not seen or not all(map(can_hold, seen)) or any(item.dtype == np.uint64 for item in seen):
            return
        dtype = np.result_type(*(item.dtype for item in seen[1:] or seen))
        if not _holds(dtype, seen[0]):  # The first is often zeros of any type.
            dtype = np.promote_types(dtype, seen[0].dtype)
        declared = np.dtype(space.get("dtype", np.int64))
        if dtype == np.float64 and not any(map(np.any, seen)) and declared.kind != "f":
            return  # The `np.zeros` of a stand-in for the simulator.
        if declared.kind == "f" and dtype.kind == "i" and dtype.itemsize >= 4:
            dtype = np.dtype(np.float64)  # It computes as they do, and later steps may have fractions.
        elif declared.kind == dtype.kind == "f" and dtype.itemsize > declared.itemsize:
            space["dtype"] = dtype.name
        elif declared.kind != "f" and not all(_holds(declared, item) for item in seen):
            raise Refusal(
                "mismatch",
                f"The environment gives {'.'.join(map(str, ('obs', *path)))} in {dtype}, with values that its "
                f"space's {declared} can't hold. Make the space say what it gives.",
            )
        self._dtypes[path] = dtype

    def traced(self, tracer: Tracer) -> Any:
        return self.as_given(tracer.input(("obs",), self.space))

    def as_given(self, observation: Any) -> Any:
        """Return a real or traced value of the space with the environment's types, and its order of keys."""
        leaves = {
            path: leaf if path not in self._dtypes else _typed(leaf, self._dtypes[path])
            for path, leaf in nests.flatten(observation).items()
        }
        orders = nests.orders_of(self._examples[0]) if self._examples else {}
        return nests.reordered(nests.fill(observation, leaves), orders)


def _typed(leaf: Any, dtype: Any) -> Any:
    return (leaf if hasattr(leaf, "astype") else np.array(leaf)[()]).astype(dtype)


def _holds(dtype: Any, array: Any) -> bool:
    return bool(np.all(array.astype(dtype) == array))
