"""The operations that a trace has recorded, and the path that it is taking through the code's branches.

Every element of every operation has an address. A traced array is a real array of addresses, so NumPy itself does
all indexing, reshaping and aliasing, and an operation is recorded only when something computes.
"""

from __future__ import annotations

import dis
import math
import os
import sys
import sysconfig
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, ClassVar, NoReturn

import numpy as np

from .program import Operation

MAX_OPERATIONS = 5000
MAX_PATHS = 256
_UNBOUNDED = (-math.inf, math.inf)
_OWN = os.path.dirname(os.path.dirname(__file__))
_TRUTHS = ("Equal", "Less", "LessOrEqual", "IsNaN")
_PRINTING = {"print", "debug", "info", "warn", "warning", "error"}
_MOVES = ("join", "take", "pick", "sort", "ReduceMax", "ReduceMin", "Where")


class Escape(BaseException):
    """The code did what a trace can't follow. No Exception, so that the code's own handlers let it pass."""


class Graph:
    current: ClassVar[Graph]

    def __init__(self) -> None:
        Graph.current = self
        self.operations: list[Operation] = []
        self.bounds: list[tuple[float, float]] = []  # Of each operation's elements.
        self._starts = np.zeros(MAX_OPERATIONS + 1, np.int64)
        self._known: dict[Any, int] = {}
        self.last_branch = "it"
        self.needs_real_truths = False  # The code has `is True`, which no proxy can answer.
        self.begin_path([])

    def begin_path(self, forced: list[tuple[int, bool]]) -> None:
        """Start a run of the code, whose first branches go as `forced` says."""
        self._forced = forced
        self.decisions: dict[int, bool] = {}  # By condition, in the order in which they were met.
        self._ranges: dict[int, tuple[float, float]] = {}  # Narrower than `bounds`, by the decisions.
        self.settled: dict[int, int] = {}  # Integers that have one value on this path, by operation.
        self.viewed: list[Any] = []  # Arrays with a view that the trace holds as a copy.
        self.escaped: Escape | None = None
        self.printed: str | None = None  # Where a traced value became text.

    def add(
        self,
        kind: str,
        inputs: tuple[int, ...],
        shape: tuple[int, ...],
        dtype: str,
        value: Any = None,
        bounds: tuple[float, float] | None = None,
    ) -> int:
        """Return the operation's number. Equal operations have the same one, on every path."""
        key = kind, inputs, shape, dtype, value.tobytes() if isinstance(value, np.ndarray) else value
        if key not in self._known:
            number = len(self.operations)
            if number == MAX_OPERATIONS:
                escape(f"takes over {MAX_OPERATIONS:,} operations. Use whole arrays instead of loops")
            self.operations.append(Operation(kind, inputs, shape, dtype, value))
            self.bounds.append(bounds or self._infer_bounds(self.operations[-1]))
            self._starts[number + 1] = self._starts[number] + int(np.prod(shape))
            self._known[key] = number
        return self._known[key]

    def constant(self, value: Any, dtype: str) -> int:
        array = np.array(value, dtype, order="C")
        return self.add("constant", (), array.shape, dtype, array)

    def addresses(self, number: int) -> Any:
        return np.arange(*self._starts[number : number + 2]).reshape(self.operations[number].shape)

    def value_at(self, addresses: Any, dtype: str) -> Any:
        """Return the elements' values, or None unless all are constants."""
        owners, offsets = self._locate(addresses)
        values = np.empty(owners.size, dtype)
        for owner in np.unique(owners):
            if self.operations[owner].kind != "constant":
                return None
            values[owners == owner] = self.operations[owner].value.ravel()[offsets[owners == owner]]
        return values.reshape(addresses.shape)

    def gather(self, addresses: Any, dtype: str) -> int:
        """Return an operation whose elements are those at the addresses."""
        known = self.value_at(addresses, dtype)
        if known is not None:
            return self.constant(known, dtype)
        owners, positions = self._locate(addresses)
        parts, size, is_fixed = [], 0, np.zeros(owners.size, bool)
        for owner in owners[np.sort(np.unique(owners, return_index=True)[1])].tolist():
            if self.operations[owner].kind == "constant":
                is_fixed |= owners == owner
            else:
                positions[owners == owner] += size
                parts.append(owner)
                size += int(np.prod(self.operations[owner].shape))
        if is_fixed.any():
            fixed, places = np.unique(addresses.ravel()[is_fixed], return_inverse=True)
            parts.append(self.constant(self.value_at(fixed, dtype), dtype))
            positions[is_fixed] = size + places
            size += fixed.size
        source = parts[0] if len(parts) == 1 else self.add("join", tuple(parts), (size,), dtype)
        if self.operations[source].shape == addresses.shape and (positions == np.arange(size)).all():
            return source
        return self.add("take", (source,), addresses.shape, dtype, positions.reshape(addresses.shape))

    def decide(self, condition: int) -> bool:
        """Return the side that this path takes at a branch. A new branch is taken as true first."""
        ranges = [self._range_if(condition, side) for side in (False, True)]
        possible = [low <= high for _, low, high in ranges]
        if not all(possible):
            return possible[True]
        if condition not in self.decisions:
            at = len(self.decisions)
            if at == MAX_PATHS:
                escape("loops for as long as the data says")
            expected, side = self._forced[at] if at < len(self._forced) else (condition, True)
            if expected != condition:
                escape("takes another course each time that it runs")
            self.decisions[condition], self.last_branch = side, place()
            number, low, high = ranges[side]
            self._ranges[number] = low, high
        return self.decisions[condition]

    def _range_if(self, condition: int, side: bool) -> tuple[int, float, float]:
        """Return an integer that a condition tests, and its range on this path if that goes this way.

        So `if t > 0` rules out a later `t <= 0`, on which the code might raise.
        """
        operation = self.operations[condition]
        given = [self.operations[number] for number in operation.inputs]
        if (
            operation.kind == "Sub"
            and self.bounds[operation.inputs[0]] == (1, 1)
            and given[1].kind in _TRUTHS
        ):
            return self._range_if(operation.inputs[1], not side)
        number, low, high = condition, float(side), float(side)
        constants = [item.kind == "constant" and item.dtype == "int64" for item in given]
        if operation.kind in ("Equal", "Less", "LessOrEqual") and sum(constants) == 1:
            at = constants.index(True)
            limit, tested = int(given[at].value.item()), operation.inputs[1 - at]
            if operation.kind != "Equal":
                gap = int((operation.kind == "Less") == side)
                is_below = side == (at == 1)
                number, low, high = (
                    (tested, -math.inf, limit - gap) if is_below else (tested, limit + gap, math.inf)
                )
            elif side:
                number, low, high = tested, limit, limit
            elif limit in self._range(tested):
                least, most = self._range(tested)
                number, low, high = tested, least + (least == limit), most - (most == limit)
        return number, max(low, self._range(number)[0]), min(high, self._range(number)[1])

    def _range(self, number: int) -> tuple[float, float]:
        return self._ranges.get(number, self.bounds[number])

    def sources(self, roots: list[int]) -> list[int]:
        """Return the operations that the roots need, with the roots, in order."""
        needed = set(roots)
        for number in range(max(roots, default=-1), -1, -1):
            if number in needed:
                needed.update(self.operations[number].inputs)
        return sorted(needed)

    def _locate(self, addresses: Any) -> tuple[Any, Any]:
        flat = addresses.ravel()
        owners = np.searchsorted(self._starts[: len(self.operations)], flat, "right") - 1
        return owners, flat - self._starts[owners]

    def _infer_bounds(self, operation: Operation) -> tuple[float, float]:
        """Return bounds that hold for any input. They show which integers have few enough values to try all."""
        kind, given = operation.kind, [self.bounds[number] for number in operation.inputs]
        if kind == "constant":
            has_bounds = operation.value.size and not np.isnan(operation.value).any()
            return (float(operation.value.min()), float(operation.value.max())) if has_bounds else _UNBOUNDED
        if kind in _TRUTHS:
            return 0, 1
        if kind in ("ArgMax", "ArgMin"):
            return 0, self._width(operation) - 1
        lows, highs = zip(*(given[1:] if kind == "Where" else given[:1] if kind == "pick" else given))
        if kind in _MOVES:
            return min(lows), max(highs)
        if kind in ("Max", "Min"):
            return (max(lows), max(highs)) if kind == "Max" else (min(lows), min(highs))
        if kind == "Mod" and operation.dtype == "int64" and lows[1] > 0:
            return 0, highs[1] - 1
        exact = 2**23 if operation.dtype == "float32" else 2**52  # Past this, even whole numbers are rounded.
        if max(map(abs, lows + highs)) > exact:
            return _UNBOUNDED
        if kind == "Div" and lows[1] > 1 / exact:
            ends = [x / y for x in given[0] for y in given[1]]
        elif kind in ("Add", "Sub", "Mul"):
            ends = [{"Add": x + y, "Sub": x - y, "Mul": x * y}[kind] for x in given[0] for y in given[1]]
        elif kind in ("Cast", "Floor", "Ceil", "Round"):
            ends = list(given[0])
        elif kind == "Neg":
            ends = [-end for end in given[0]]
        elif kind == "Abs":
            ends = [0, *map(abs, given[0])]
        elif kind in ("ReduceSum", "CumSum") and operation.dtype == "int64":
            ends = [end * count for end in given[0] for count in (1, self._width(operation))]
        else:
            return _UNBOUNDED
        return (math.floor(min(ends)), math.ceil(max(ends))) if max(map(abs, ends)) <= exact else _UNBOUNDED

    def _width(self, operation: Operation) -> int:
        return self.operations[operation.inputs[0]].shape[-1]


