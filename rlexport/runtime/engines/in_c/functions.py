"""A C function while it is written: its tensors, its statements, and where each tensor lies in the workspace.

A tensor is a buffer and a NumPy array of offsets into it. Slicing, transposing and the like are NumPy's own, done on
those offsets, so they cost no code and can't reach outside the buffer.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlexport.errors import Error
from rlexport.formats.spaces import Array
from rlexport.runtime.engines.in_c.syntax import (
    TYPES,
    Loops,
    comment,
    constant_array,
    indented,
    literals,
    total,
)

BAD_INPUT = 1  # What a function returns for an index out of range, or a whole number divided by zero.
MAX_CONSTANTS = 2**23  # A compiler takes about 250 bytes of memory for each.
_MAX_WORKSPACE = 2**28  # Numbers of one type.
_ALIGNMENT = 8  # In numbers.


class Lacking(Exception):
    """The generator has no code for this use of an operator."""


@dataclass(eq=False)
class Buffer:
    function: "Function"
    dtype: np.dtype[Any]
    size: int
    name: str
    values: Array | None = None  # A constant's, flat.

    def __post_init__(self) -> None:
        if self.dtype.name not in TYPES:
            raise Lacking(f"on {self.dtype.name}")


class Tensor:
    def __init__(self, buffer: Buffer, offsets: Array) -> None:
        self.buffer, self.offsets = buffer, np.asarray(offsets)
        self.function, self.dtype = buffer.function, buffer.dtype
        self.shape: tuple[int, ...] = self.offsets.shape
        self.ndim, self.size = self.offsets.ndim, self.offsets.size

    def moved(self, move: Callable[..., Array], *arguments: Any, **keywords: Any) -> "Tensor":
        """Return the view that a NumPy function such as `np.transpose` gives."""
        return Tensor(self.buffer, move(self.offsets, *arguments, **keywords))

    def __getitem__(self, index: Any) -> "Tensor":
        return Tensor(self.buffer, self.offsets[index])

    @property
    def values(self) -> Array | None:
        """Its numbers, if it is a constant."""
        return None if self.buffer.values is None else np.asarray(self.buffer.values[self.offsets])

    @property
    def start(self) -> int:
        return int(self.offsets.flat[0])

    @cached_property
    def strides(self) -> list[int] | None:
        """Each axis's step in the buffer, or None if the offsets follow no such rule."""
        corner = [0] * self.ndim
        strides = [
            int(self.offsets[(*corner[:axis], 1, *corner[axis + 1 :])]) - self.start if size > 1 else 0
            for axis, size in enumerate(self.shape)
        ]
        grids = np.indices(self.shape, sparse=True)
        expected = sum((grid * stride for grid, stride in zip(grids, strides, strict=True)), self.start)
        return strides if np.array_equal(self.offsets, expected) else None

    # The recurrent cells compute with these.

    def __add__(self, other: Any) -> "Tensor":
        return elementwise("{0} + {1}", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return elementwise("{0} - {1}", self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return elementwise("{1} - {0}", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return elementwise("{0} * {1}", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return elementwise("{0} / {1}", self, other)

    def __gt__(self, other: Any) -> "Tensor":
        return elementwise("{0} > {1}", self, other, dtype=bool)


class _Statement(NamedTuple):
    label: str
    text: str
    written: set[Buffer]
    used: list[Buffer]


class Constants:
    """The constant arrays of a source file, which its functions share."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, bytes], str] = {}
        self._count = 0
        self.definitions: list[str] = []
        self.bytes = 0

    def name_of(self, values: Array) -> str:
        key = values.dtype.name, hashlib.sha256(values.tobytes()).digest()
        if key not in self._names:
            self._count, self.bytes = self._count + values.size, self.bytes + values.nbytes
            if self._count > MAX_CONSTANTS:
                raise Error(
                    "too-large",
                    f"C source holds up to {MAX_CONSTANTS:,} weights, and this policy has more. "
                    "Use another engine, or export it to ONNX.",
                )
            self._names[key] = f"constant_{len(self._names)}"
            self.definitions.append(constant_array(self._names[key], values))
        return self._names[key]


class Function:
    """Returns 0 or BAD_INPUT. Its parameters are its inputs, its outputs, and a workspace for each type."""

    def __init__(self) -> None:
        self.label = ""  # What the next statements are for.
        self._statements: list[_Statement] = []
        self._inputs: list[Buffer] = []
        self._outputs: list[Buffer] = []
        self._count = 0

    def input(self, shape: Sequence[int], dtype: Any) -> Tensor:
        tensor = self._tensor(f"input_{len(self._inputs)}", shape, dtype)
        self._inputs.append(tensor.buffer)
        return tensor

    def output(self, value: Tensor) -> None:
        tensor = self._tensor(f"output_{len(self._outputs)}", value.shape, value.dtype)
        self._outputs.append(tensor.buffer)
        self.loop("{0} = {1};", tensor, value)

    def constant(self, values: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(values, dtype)
        tensor = self._tensor(f"c{self._next()}", array.shape, array.dtype)
        tensor.buffer.values = array.ravel()
        return tensor

    def empty(self, shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> Tensor:
        """Return a new tensor. `order` has its axes as they lie in memory, the outermost first."""
        order = range(len(shape)) if order is None else order
        tensor = self._tensor(f"t{self._next()}", [shape[axis] for axis in order], dtype)
        return tensor.moved(np.transpose, np.argsort(order))

    def full(
        self, shape: Sequence[int], value: Any, dtype: Any, order: Sequence[int] | None = None
    ) -> Tensor:
        tensor = self.empty(shape, dtype, order)
        self.loop("{0} = {1};", tensor, value if isinstance(value, Tensor) else self.constant(value, dtype))
        return tensor

    def loop(self, template: str, *tensors: Tensor, writes: int = 1) -> None:
        """Add a statement for each element of the tensors, which are broadcast. It changes the first `writes`.

        In the template, `{0}` is an element of the first, and `{0:p}` a pointer to it. Each axis runs upwards.
        """
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        if not math.prod(shape):
            return
        # Where the offsets follow no rule, a table holds them.
        walked = [
            item if item.strides is not None else self.constant(item.offsets, np.int32) for item in tensors
        ]
        strides = [[0] * (len(shape) - item.ndim) + (item.strides or []) for item in walked]
        order = sorted(range(len(shape)), key=lambda axis: -sum(abs(steps[axis]) for steps in strides))
        loops = Loops([shape[axis] for axis in order], [[steps[axis] for axis in order] for steps in strides])
        used: list[Buffer] = []
        elements = [
            _Element(tensor, walk, total(walk.start, index), used)
            for tensor, walk, index in zip(tensors, walked, loops.indices, strict=True)
        ]
        self.add(loops.around(template.format(*elements)), [item.buffer for item in tensors[:writes]], used)

    def add(self, text: str, written: Sequence[Buffer], used: Sequence[Buffer]) -> None:
        self._statements.append(_Statement(self.label, text, set(written), [*written, *used]))

    def finish(self, name: str, constants: Constants) -> tuple[str, dict[str, int]]:
        """Return its definition, and how many numbers of each C type its workspace must hold."""
        needed, statements = set(self._outputs), list[_Statement]()
        for statement in reversed(self._statements):
            if statement.written & needed:
                needed.update(statement.used)
                statements.append(statement)
        statements.reverse()
        parameters = {*self._inputs, *self._outputs}
        used = dict.fromkeys(item for statement in statements for item in statement.used)
        buffers = [item for item in used if item not in parameters]
        places, workspace = _place([item for item in buffers if item.values is None], statements)
        lines = [f"(void){item.name};" for item in (*self._inputs, *self._outputs) if item not in used]
        for item in buffers:
            kind = TYPES[item.dtype.name]
            if item.values is None:
                lines.append(f"{kind} *const {item.name} = {total(workspace_name(kind), places[item])};")
            else:
                lines.append(f"const {kind} *const {item.name} = {constants.name_of(item.values)};")
        label = None
        for statement in statements:
            if statement.label != label:
                lines.append("\n" + comment(label := statement.label))
            lines.append(statement.text)
        declared = [
            *(f"const {TYPES[item.dtype.name]} *RESTRICT {item.name}" for item in self._inputs),
            *(f"{TYPES[item.dtype.name]} *RESTRICT {item.name}" for item in self._outputs),
            *(f"{kind} *RESTRICT {workspace_name(kind)}" for kind in workspace),
        ]
        head, body = indented(",\n".join(declared)), indented("\n".join([*lines, "return 0;"]))
        return f"static int {name}(\n{head})\n{{\n{body}\n}}\n", workspace

    def _tensor(self, name: str, shape: Sequence[int], dtype: Any) -> Tensor:
        size = math.prod(shape)
        if size > _MAX_WORKSPACE:
            raise Lacking(f"on more than {_MAX_WORKSPACE:,} numbers")
        return Tensor(Buffer(self, np.dtype(dtype), size, name), np.arange(size).reshape(shape))

    def _next(self) -> int:
        self._count += 1
        return self._count


def workspace_name(kind: str) -> str:
    return f"{kind.removesuffix('_t')}s"


class _Element(NamedTuple):
    """A tensor's element in a loop. Writing it out notes the buffers that it needs."""

    tensor: Tensor
    walked: Tensor
    position: str
    used: list[Buffer]

    def __format__(self, form: str) -> str:
        buffer, values, position = self.tensor.buffer, self.tensor.values, self.position
        if not form and values is not None and values.tobytes() == values.flat[0].tobytes() * values.size:
            (text,) = literals(values.flat[:1])
            return f"({text})" if text.startswith("-") else text
        self.used.append(buffer)
        if self.walked is not self.tensor:
            self.used.append(self.walked.buffer)
            position = f"{self.walked.buffer.name}[{position}]"
        return f"({total(buffer.name, position)})" if form else f"{buffer.name}[{position}]"


def _place(
    buffers: Sequence[Buffer], statements: Sequence[_Statement]
) -> tuple[dict[Buffer, int], dict[str, int]]:
    """Give each buffer the lowest place that is free from its first statement to its last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for at, statement in enumerate(statements):
        for buffer in statement.used:
            first.setdefault(buffer, at)
            last[buffer] = at
    places: dict[Buffer, int] = {}
    workspace: dict[str, int] = {}
    live: list[Buffer] = []
    for buffer in buffers:
        kind, place = TYPES[buffer.dtype.name], 0
        live = sorted((item for item in live if last[item] >= first[buffer]), key=places.__getitem__)
        for other in live:
            if TYPES[other.dtype.name] == kind and place + buffer.size > places[other]:
                place = max(place, -(-(places[other] + other.size) // _ALIGNMENT) * _ALIGNMENT)
        places[buffer], workspace[kind] = place, max(workspace.get(kind, 0), place + buffer.size)
        live.append(buffer)
    return places, dict(sorted(workspace.items()))


def elementwise(expression: str, *operands: Any, dtype: Any = None) -> Tensor:
    """Return the expression's value for each element. Plain numbers and the result have the first operand's type.

    A `$` stands for the `f` in libm's names for float, and an `@` for the type in a helper's name.
    """
    first: Tensor = operands[0]
    function = first.function
    tensors = [
        item if isinstance(item, Tensor) else function.constant(item, first.dtype) for item in operands
    ]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    like = next((item for item in tensors if item.shape == shape and item.buffer.values is None), None)
    result = function.empty(shape, dtype or first.dtype, memory_order(like) if like else None)
    value = typed(expression, first.dtype).format(*(f"{{{at + 1}}}" for at in range(len(tensors))))
    if result.dtype.itemsize < 4 and not expression.startswith("("):
        value = f"({TYPES[result.dtype.name]})({value})"
    function.loop(f"{{0}} = {value};", result, *tensors)
    return result


def typed(text: str, dtype: np.dtype[Any]) -> str:
    return text.replace("$", "f" if dtype == np.float32 else "").replace(
        "@", TYPES[dtype.name].removesuffix("_t")
    )


def memory_order(x: Tensor) -> list[int]:
    """Return the axes as they lie in memory. A result keeps them so, as an image keeps its channels last."""
    strides = x.size and x.strides
    return sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]) if strides else 0)


def copied(x: Tensor) -> Tensor:
    """Return a copy in row-major order."""
    return x.function.full(x.shape, x, x.dtype)


def strided(x: Tensor) -> tuple[Tensor, list[int]]:
    """Return the tensor with its strides, or a copy if it has none."""
    x = copied(x) if x.strides is None else x
    return x, x.strides or []
