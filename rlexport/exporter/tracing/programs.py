"""Traced NumPy code as nodes of the IR, and its check against the live code."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from rlexport.errors import Error, brief
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    cast,
    concat,
    flatten,
    graph_input,
    literal,
    reduce,
    reshape,
    take,
    transpose,
    weight,
)
from rlexport.exporter.graph.recurrent import memory
from rlexport.exporter.graph.transforms import Feature, FeatureDict, Features
from rlexport.exporter.tracing.checking import NodeRunner
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Dict, Space, Tuple, leaves, tensor_dtype
from rlexport.formats.spaces.gym import from_guest
from rlexport.formats.spaces.sampling import sample_many, varied
from rlexport.isolation.guest.numpy_tracing.program import Operation, Program
from rlexport.isolation.guest.tracing.nests import Path
from rlexport.runtime.probes import TOLERANCE, row_differences

_TRUTHS = ("Equal", "Less", "LessOrEqual", "IsNaN")
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_NUMBERS = 192, 24, 2**21
_FEW = 64  # Up to this many elements, one Gather is simpler than slicing and transposing.
LIKELY_CAUSES = (
    "It may use something that changes behind the trace's back, such as the simulator or other episodes, or round "
    "a sum that lies on a boundary."
)


def draw(forms: list[dict[str, Any]]) -> list[list[Any]]:
    """Return samples of some spaces, as many of each, for the guest to run the live code on."""
    spaces, random = [from_guest(form) for form in forms], np.random.default_rng(0)
    numbers = sum(math.prod(leaf.shape) for space in spaces for _, leaf in leaves(space))
    rows = int(np.clip(_MOST_NUMBERS // max(numbers, 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
    return [sample_many(space, random, rows, _typed_samples) for space in spaces]


def _typed_samples(leaf: Any, random: np.random.Generator, rows: int) -> Array:
    drawn = varied(leaf, random, rows)
    return drawn.astype(leaf.dtype) if isinstance(leaf, Box) else drawn


class Lowering:
    """A program's outputs as nodes, given nodes for its inputs. Its state and its weights are named after `name`."""

    def __init__(self, program: Program, name: str, inputs: Mapping[Path, Node]) -> None:
        self._program, self._name, self._inputs = program, name, dict(inputs)
        self._anchor = next(node for node in inputs.values() if node.size)  # It shows the batch's size.
        self._nodes: dict[int, Node] = {}

    def output(self, path: Path) -> Node:
        needed, stack = set[int](), [self._program.outputs[path]]
        while stack:  # No recursion: a program can be deep.
            if (number := stack.pop()) not in needed and number not in self._nodes:
                needed.add(number)
                stack += self._program.operations[number].inputs
        for number in sorted(needed):
            self._nodes[number] = self._lower(number, self._program.operations[number])
        for state in [key for key in self._program.state if key in self._inputs]:
            if self._inputs[state].value is not None and self._inputs[state].next is None:
                self._inputs[state].next = self._inputs[state]  # Until it is known, since it may need itself.
                self._inputs[state].next = cast(self.output(state), self._inputs[state].dtype)
        return self._batched(self._nodes[self._program.outputs[path]])

    def features(self, name: str, declared: Space | None) -> Features:
        """Return the outputs below a name, with the spaces that the code declares wherever they fit."""
        return self._nest((name,), declared)

    def _nest(self, path: Path, declared: Space | None) -> Features:
        if path in self._program.outputs:
            return _feature(self.output(path), declared)
        keys = dict.fromkeys(item[len(path)] for item in self._program.outputs if item[: len(path)] == path)
        if all(isinstance(key, int) for key in keys):
            members = dict(enumerate(declared.spaces)) if isinstance(declared, Tuple) else {}
            return tuple(self._nest((*path, key), members.get(key)) for key in keys)
        known = declared.spaces if isinstance(declared, Dict) else {}
        in_space = known if known.keys() == keys.keys() else keys
        return FeatureDict(
            {key: self._nest((*path, key), known.get(key)) for key in in_space}, order=tuple(keys)
        )

    def _lower(self, number: int, operation: Operation) -> Node:
        kind, shape, dtype = operation.kind, operation.shape, operation.dtype
        given = [self._nodes[at] for at in operation.inputs]
        if kind == "input":
            return cast(self._input(operation.value), dtype)
        if kind == "constant":
            if operation.value.size > 1 and dtype != "int64":
                return weight(f"{self._name}.{number}", operation.value, dtype)
            return literal(operation.value, dtype)
        if kind == "join":
            return concat(flatten(self._batched(part)) for part in given)
        if kind == "take":
            return _take(self._batched(given[0]), operation.value)
        if kind == "pick":
            return self._pick(*given)
        if kind == "Cast":
            return cast(self._batched(given[0]), dtype)
        if kind == "MatMul":
            return apply(kind, self._batched(given[0]), given[1], shape=shape)
        if kind.startswith(("Reduce", "Arg")) or kind in ("CumSum", "sort"):
            return _along_rows(kind, self._batched(given[0]))
        return self._elementwise(kind, given, shape, dtype)

    def _input(self, path: Path) -> Node:
        if path in self._program.state and path not in self._inputs:
            self._inputs[path] = memory(tensor_name(self._name, path[1:]), self._program.state[path])
        return self._inputs[path]

    def _elementwise(self, kind: str, given: list[Node], shape: tuple[int, ...], dtype: str) -> Node:
        if all(map(_is_constant, given)):
            given[0] = self._batched(given[0])
        # The batch axis comes first, so a node that has one needs the result's rank.
        given = [
            node if _is_constant(node) else reshape(node, *[1] * (len(shape) - len(node.shape)), *node.shape)
            for node in given
        ]
        if kind in _TRUTHS:
            return cast(Node(kind, given, shape, "bool"), "int64")
        if kind in ("Max", "Min") and dtype == "int64":  # Not every engine compares large integers rightly.
            first_is_less = Node("Less", given, shape, "bool")
            return Node("Where", [first_is_less, *(given[::-1] if kind == "Max" else given)], shape, dtype)
        if kind == "Where":
            given[0] = _as_truth(given[0])
        return Node(kind, given, shape, dtype, {"fmod": 1} if kind == "Mod" and dtype != "int64" else {})

    def _pick(self, source: Node, positions: Node) -> Node:
        positions = self._batched(positions)
        if _is_constant(source):
            table = apply("Reshape", source, literal([-1]))
            return apply("Gather", table, positions, shape=positions.shape)
        picked = apply("GatherElements", flatten(source), flatten(positions), shape=(positions.size,), axis=1)
        return reshape(picked, *positions.shape)

    def _batched(self, node: Node) -> Node:
        if not _is_constant(node):
            return node
        sizes = Node("Shape", (self._anchor,), (), "int64")
        rows = apply("Slice", sizes, literal([0]), literal([1]), literal([0]))
        return apply(
            "Expand", node, apply("Concat", rows, literal(node.shape), axis=0) if node.shape else rows
        )


