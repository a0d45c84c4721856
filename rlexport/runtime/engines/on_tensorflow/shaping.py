"""The operators that move numbers about, in TensorFlow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from rlexport.runtime.engines.geometry import Margins, pairs, single, split_sizes
from rlexport.runtime.engines.program import STRAY_INDEX


def sizes(x: Tensor) -> list[Any]:
    """Return an int for each axis whose size is known, and a tensor for the others."""
    return [tf.shape(x, tf.int64)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def vector(items: Sequence[Any]) -> Tensor:
    if all(isinstance(item, int) for item in items):
        return tf.constant(items, tf.int64)
    return tf.stack([tf.cast(item, tf.int64) for item in items])


def swap_last(x: Tensor, axis: int) -> Tensor:
    order = list(range(x.shape.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return x if order == sorted(order) else tf.transpose(x, order)


def pad(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    """Pad the last axes. A negative margin crops."""
    margins = [(0, 0)] * (x.shape.rank - len(margins)) + margins
    if any(max(pair) > 0 for pair in margins):
        widths = [(max(before, 0), max(after, 0)) for before, after in margins]
        x = tf.pad(x, widths, constant_values=x.dtype.as_numpy_dtype(value))
    if any(min(pair) < 0 for pair in margins):
        x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in margins)]
    return x


def _pad(
    x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    margins = pairs(pads, x.shape.rank, axes)
    if mode == "constant":
        return pad(x, margins, (value[0] if isinstance(value, list) else value) if value else 0)
    x = pad(x, [(min(before, 0), min(after, 0)) for before, after in margins])
    for axis, (before, after) in enumerate(margins):
        if before > 0 or after > 0:
            last = sizes(x)[axis] - 1
            places = tf.range(-max(before, 0), last + 1 + max(after, 0), dtype=tf.int64)
            if {"reflect": True, "edge": False}[mode]:
                places = last - tf.abs(places % tf.maximum(tf.cast(2 * last, tf.int64), 1) - last)
            x = tf.gather(x, tf.clip_by_value(places, 0, last), axis=axis)
    return x


def _entries(x: Tensor) -> list[Any]:
    """Return a vector's entries: ints where tracing can tell them, and tensors where not."""
    x = tf.reshape(x, [-1]) if x.shape.rank != 1 else x
    known = tf.get_static_value(x, partial=True)
    known = [None] * x.shape[0] if known is None else known.tolist()
    return [tf.cast(x[at], tf.int64) if value is None else int(value) for at, value in enumerate(known)]


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    rank = x.shape.rank
    bounds = [[0] * rank, [2**62] * rank, [1] * rank]
    for bound, given in zip(bounds, (_entries(starts), _entries(ends), steps or []), strict=True):
        for at, value in enumerate(given):
            bound[axes[at] if axes else at] = value
    whole = sum(1 << axis for axis, end in enumerate(bounds[1]) if isinstance(end, int) and end >= 2**62)
    return tf.strided_slice(x, *map(vector, bounds), end_mask=whole)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    old, new = [] if allowzero else sizes(x), _entries(shape)
    for at, size in enumerate(new[: len(old)]):
        if isinstance(size, int):
            new[at] = size or old[at]
        else:
            new[at] = tf.where(size == 0, tf.cast(old[at], tf.int64), size)
    return tf.reshape(x, vector(new))


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    shape = sizes(x)
    return tf.reshape(x, vector([math.prod(shape[:axis]), math.prod(shape[axis:])]))


def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.shape.rank + len(axes)) for axis in axes):
        x = tf.expand_dims(x, axis)
    return x


def _squeeze(x: Tensor, axes: list[int] | int | None = None) -> Tensor:
    # Never the batch axis, even when a batch has one row.
    axes = [axis for axis, size in enumerate(x.shape) if size == 1] if axes in (None, []) else axes
    return x if axes == [] else tf.squeeze(x, axes)


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = _entries(shape)
    rank = max(len(wanted), x.shape.rank)
    old, new = ([1] * (rank - len(items)) + items for items in (sizes(x), wanted))
    for at, size in enumerate(new):
        if isinstance(size, int):
            new[at] = old[at] if size == 1 else size
        else:
            new[at] = tf.where(size == 1, tf.cast(old[at], tf.int64), size)
    return tf.broadcast_to(x, vector(new))


def _split(x: Tensor, parts: list[int] | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Tensor]:
    return list(tf.split(x, parts or split_sizes(x.shape[axis], num_outputs), axis))


def _checked(indices: Tensor, limits: Any) -> Tensor:
    """Return the indices counted from 0, after checking their range.

    On a GPU, TensorFlow would answer a stray one with zeros.
    """
    indices, limits = tf.cast(indices, tf.int64), tf.cast(limits, tf.int64)
    indices = tf.where(indices < 0, indices + limits, indices)
    check = tf.debugging.Assert(tf.reduce_all((indices >= 0) & (indices < limits)), [STRAY_INDEX])
    with tf.control_dependencies([] if check is None else [check]):
        return tf.identity(indices)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    known, size = tf.get_static_value(indices), x.shape[axis]
    if known is not None and size and ((-size <= known) & (known < size)).all():
        return tf.gather(x, known % size, axis=axis)
    return tf.gather(x, _checked(indices, sizes(x)[axis]), axis=axis)


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    limits = sizes(x)[batch_dims : batch_dims + indices.shape[-1]]
    return tf.gather_nd(x, _checked(indices, vector(limits)), batch_dims)


def _coordinates(indices: Tensor, axis: int) -> Tensor:
    """Turn indices along one axis into coordinates along all."""
    grid = tf.meshgrid(*(tf.range(size, dtype=tf.int64) for size in sizes(indices)), indexing="ij")
    grid[axis] = tf.cast(indices, tf.int64)
    return tf.stack(grid, -1)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    limits = sizes(x)[:depth]
    indices = _checked(indices, vector(limits))
    if reduction == "mul":
        rows = tf.reduce_sum(indices * vector([math.prod(limits[at + 1 :]) for at in range(depth)]), -1)
        return x * tf.reshape(tf.math.unsorted_segment_prod(updates, rows, math.prod(limits)), tf.shape(x))
    scatter = getattr(tf, f"tensor_scatter_nd_{'update' if reduction == 'none' else reduction}")
    return scatter(x, indices, updates)


def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter_nd(x, _coordinates(indices, axis), updates, reduction=reduction)


def _one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    indices, count = tf.cast(indices, tf.int64), single(depth)
    indices = tf.where(indices < 0, indices + count, indices)
    return tf.one_hot(indices, count, values[1], values[0], axis % (indices.shape.rank + 1))


def _triangle(x: Tensor, k: float | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (tf.range(size, dtype=tf.int64) for size in sizes(x)[-2:])
    above = columns - rows[:, None] - single(k or 0)
    return tf.where(above >= 0 if upper else above <= 0, x, tf.zeros_like(x))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, axis: tf.concat(xs, axis),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: _gather_nd(x, _coordinates(indices, axis)),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Shape": lambda x, *, start=0, end=None: vector(sizes(x)[start:end]),
    "Size": lambda x: tf.size(x, tf.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": tf.tile,
    "Transpose": lambda x, *, perm=None: tf.transpose(x, perm),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
