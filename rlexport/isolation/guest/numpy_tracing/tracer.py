"""Running code on traced values along each of its paths, and joining the results."""

from __future__ import annotations

import dis
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import numpy as np

from ..errors import Refusal
from ..tracing import nests
from ..tracing.nests import Flat, Path
from .arrays import ARRAY, PYTHON, SCALAR, Traced, as_traced, from_operation, held_as, is_traced, like, where
from .graph import MAX_PATHS, Escape, Graph, is_framework, is_library
from .program import Operation, Program
from .rebinding import Rebinding


class Tracer:
    def __init__(self) -> None:
        self._graph = Graph()
        self._state: Flat = {}
        self._next_state: Flat = {}

    def input(self, path: Path, space: dict[str, Any]) -> Any:
        """Return traced values of a space, in the spec's JSON form, nested as it is."""
        if space["type"] == "Dict":
            return {key: self.input((*path, key), item) for key, item in space["spaces"].items()}
        if space["type"] == "Tuple":
            return tuple(self.input((*path, at), item) for at, item in enumerate(space["spaces"]))
        if space["type"] == "Discrete":
            return self._leaf(path, (), np.int64, (space["start"], space["start"] + space["n"] - 1), SCALAR)
        if space["type"] == "MultiDiscrete":
            return self._leaf(path, (len(space["nvec"]),), np.int64, (0, max(space["nvec"]) - 1))
        if space["type"] == "MultiBinary":
            return self._leaf(path, tuple(space["shape"]), np.int8, (0, 1))
        return self._leaf(path, tuple(space["shape"]), space["dtype"])

    def number(self, path: Path, kind: type) -> Traced:
        """Return a traced Python `float` or `int`."""
        return self._leaf(path, (), np.float64 if kind is float else np.int64, form=PYTHON)

    def steps(self) -> Traced:
        """Return how many steps the episode has had before this one."""
        steps = self.state(("steps",), np.zeros((), np.int64))
        self._graph.bounds[steps.operation()] = 0, np.inf
        self.keep(("steps",), steps + 1)
        return steps.as_form(PYTHON)

    def state(self, path: Path, initial: Any) -> Traced:
        """Return what `keep` was given on the step before, or `initial` on an episode's first."""
        self._state[("state", *path)] = np.asarray(
            initial, "uint8" if initial.dtype == "uint8" else held_as(initial.dtype)
        )
        return self._leaf(("state", *path), initial.shape, initial.dtype)

    def keep(self, path: Path, value: Any) -> None:
        self._next_state[("state", *path)] = value

    def _leaf(
        self, path: Path, shape: tuple[int, ...], dtype: Any, bounds: Any = None, form: str = ARRAY
    ) -> Traced:
        dtype = np.dtype(dtype)
        if dtype.name == "uint64":
            raise Escape("it takes uint64, which is not traced")
        if bounds is None:  # A Box's bounds don't count, since an environment may exceed them.
            limits = np.iinfo(dtype) if dtype.kind in "iu" else None
            bounds = (
                (limits.min, limits.max) if limits else (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
            )
        return from_operation(self._graph.add("input", (), shape, held_as(dtype), path, bounds), dtype, form)

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        owners: list[Any],
        guard: Callable[[Any], Any] = lambda _: None,
    ) -> Any:
        """Return a function's result over all its paths, or raise an Escape.

        `owners` are the objects whose code it calls. The result is nested in dicts and tuples. A path on which the
        code raises on purpose is left out, since training never got past it.
        """
        with warnings.catch_warnings(), np.errstate(all="ignore"), Rebinding(owners, guard) as rebinding:
            warnings.simplefilter("ignore")
            paths = _Paths(self._graph, rebinding, function, arguments)
            result = paths.explore([])
        self._graph.begin_path([])
        if result is None:
            raise Escape(paths.raised)
        return result

    def inputs_of(self, value: Any) -> set[Path]:
        """Return the paths of the inputs that a nest of values depends on."""
        needed = self._graph.sources([leaf.operation() for leaf in nests.flatten(value).values()])
        return {
            self._graph.operations[at].value for at in needed if self._graph.operations[at].kind == "input"
        }

    def program(self, outputs: dict[str, Any]) -> Program:
        roots = {
            path: leaf.operation() for path, leaf in {**nests.flatten(outputs), **self._next_state}.items()
        }
        places = {number: at for at, number in enumerate(self._graph.sources(list(roots.values())))}
        operations = [
            Operation(item.kind, tuple(places[at] for at in item.inputs), item.shape, item.dtype, item.value)
            for item in (self._graph.operations[number] for number in places)
        ]
        return Program(
            operations, {path: places[number] for path, number in roots.items()}, dict(self._state)
        )


