"""Checking what callers pass with a step: observations, rewards and exploration options.

A loaded policy and a remote one share these checks, so that they refuse the same.
"""

import math
import numbers
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import (
    Array,
    Box,
    Dict,
    Discrete,
    KeyPath,
    Leaf,
    MultiDiscrete,
    Space,
    Tuple,
    leaves,
    tensor_dtype,
)
from rlexport.formats.spec import Spec

# Up to this many numbers, plain Python beats the fixed cost of a NumPy call.
_FEW = 48
MAX_ID = 1024  # Characters in the id of an agent, an episode or a request, and in a model's name.


def all_finite(array: Array) -> bool:
    if array.size <= _FEW and math.isfinite(sum((array if array.ndim == 1 else array.ravel()).tolist(), 0.0)):
        return True
    return bool(np.isfinite(array).all())


def _field(path: KeyPath, root: str = "observation") -> str:
    return root + "".join(f"[{brief(key)}]" for key in path)


class _LeafReader:
    def __init__(self, path: KeyPath, leaf: Leaf) -> None:
        self._path, self._leaf, self._shape = path, leaf, leaf.shape
        self._dtype = np.dtype(tensor_dtype(leaf))
        self._is_float = self._dtype.kind == "f"
        self._is_bytes = self._dtype == np.uint8
        self._low, self._high = whole_range(leaf)
        self._choices = range(self._low, self._high + 1) if isinstance(leaf, Discrete) else range(0)

    def read(self, value: Any, rows: tuple[int, ...] = ()) -> Array:
        # What environments give needs few checks.
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == rows + self._shape:
            if self._is_bytes or (self._is_float and all_finite(value)):
                return value
        elif type(value) is int and not rows and value in self._choices:
            return np.array(value, np.int64)
        return self._convert(value, rows)

    def _convert(self, value: Any, rows: tuple[int, ...]) -> Array:
        try:
            array = np.asarray(value)
            # NumPy keeps integers past 64 bits, and a mixed table's rows, as objects.
            if array.dtype.kind == "O" and all(isinstance(item, numbers.Real) for item in array.flat):
                array = array.astype(np.float64)
        except (ValueError, TypeError, RuntimeError, OverflowError):
            raise self._error(f"is no regular array of numbers: {brief(value)}") from None
        if array.dtype.kind not in "fiub":
            raise self._error(f"holds something other than numbers: {brief(value)}")
        shape = rows + self._shape
        if array.shape != shape:
            is_empty = not array.size and 0 in self._shape and array.shape[: len(rows)] == rows
            if not is_empty and (array.shape != rows or self._shape != (1,)):
                batch = " For several observations, send a batch." if array.shape[1:] == shape else ""
                raise self._error(f"has the shape {array.shape}, not {shape}", batch)
            array = array.reshape(shape)
        if array.dtype.kind == "f" and not all_finite(array):
            raise self._error("holds NaN or infinity" + _first(~np.isfinite(array)))
        if array.dtype == self._dtype and (self._is_float or self._is_bytes):
            return array
        return self._as_float(array) if self._is_float else self._as_whole(array)

    def _as_float(self, array: Array) -> Array:
        if array.size <= _FEW and max(map(abs, array.ravel().tolist()), default=0) < 3e38:
            return array.astype(self._dtype)
        with np.errstate(over="ignore"):
            narrowed = array.astype(self._dtype)
        if not all_finite(narrowed):
            raise self._error(f"holds a number too large for {self._dtype}" + _first(~np.isfinite(narrowed)))
        return narrowed

    def _as_whole(self, array: Array) -> Array:
        if array.dtype.kind == "f":
            array = array.astype(np.float64)
            if (fraction := array != np.floor(array)).any():
                pixels = " Send pixels as 0 to 255, not scaled to 0 to 1." if self._is_bytes else ""
                raise self._error(f"holds the fraction {array[fraction][0]}{_first(fraction)}", pixels)
        elif array.dtype.kind == "b":
            array = array.astype(np.uint8)
        # Not `> high`: as a float, the largest int64 equals the first number that overflows.
        if (outside := (array < self._low) | (array >= self._high + 1)).any():
            raise self._error(f"holds {array[outside][0]}{_first(outside)}, which is out of range")
        return array.astype(self._dtype)

    def _error(self, problem: str, advice: str = "") -> Error:
        return Error("bad-observation", f"{_field(self._path)} {problem}. Its space is {self._leaf}.{advice}")


def whole_range(leaf: Leaf) -> tuple[Any, Any]:
    """Return the least and the greatest whole number that a leaf takes.

    A Box is held to its type, not its bounds: RLlib accepts values outside them.
    """
    if isinstance(leaf, Discrete):
        return leaf.start, leaf.start + leaf.n - 1
    if isinstance(leaf, MultiDiscrete):
        return 0, np.array(leaf.nvec) - 1
    if isinstance(leaf, Box) and "int" in leaf.dtype:
        limits = np.iinfo(leaf.dtype)
        return limits.min, min(limits.max, 2**63 - 1)
    return 0, 1


def _first(mask: Array) -> str:
    return f" at {list(map(int, np.unravel_index(mask.argmax(), mask.shape)))}" if mask.ndim else ""