def _is_constant(node: Node) -> bool:
    return node.op in ("literal", "weight")


def _as_truth(node: Node) -> Node:
    before = node.inputs[0] if node.op == "Cast" else None
    return before if before and before.dtype == "bool" else cast(node, "bool")


def _along_rows(kind: str, x: Node) -> Node:
    if kind.startswith("Reduce"):
        return reduce(kind, x)
    if kind == "CumSum":
        return apply(kind, x, literal(len(x.shape)))
    if kind == "sort":
        both = apply("TopK", x, literal(x.shape[-1:]), axis=-1, largest=0)
        return Node("output", (both,), x.shape, x.dtype, {"index": 0, "count": 2})
    return Node(kind, (x,), x.shape[:-1], "int64", {"axis": -1, "keepdims": 0})


def _take(x: Node, positions: Array) -> Node:
    """Return elements by their flat positions, as slices and a transpose where they lie on a grid."""
    grid, first = positions.squeeze(), int(positions.flat[0])
    if np.array_equal(positions.ravel(), first + np.arange(positions.size)):
        return reshape(take(flatten(x), 0, first, first + positions.size), *positions.shape)
    strides = [int(grid.take(1, axis).flat[0]) - first for axis in range(grid.ndim)]
    order = sorted(range(grid.ndim), key=lambda axis: -strides[axis])
    spans = [x.size, *(strides[axis] for axis in order), 1]
    if positions.size > _FEW and min(strides) > 0 and not any(a % b for a, b in pairwise(spans)):
        shape = [a // b for a, b in pairwise(spans)]
        starts, sizes = np.unravel_index(first, shape), [*(grid.shape[axis] for axis in order), 1]
        parts = tuple(slice(int(start), int(start) + size) for start, size in zip(starts, sizes, strict=True))
        back = [*np.argsort(order).tolist(), grid.ndim]
        if np.array_equal(np.arange(x.size).reshape(shape)[parts].transpose(back).ravel(), grid.ravel()):
            x = reshape(x, *shape)
            for axis, part in enumerate(parts):
                x = take(x, axis, part.start, part.stop)
            return reshape(x if back == sorted(back) else transpose(x, *back), *positions.shape)
    return apply("Gather", flatten(x), literal(positions), shape=positions.shape, axis=1)


def _feature(node: Node, declared: Space | None) -> Feature:
    """Return a node with its declared space if that has its shape and kind, and else with an unbounded Box."""
    if declared and not isinstance(declared, Dict | Tuple) and math.prod(declared.shape) == node.size:
        if not isinstance(declared, Box):
            return Feature(reshape(cast(node, "int64"), *declared.shape), declared)
        if node.shape == declared.shape and declared.is_float == (node.dtype != "int64"):
            return Feature(node if declared.is_float else cast(node, tensor_dtype(declared)), declared)
    dtype: Any = node.dtype
    return Feature(node, Box(node.shape, dtype))


def check_program(program: Program, what: str, cause: str = LIKELY_CAUSES) -> None:
    """Refuse a program that does not give the live code's answers, over whole episodes.

    `what` starts the message: "The connector Features". `cause` ends it.
    """
    if not program.episodes:
        raise Error("code-failed", f"{what} raises an exception on every observation that was tried.")
    operations = [item for item in program.operations if item.kind == "input"]
    inputs = {
        item.value: graph_input(f"input.{at}", item.shape, item.dtype) for at, item in enumerate(operations)
    }
    lowering = Lowering(program, "traced", {**inputs, (): graph_input("rows", ())})
    runner = NodeRunner({path: lowering.output(path) for path in program.outputs})
    for calls in program.episodes:
        state = dict(program.state)
        for number, call in enumerate(calls, 1):
            given, feed = {**call.inputs, **state}, {"rows": np.zeros(1, np.float32)}
            for path, node in inputs.items():
                value = np.asarray(given.get(path, np.zeros(node.shape)))
                if value.size != node.size:
                    raise Error(
                        "mismatch",
                        f"{what} gets {_name(path)} of the shape {value.shape}, and its space has {node.shape}.",
                    )
                feed[node.name] = value.reshape(1, *node.shape).astype(node.dtype)
            found = runner.run(feed)
            state = {path: found[path][0] for path in state if path in found}
            if fault := _fault(found, call.outputs):
                shown = {_name(path): np.ravel(value)[:6].tolist() for path, value in call.inputs.items()}
                raise Error(
                    "unsupported",
                    f"{what} does not answer as its trace does: {fault}, on step {number} with {brief(shown, 200)}. "
                    f"{cause}",
                )


def _fault(found: Mapping[Path, Array], expected: Mapping[Path, Array]) -> str | None:
    for path in found.keys() & expected.keys():
        ours, theirs = found[path].reshape(1, -1), np.reshape(expected[path], (1, -1))
        if ours.size != theirs.size:
            return f"{_name(path)} has {ours.size} numbers instead of {theirs.size}"
        is_nan = np.isnan(theirs) & np.isnan(ours)
        if (
            ours.size
            and (worst := row_differences(*(np.where(is_nan, 0, side) for side in (ours, theirs)))[0])
            > TOLERANCE
        ):
            return (
                f"{_name(path)} is off by {worst:.2g}"
                if theirs.dtype.kind == "f"
                else f"{_name(path)} differs"
            )
    return None


def _name(path: Path) -> str:
    return ".".join(map(str, path))
