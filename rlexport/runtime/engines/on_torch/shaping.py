"""The operators that move numbers about, in torch. Indices have been through `check_indices`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlexport.runtime.engines.geometry import Margins, pairs, single, split_sizes

INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def check_indices(
    indices: Tensor, shape: list[int], *, op: str, axis: int = 0, batch_dims: int = 0
) -> list[Tensor]:
    """Return the indices counted from 0 and in range, and whether any was not.

    On a GPU, an index out of range would trip an assertion that no process recovers from.
    """
    columns = indices.long().unbind(-1) if op.endswith("ND") else [indices.long()]
    sizes = shape[batch_dims:] if op.endswith("ND") else [shape[axis]]
    wrapped = [
        torch.where(column < 0, column + size, column) for column, size in zip(columns, sizes, strict=False)
    ]
    safe = torch.stack([column.clamp(0, size - 1) for column, size in zip(wrapped, sizes, strict=False)], -1)
    return [safe.reshape(indices.shape), (safe != torch.stack(wrapped, -1)).any()]


def pad(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    """Pad the last axes. A negative margin crops."""
    flat = [size for pair in reversed(margins) for size in pair]
    for part in (
        [max(size, 0) for size in flat],
        [min(size, 0) for size in flat],
    ):  # A crop may reach the padding.
        x = functional.pad(x, part, value=value) if any(part) else x
    return x


def _pad(
    x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    margins = pairs(pads, x.ndim, axes)
    if mode == "constant":
        return pad(x, margins, (value[0] if isinstance(value, list) else value) if value else 0)
    x = pad(x, [(min(before, 0), min(after, 0)) for before, after in margins])
    for axis, (before, after) in enumerate(margins):
        if before > 0 or after > 0:
            last = x.shape[axis] - 1
            places = torch.arange(-max(before, 0), last + 1 + max(after, 0), device=x.device)
            if {"reflect": last, "edge": 0}[mode]:
                places = last - (places % (2 * last) - last).abs()
            x = x.index_select(axis, places.clamp(0, last))
    return x


def _slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    for at, axis in enumerate(axes or range(len(starts))):
        size = x.shape[axis]
        start, end, step = slice(starts[at], ends[at], steps[at] if steps else 1).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[at] for at, size in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _expand(x: Tensor, shape: list[int]) -> Tensor:
    sizes = [1] * (x.ndim - len(shape)) + shape
    new = len(sizes) - x.ndim
    return x.expand([-1 if size == 1 and at >= new else size for at, size in enumerate(sizes)])


def _split(
    x: Tensor, sizes: list[int] | None = None, *, axis: int = 0, num_outputs: int = 1
) -> Sequence[Tensor]:
    return list(x.split(sizes or split_sizes(x.shape[axis], num_outputs), axis))


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    return x.index_select(axis, indices.reshape(-1)).reshape(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


def _rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """Return `x` as [batch, row, rest], and the rows that the coordinates in `indices` name, in the same form."""
    end = batch_dims + indices.shape[-1]
    places = indices[..., 0]
    for at in range(1, indices.shape[-1]):
        places = places * x.shape[batch_dims + at] + indices[..., at]
    batch, rest = math.prod(x.shape[:batch_dims]), math.prod(x.shape[end:])
    return x.reshape(batch, -1, rest), places.reshape(batch, -1, 1).expand(-1, -1, rest)


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, places = _rows(x, indices, batch_dims)
    return rows.gather(1, places).reshape((*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]))


def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, places = _rows(x, indices, 0)
    return _scatter(rows, places, updates.reshape(places.shape), axis=1, reduction=reduction).reshape(x.shape)


def _one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    indices, count = indices.long(), single(depth)
    hot = torch.where(indices < 0, indices + count, indices)[..., None] == torch.arange(
        count, device=indices.device
    )
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


def _sizes(sizes: Sequence[int] | int) -> Tensor:
    return torch.tensor(sizes, dtype=torch.int64, device="cpu")


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Expand": _expand,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Shape": lambda x, *, start=0, end=None: _sizes(x.shape[start:end]),
    "Size": lambda x: _sizes(x.numel()),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes in (None, []) else x.squeeze(axes),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, k=None, *, upper=1: (x.triu if upper else x.tril)(single(k or 0)),
    "Unsqueeze": _unsqueeze,
}