def escape(what: str) -> NoReturn:
    """Stop the trace. `what` completes "The code at FILE, line N"."""
    error = Escape(f"{place()} {what}")
    Graph.current.escaped = Graph.current.escaped or error
    raise error


def may_raise() -> None:
    """Note an operation that raises on some data. A trace never does, so it can't follow a handler."""
    if any(_has_handler(frame.f_code) for frame in callers()):
        escape("may raise an exception inside `try`, and a trace can't follow that. Test with `if` instead")


@lru_cache(maxsize=None)
def _has_handler(code: CodeType) -> bool:
    return not is_framework(code.co_filename) and any(
        item.opname == "POP_EXCEPT" for item in dis.get_instructions(code)
    )


def note_text() -> None:
    """Note that a traced value becomes text, unless the running statement prints it or leads straight to a `raise`."""
    for frame in callers()[:1]:
        code = list(dis.get_instructions(frame.f_code))
        ahead = [item for item in code if item.offset >= frame.f_lasti]
        behind = [item for item in reversed(code) if item.offset < frame.f_lasti]
        leaves = next(item for item in ahead if _is_one_of(item, "JUMP", "RETURN", "RAISE", "YIELD"))
        statement = takewhile(lambda item: not _is_one_of(item, "POP_", "STORE_", "RETURN"), behind)
        ends = next(item for item in ahead if _is_one_of(item, "POP_TOP", "STORE_", "RETURN", "RAISE"))
        prints = any(item.opcode in dis.hasname and item.argval in _PRINTING for item in statement)
        if leaves.opname == "RAISE_VARARGS" or (prints and ends.opname == "POP_TOP"):
            return
    Graph.current.printed = Graph.current.printed or place()


