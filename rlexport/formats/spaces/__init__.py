"""Gymnasium's spaces as plain, comparable data."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rlexport.errors import Error, brief

Array: TypeAlias = NDArray[Any]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Number = int | float | Literal["inf", "-inf"]
Dtype = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip
MAX_ELEMENTS = 2**26


class _Space(msgspec.Struct, frozen=True, tag_field="type", forbid_unknown_fields=True):
    pass


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS or len(shape) > 16:
        raise ValueError(f"the shape {brief(shape)} is past the limit of {MAX_ELEMENTS} numbers on 16 axes")


class Box(_Space, frozen=True, tag=True):
    """A bound is one number for all elements, or one for each in row-major order.

    A member of a nested observation may have no elements. It is then no input of any graph.
    """

    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**31)], ...]
    dtype: Dtype = "float32"
    low: Number | tuple[Number, ...] = "-inf"
    high: Number | tuple[Number, ...] = "inf"

    def __post_init__(self) -> None:
        _check_size(self.shape)
        for bound in (self.low, self.high):
            if isinstance(bound, tuple) and len(bound) != math.prod(self.shape):
                raise ValueError(
                    f"a bound has {len(bound)} numbers, which does not fit the shape {self.shape}"
                )
        if not np.all(np.array(self.low, np.float64) <= np.array(self.high, np.float64)):
            raise ValueError("low must not be above high")

    def bounds(self) -> tuple[Array, Array]:
        """Return low and high, as float64 arrays of the Box's shape."""
        low, high = (np.array(bound, np.float64) for bound in (self.low, self.high))
        size = math.prod(self.shape)
        return np.broadcast_to(low, size).reshape(self.shape), np.broadcast_to(high, size).reshape(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.bounds()).all())

    def __str__(self) -> str:
        low, high = (_bound_text(bound) for bound in (self.low, self.high))
        return f"Box({low}, {high}, {self.shape}, {self.dtype})"


class Discrete(_Space, frozen=True, tag=True):
    n: Size
    start: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def __str__(self) -> str:
        return f"Discrete({self.n}, start={self.start})" if self.start else f"Discrete({self.n})"


class MultiDiscrete(_Space, frozen=True, tag=True):
    nvec: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.nvec),)

    def __str__(self) -> str:
        return f"MultiDiscrete({brief(list(self.nvec))})"


class MultiBinary(_Space, frozen=True, tag=True):
    shape: tuple[Size, ...]

    def __post_init__(self) -> None:
        _check_size(self.shape)

    def __str__(self) -> str:
        return f"MultiBinary({self.shape})"


class Tuple(_Space, frozen=True, tag=True):
    spaces: "Annotated[tuple[Space, ...], msgspec.Meta(min_length=1)]"

    def __str__(self) -> str:
        return f"Tuple({', '.join(map(str, self.spaces))})"


class Dict(_Space, frozen=True, tag=True):
    """The keys keep the order that the environment's space has."""

    spaces: "Annotated[dict[str, Space], msgspec.Meta(min_length=1)]"

    def __str__(self) -> str:
        return f"Dict({', '.join(f'{brief(key)}: {item}' for key, item in self.spaces.items())})"


Leaf: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary
Space: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary | Tuple | Dict
SpacePair: TypeAlias = tuple[Space, Space]  # The observation's, then the action's.
KeyPath: TypeAlias = tuple[str | int, ...]


def leaves(space: Space, *, sort: bool = False, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Leaf]]:
    """Walk depth first, through a Dict in its own order or by sorted key."""
    if isinstance(space, Dict):
        for key in sorted(space.spaces) if sort else space.spaces:
            yield from leaves(space.spaces[key], sort=sort, path=(*path, key))
    elif isinstance(space, Tuple):
        for index, item in enumerate(space.spaces):
            yield from leaves(item, sort=sort, path=(*path, index))
    else:
        yield path, space


def nest(space: Space, values: Iterator[Any]) -> Any:
    """Arrange one value for each leaf, in `leaves` order, into the space's dicts and tuples."""
    if isinstance(space, Dict):
        return {key: nest(item, values) for key, item in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple([nest(item, values) for item in space.spaces])
    return next(values)


def flat_size(leaf: Leaf) -> int:
    """Return how many numbers a leaf gives when it is flattened, with a discrete one as one-hot."""
    if isinstance(leaf, Discrete | MultiDiscrete):
        return leaf.n if isinstance(leaf, Discrete) else sum(leaf.nvec)
    return math.prod(leaf.shape)


def tensor_dtype(leaf: Leaf) -> str:
    """Return the type that a leaf has in a graph: one of four that every ONNX runtime knows."""
    if not isinstance(leaf, Box):
        return "int64"
    if leaf.dtype in ("float64", "uint8"):
        return leaf.dtype
    return "float32" if leaf.is_float else "int64"


def box(low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike = "float32") -> Box:
    """Make a Box from array bounds, folding a bound that is the same everywhere into one number."""
    name: Any = np.dtype(dtype).name
    if name not in get_args(Dtype):
        raise Error("unsupported", f"A Box of {name} is not supported: it must hold real numbers.")
    try:
        return Box(tuple(int(size) for size in shape), name, _fold(low), _fold(high))
    except ValueError as error:
        raise Error("unsupported", f"This Box is not supported: {error}.") from error


def _fold(bound: ArrayLike) -> Number | tuple[Number, ...]:
    flat = np.asarray(bound).ravel()
    if flat.dtype == bool:
        flat = flat.astype(np.int64)
    if not flat.size:
        return 0
    if (flat == flat[0]).all():
        return _number(flat[0].item())
    return tuple(_number(value) for value in flat.tolist())


def _number(value: float) -> Number:
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    return value


def _bound_text(bound: Number | tuple[Number, ...]) -> str:
    if not isinstance(bound, tuple):
        return f"{float(bound):.4g}"
    return f"[{' '.join(map(_bound_text, bound[:4]))}{' ...' if len(bound) > 4 else ''}]"
