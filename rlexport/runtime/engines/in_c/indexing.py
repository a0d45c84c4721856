"""The operators that choose elements by what another tensor holds. An index out of range is never followed."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from rlexport.runtime.engines.geometry import single
from rlexport.runtime.engines.in_c.functions import BAD_INPUT, Tensor, copied, elementwise, strided, typed

_UPDATES = {"none": "{2}", "add": "# + {2}", "mul": "# * {2}", "max": "max_@(#, {2})", "min": "min_@(#, {2})"}


def _shift(indices: Tensor, size: int, stride: int) -> Tensor:
    """Return how far into a buffer each index leads, along an axis of this size and stride."""
    shift = indices.function.empty(indices.shape, np.int64)
    indices.function.loop(
        f"if ({{1}} < {-size} || {{1}} >= {size}) return {BAD_INPUT};\n"
        f"{{0}} = ({{1}} < 0 ? {{1}} + {size} : {{1}}) * {stride};",
        shift,
        indices,
    )
    return shift


def _along(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the elements at index 0 of the axis, and the shifts from those."""
    (x, strides), axis = strided(x), axis % x.ndim
    base = x[tuple(slice(1 if at == axis else size) for at, size in enumerate(indices.shape))]
    return base, _shift(indices, x.shape[axis], strides[axis])


def _by_coordinates(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """Return the same as `_along`, for indices whose last axis holds coordinates."""
    (x, strides), count = strided(x), indices.shape[-1]
    shifts = [
        _shift(indices[..., at], x.shape[batch_dims + at], strides[batch_dims + at]) for at in range(count)
    ]
    base = x[(*[slice(None)] * batch_dims, *[None] * (indices.ndim - 1 - batch_dims), *[0] * count, ...)]
    return base, reduce(Tensor.__add__, shifts)[(..., *[None] * (x.ndim - batch_dims - count))]


def _read(base: Tensor, shift: Tensor) -> Tensor:
    y = base.function.empty(np.broadcast_shapes(base.shape, shift.shape), base.dtype)
    base.function.loop("{0} = {1:p}[{2}];", y, base, shift)
    return y


def _write(base: Tensor, shift: Tensor, updates: Tensor, reduction: str) -> None:
    statement = f"# = {_UPDATES[reduction]};".replace("#", "{0:p}[{1}]")
    base.function.loop(typed(statement, base.dtype), base, shift, updates)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if (known := indices.values) is not None:
        return x.moved(np.take, known, axis)
    (x, strides), axis = strided(x), axis % x.ndim
    base = x[(*[slice(None)] * axis, *[None] * indices.ndim, 0, ...)]
    return _read(base, _shift(indices, x.shape[axis], strides[axis])[(..., *[None] * (x.ndim - axis - 1))])


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _read(*_along(x, indices, axis))


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return _read(*_by_coordinates(x, indices, batch_dims))


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    y = copied(x)
    _write(*_along(y, indices, axis), updates, reduction)
    return y


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    y = copied(x)
    _write(*_by_coordinates(y, indices, 0), updates, reduction)
    return y


def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = single(depth)
    whole = elementwise("(int64_t){0}", indices, dtype=np.int64)[..., None]
    is_hot = elementwise("{0} == {1} || {0} + {2} == {1}", whole, np.arange(count), count, dtype=bool)
    return elementwise("{2} ? {0} : {1}", values[1], values[0], is_hot).moved(np.moveaxis, -1, axis)


def position(sign: str) -> Callable[..., Tensor]:
    """Return ArgMax for ">", and ArgMin for "<"."""

    def operator(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        x, function = x.moved(np.moveaxis, axis, -1), x.function
        best = copied(x[..., :1])
        found = function.full(best.shape, 0, np.int64)
        is_better = f"{{2}} {sign}{'=' if select_last_index else ''} {{1}}"
        places = function.constant(np.arange(x.shape[-1]))
        function.loop(f"if ({is_better}) " + "{{ {0} = {3}; {1} = {2}; }}", found, best, x, places, writes=2)
        return found.moved(np.moveaxis, -1, axis) if keepdims else found[..., 0]

    return operator


def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Count the elements that come before each one. Among equals that is the first, and NaN comes before all."""
    x, function = x.moved(np.moveaxis, axis, -1), x.function
    places, ranks = function.constant(np.arange(x.shape[-1])), function.full(x.shape, 0, np.int64)
    before = f"({{2}} == {{1}} ? {{4}} < {{3}} : {{2}} {'>' if largest else '<'} {{1}})"
    if x.dtype.kind == "f":
        before = f"isnan({{2}}) ? !isnan({{1}}) || {{4}} < {{3}} : {before}"
    function.loop(
        f"{{0}} += {before};", ranks[..., None], x[..., None], x[..., None, :], places[:, None], places
    )
    order = scatter_elements(ranks, ranks, places, axis=-1)[..., : single(k)]
    return [part.moved(np.moveaxis, -1, axis) for part in (gather_elements(x, order, axis=-1), order)]