class _Paths:
    def __init__(
        self, graph: Graph, rebinding: Rebinding, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> None:
        self._graph, self._rebinding, self._function, self._arguments = graph, rebinding, function, arguments
        self._count = 0
        self.raised = ""

    def explore(self, forced: list[tuple[int, bool]]) -> Any:
        """Return the joined result of all paths that begin with these decisions, or None if all raise."""
        result = self.run_path(forced)
        decisions = list(self._graph.decisions.items())
        for at in reversed(range(len(forced), len(decisions))):
            condition = decisions[at][0]
            other = self.explore([*decisions[:at], (condition, False)])
            if result is None or other is None:
                result = other if result is None else result
            else:
                result = joined(from_operation(condition, bool), result, other)
        return result

    def run_path(self, forced: list[tuple[int, bool]]) -> Any:
        graph, result = self._graph, None
        self._count += 1
        if self._count > MAX_PATHS:
            raise Escape(
                f"{graph.last_branch} branches on the data into over {MAX_PATHS} paths. "
                "Use np.where or np.clip instead of `if`"
            )
        graph.begin_path(forced)
        arguments = nests.apply(lambda leaf: leaf.copy() if is_traced(leaf) else leaf, self._arguments)
        try:
            result = self._rebinding.run(partial(self._function, *arguments))
        except Refusal as error:
            raise graph.escaped or Escape(f"{_origin(error)[0]} lacks a value. {error}") from None
        except Exception as error:
            where_raised, on_purpose = _origin(error)
            self.raised = f"{where_raised} raises {type(error).__name__}: {str(error)[:200]}"
            if not (on_purpose or graph.printed or (graph.settled and isinstance(error, LookupError))):
                raise graph.escaped or Escape(f"{self.raised}, when it is traced") from error
        if graph.escaped:
            raise graph.escaped
        if graph.printed:
            raise Escape(f"{graph.printed} turns a value into text")
        self._rebinding.require_unchanged()
        return result


def _origin(error: Exception) -> tuple[str, bool]:
    """Return the user's line that led to an exception, and whether a `raise` or `assert` outside NumPy made it."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    code = entries[-1].tb_frame.f_code
    is_raise = dis.opname[code.co_code[entries[-1].tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    outside = [item for item in entries if not is_library(item.tb_frame.f_code.co_filename)]
    own = [item for item in outside if not is_framework(item.tb_frame.f_code.co_filename)] or outside
    place = f"{own[-1].tb_frame.f_code.co_filename}, line {own[-1].tb_lineno}," if own else "it"
    return place, is_raise and not is_library(code.co_filename)


def joined(condition: Any, first: Any, second: Any) -> Any:
    """Return the first nest where the condition holds, and else the second."""
    ones, others = nests.flatten(first), nests.flatten(second)
    shapes = [[(path, leaf.shape) for path, leaf in side.items()] for side in (ones, others)]
    if shapes[0] != shapes[1]:
        raise Escape(f"{Graph.current.last_branch} gives results of different shapes or keys on its branches")
    return nests.fill(first, {path: _joined_leaf(condition, ones[path], others[path]) for path in ones})


def _joined_leaf(condition: Traced, one: Traced, other: Traced) -> Traced:
    dtype = np.promote_types(one.dtype, other.dtype)
    if any(side.dtype != dtype and side.dtype.itemsize < 4 and side.form != PYTHON for side in (one, other)):
        raise Escape(  # A later step would overflow on one branch only.
            f"{Graph.current.last_branch} gives {one.dtype} on one branch and {other.dtype} on another. Cast both alike"
        )
    form = one.form if one.form == other.form else SCALAR
    one, other = as_traced(one, dtype), as_traced(other, dtype)
    result = one if one.operation() == other.operation() else where(condition, one, other)
    return result.as_form(form)


def as_result(value: Any, space: Any) -> Any:
    """Return what traced code gave for a Gymnasium space, as new traced values."""

    def traced(leaf: Any) -> Traced:
        if isinstance(leaf, (int, float, np.generic)) and not is_traced(leaf):
            return like(leaf, leaf)
        return leaf.copy() if is_traced(leaf) else as_traced(leaf).copy()

    return by_space(traced, value, space)


def by_space(change: Callable[[Any], Any], value: Any, space: Any) -> Any:
    """Change each leaf of a value of a Gymnasium space. A sequence is a leaf, unless the space is a Tuple."""
    members = getattr(space, "spaces", None)
    if isinstance(value, Mapping):
        known = members if isinstance(members, Mapping) else {}
        return {key: by_space(change, item, known.get(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and isinstance(members, (list, tuple)):
        return tuple(by_space(change, *pair) for pair in zip(value, [*members, *[None] * len(value)]))
    return change(value)