def _is_one_of(instruction: dis.Instruction, *words: str) -> bool:
    return any(word in instruction.opname for word in words)


def callers() -> list[Any]:
    """Return the frames of the traced code, innermost first."""
    frames = []
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "run_path" and frame.f_code.co_filename.startswith(_OWN)):
        if not is_library(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def place() -> str:
    """Return the line that is running: the user's own, where there is one."""
    frames = callers()
    for frame in [item for item in frames if not is_framework(item.f_code.co_filename)] or frames:
        return f"{frame.f_code.co_filename}, line {frame.f_lineno},"
    return "it"


@lru_cache(maxsize=None)
def is_library(file: str) -> bool:
    """Return whether a file is Python's, NumPy's or the tracer's own. Those run as they are."""
    if file.startswith((_OWN, os.path.dirname(np.__file__) + os.sep, "<frozen", "<__array_function__")):
        return True
    return file.startswith(sysconfig.get_paths()["stdlib"]) and "-packages" not in file


def is_framework(file: str) -> bool:
    """Return whether a file is Gym's, Gymnasium's or Ray's. Ray's examples count as the user's."""
    is_inside = any(
        f"-packages{os.sep}{name}{os.sep}" in file for name in ("gym", "gymnasium", "ray", "tree")
    )
    return is_inside and f"rllib{os.sep}examples" not in file
