"""The language of the IR: expressions over ONNX operators, whose batch axis is understood."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike

from rlexport.formats.spaces import Array
from rlexport.formats.spec import Layer

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | float"


@dataclass(eq=False, repr=False)
class Node:
    """One tensor. `op` is an ONNX operator, or one of ours in lower case:

    input: a graph input called `name`. With `next` it is state, which starts as `value`.
    weight: `value`, kept in the weights file as `name`.
    literal: `value`, kept in the graph.
    chosen: the raw action of the leaf called `name`, which differs between acting and exploring.
    output: the result `attributes["index"]` of an operator that has `attributes["count"]` of them.
    """

    op: str
    inputs: "Sequence[Node | None]"
    shape: Shape
    dtype: str = "float32"
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    value: Array | None = None
    next: "Node | None" = None
    layer: Layer | None = None
    constants: dict[str, float] = field(default_factory=dict)  # Its settings that the spec records.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Operand) -> "Node":
        return elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return elementwise("Sub", literal(other, self.dtype), self)

    def __mul__(self, other: Operand) -> "Node":
        return elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return elementwise("Div", self, other)

    def __getitem__(self, part: slice) -> "Node":
        """Slice the last axis."""
        return take(self, -1, *part.indices(self.shape[-1])[:2])


def graph_input(name: str, shape: Shape, dtype: str = "float32") -> Node:
    return Node("input", (), shape, dtype, name=name)


def weight(name: str, value: ArrayLike, dtype: str = "float32") -> Node:
    array = np.asarray(value, dtype)
    return Node("weight", (), array.shape, dtype, name=name, value=array)


def literal(value: ArrayLike, dtype: str = "int64") -> Node:
    array = np.asarray(value, dtype)
    return Node("literal", (), array.shape, dtype, value=array)


def apply(op: str, x: Node, *others: Node | None, shape: Shape | None = None, **attributes: Any) -> Node:
    """Apply an operator whose result has the type of `x`, and its shape unless another is given."""
    return Node(op, (x, *others), x.shape if shape is None else shape, x.dtype, attributes)


def elementwise(op: str, x: Node, other: Operand) -> Node:
    y = other if isinstance(other, Node) else literal(other, x.dtype)
    return apply(op, x, y, shape=np.broadcast_shapes(x.shape, y.shape))


def cast(x: Node, dtype: str = "float32") -> Node:
    if x.dtype == dtype:
        return x
    return Node("Cast", (x,), x.shape, dtype, {"to": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))})


def reshape(x: Node, *shape: int) -> Node:
    if math.prod(shape) != x.size:
        raise ValueError(f"can't reshape {x.shape} to {shape}")
    return x if x.shape == shape else apply("Reshape", x, literal([-1, *shape]), shape=shape)


def flatten(x: Node) -> Node:
    return reshape(x, x.size)


def transpose(x: Node, *order: int) -> Node:
    shape = tuple(x.shape[axis] for axis in order)
    return apply("Transpose", x, shape=shape, perm=[0, *(axis + 1 for axis in order)])


def take(x: Node, axis: int, start: int, stop: int) -> Node:
    axis %= len(x.shape)
    if (start, stop) == (0, x.shape[axis]):
        return x
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    return apply("Slice", x, literal([start]), literal([stop]), literal([axis + 1]), shape=shape)


def split(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [x[index * width : (index + 1) * width] for index in range(count)]


def concat(parts: Iterable[Node], axis: int = -1) -> Node:
    every = list(parts)
    first, *rest = [part for part in every if part.size] or every
    if not rest:
        return first
    axis %= len(first.shape)
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in (first, *rest)), *first.shape[axis + 1 :])
    return apply("Concat", first, *rest, shape=shape, axis=axis + 1)


def reduce(op: str, x: Node, axis: int = -1, *, keep: bool = False) -> Node:
    axis %= len(x.shape)
    shape = (*x.shape[:axis], *([1] if keep else []), *x.shape[axis + 1 :])
    return apply(op, x, literal([axis + 1]), shape=shape, keepdims=int(keep))


def clip(x: Node, low: Operand, high: Operand) -> Node:
    if isinstance(low, Node) or isinstance(high, Node):
        return elementwise("Min", elementwise("Max", x, low), high)
    return apply("Clip", x, literal(low, x.dtype), literal(high, x.dtype))


def softmax(x: Node) -> Node:
    return apply("Softmax", x, axis=-1)


def argmax(x: Node) -> Node:
    return Node("ArgMax", (x,), x.shape[:-1], "int64", {"axis": -1, "keepdims": 0})


def one_hot(x: Node, count: int, start: int = 0) -> Node:
    choices = literal(np.arange(start, start + count))
    return cast(Node("Equal", (reshape(x, *x.shape, 1), choices), (*x.shape, count), "bool"))


def repeat_rows(row: Node, like: Node) -> Node:
    """Give a weight the batch axis of `like`, which has the weight's shape."""
    return apply("Expand", row, Node("Shape", (like,), (), "int64"))