class ObservationReader:
    """Checks observations, and turns each into one array for each leaf, in the order of `leaves(space)`."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._nested = isinstance(space, Dict | Tuple)
        self._readers = [_LeafReader(path, leaf) for path, leaf in leaves(space)]
        # A float in one row of a list would make NumPy round the large integers of the others.
        self._reads_whole = not (self._nested or (isinstance(space, Box) and "int64" in space.dtype))

    def read(self, observation: Any) -> list[Array]:
        if not self._nested:
            return [self._readers[0].read(observation)]
        parts = _split(self._space, observation, ())
        return [reader.read(part) for reader, part in zip(self._readers, parts, strict=True)]

    def read_batch(self, observations: Any, labels: Sequence[int] | None = None) -> list[Array]:
        """Check a sequence of observations, or a vector environment's dict or tuple of batches.

        The result is empty for no rows. `labels` are the rows' numbers in a message.
        """
        if self._holds_batches(observations):
            parts = _split(self._space, observations, ())
            rows = (_count(parts[0]),)
            return [reader.read(part, rows) for reader, part in zip(self._readers, parts, strict=True)]
        count = _count(observations)
        if count and (self._reads_whole or (not self._nested and isinstance(observations, np.ndarray))):
            try:
                return [self._readers[0].read(observations, (count,))]
            except Error:
                pass  # Reading row by row names the one at fault.
        read = []
        for index, observation in enumerate(observations):
            try:
                read.append(self.read(observation))
            except Error as error:
                raise in_row(labels[index] if labels else index, error) from None
        return [np.array(column) for column in zip(*read, strict=True)]

    def _holds_batches(self, observations: Any) -> bool:
        if not isinstance(self._space, Tuple) or not isinstance(observations, tuple):
            return isinstance(self._space, Dict) and isinstance(observations, Mapping)
        # A tuple may be either. Read as rows, a square one would be transposed in silence.
        try:
            parts = _split(self._space, observations, ())
        except Error:
            return False
        return all(
            isinstance(part, np.ndarray) and part.ndim == len(leaf.shape) + 1
            for part, (_, leaf) in zip(parts, leaves(self._space), strict=True)
        )


def in_row(row: int, error: Error) -> Error:
    return Error(error.code, f"In row {row} of the batch: {error}")


def _count(batch: Any) -> int:
    if not isinstance(batch, Mapping | Set | str | bytes):
        try:
            return len(batch)
        except TypeError:
            pass
    raise Error("bad-observation", f"A batch is a list or an array of observations, not {brief(batch)}.")


def _split(space: Space, value: Any, path: KeyPath) -> list[Any]:
    if isinstance(space, Dict):
        if not isinstance(value, Mapping):
            raise Error(
                "bad-observation",
                f"{_field(path)} must be a dict with the keys {listing(space.spaces)}, not {brief(value)}.",
            )
        if value.keys() != space.spaces.keys():
            missing = [key for key in space.spaces if key not in value]
            unknown = [key for key in value if key not in space.spaces]
            faults = {"lacks": missing, "has the unknown": unknown}
            problems = [f"{fault} {listing(keys)}" for fault, keys in faults.items() if keys]
            raise Error(
                "bad-observation",
                f"{_field(path)} {' and '.join(problems)}. Its keys are {listing(space.spaces)}.",
            )
        return [part for key, item in space.spaces.items() for part in _split(item, value[key], (*path, key))]
    if isinstance(space, Tuple):
        is_array = isinstance(value, np.ndarray) and value.ndim
        is_sequence = is_array or (isinstance(value, Sequence) and not isinstance(value, str | bytes))
        if not is_sequence or len(value) != len(space.spaces):
            raise Error(
                "bad-observation",
                f"{_field(path)} must be a tuple or list of {len(space.spaces)} items, not {brief(value)}.",
            )
        return [part for at, item in enumerate(space.spaces) for part in _split(item, value[at], (*path, at))]
    return [value]


def check_exploration(spec: Spec, policy_id: str, explore: object, seed: object) -> None:
    if explore is not None and not isinstance(explore, int | np.bool_):  # The text "false" would turn it on.
        raise Error("bad-argument", f"explore must be true or false, not {brief(explore)}.")
    if seed is not None and (
        not isinstance(seed, numbers.Integral) or isinstance(seed, bool) or not 0 <= int(seed) < 2**63
    ):
        raise Error("bad-argument", f"seed must be a whole number from 0 to 2**63 - 1, not {brief(seed)}.")
    policy = spec.policies[policy_id]
    if explore and "explore" not in policy.graphs:
        raise Error(
            "unsupported",
            f"This {spec.source.algorithm} policy has no distribution to sample "
            f"(it is {policy.distribution}). Leave `explore` off.",
        )


def read_episode_id(episode_id: object) -> str | None:
    if episode_id is None:
        return None
    return read_id(episode_id, "episode_id")


def read_id(value: object, name: str) -> str:
    """Return an id as text, as JSON's keys are."""
    if (
        isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    ):  # Some languages have only floats.
        value = int(value)
    if isinstance(value, str | numbers.Integral) and not isinstance(value, bool):
        with suppress(ValueError):  # Half a surrogate pair could not be sent back.
            if len(text := str(value).encode().decode()) <= MAX_ID:
                return text
    raise Error(
        "bad-argument", f"{name} must be an integer or text of up to {MAX_ID} characters, not {brief(value)}."
    )


def read_reward(reward: Any) -> Array:
    if reward is None:
        raise Error(
            "bad-argument", "This policy uses the previous reward: pass `reward` on every step but the first."
        )
    number = reward.item() if isinstance(reward, np.ndarray | np.generic) and reward.size == 1 else reward
    if not isinstance(number, int | float) or abs(number) > 3e38 or math.isnan(number):
        raise Error("bad-argument", f"reward must be one finite number, not {brief(reward)}.")
    return np.array(number, np.float32)
