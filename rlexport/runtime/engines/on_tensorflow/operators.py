"""ONNX's operators in TensorFlow. The batch size is unknown while they are traced; every rank is known."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from rlexport.runtime.engines.cells import Cells
from rlexport.runtime.engines.geometry import Margins, pairs, single, split_sizes, transposed_window, window
from rlexport.runtime.engines.program import STRAY_INDEX

# Moving numbers about.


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


# Network layers. The CPU kernels want the channels last.


def _add(a: Tensor, b: Tensor) -> Tensor:
    """Add, with a lone row as a vector.

    With oneDNN, Grappler makes such a row a product's bias, and then refuses its leading axes or drops them.
    """
    if a.shape.rank is None or b.shape.rank is None:
        return a + b
    y = tf.add(*(tf.reshape(x, [-1]) if set(x.shape[:-1]) == {1} else x for x in (a, b)))
    for _ in range(y.shape.rank, max(a.shape.rank, b.shape.rank)):
        y = tf.expand_dims(y, 0)
    return y


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = tf.matmul(a, b, bool(transA), bool(transB))
    y = y if alpha == 1 else y * alpha
    return y if c is None else _add(y, c if beta == 1 else c * beta)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.shape.rank == 1:
        return _matmul(a, b[:, None])[..., 0]
    return tf.matmul(a[None], b)[..., 0, :] if a.shape.rank == 1 else tf.matmul(a, b)


def _conv(
    x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:
    found = window(x.shape[2:], w.shape[2:], **sliding)
    kernels = tf.split(_spread(w, found.dilations), group)
    return _convolve(pad(x, found.margins), kernels, bias, found.strides)


def _conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:
    """Apply a transposed convolution, as a plain one of the spread-out input with the mirrored kernel."""
    found = transposed_window(x.shape[2:], w.shape[2:], **sliding)
    spatial = list(range(2, x.shape.rank))
    w = tf.reverse(_spread(w, found.dilations), spatial)
    margins = [
        (before + size - 1, after + size - 1)
        for (before, after), size in zip(found.margins, w.shape[2:], strict=True)
    ]
    kernels = [tf.transpose(part, [1, 0, *spatial]) for part in tf.split(w, group)]
    return _convolve(pad(_spread(x, found.strides), margins), kernels, bias, [1] * len(spatial))


def _convolve(x: Tensor, kernels: Sequence[Tensor], bias: Tensor, strides: list[int]) -> Tensor:
    """Convolve, with one kernel for each group of channels."""
    order = [*range(2, x.shape.rank), 1, 0]
    parts = zip(tf.split(_channels_last(x), len(kernels), -1), kernels, strict=True)
    y = tf.concat(
        [tf.nn.convolution(part, tf.transpose(kernel, order), strides) for part, kernel in parts], -1
    )
    return _channels_first(y if bias is None else y + bias)


def _spread(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Put zeros between neighbours, on each axis after the first two."""
    for axis, step in enumerate(steps, 2):
        if step > 1:
            shape = sizes(x)
            shape[axis] *= step
            x = tf.reshape(tf.stack([x, *[tf.zeros_like(x)] * (step - 1)], axis + 1), vector(shape))
            x = x[(slice(None),) * axis + (slice(1 - step),)]
    return x


def _max_pool(x: Tensor, *, kernel_shape: list[int], storage_order: int = 0, **sliding: Any) -> Tensor:
    found = window(x.shape[2:], kernel_shape, **sliding)
    y = x if x.dtype.is_floating else tf.cast(x, tf.float32)
    y = pad(pad(y, found.margins, -math.inf), found.overhang, -math.inf)
    if max(found.dilations) == 1:
        return tf.cast(
            _channels_first(tf.nn.max_pool(_channels_last(y), kernel_shape, found.strides, "VALID")), x.dtype
        )
    for axis, (size, stride, gap) in enumerate(
        zip(kernel_shape, found.strides, found.dilations, strict=True), 2
    ):
        reach = y.shape[axis] - (size - 1) * gap
        shifts = [
            y[(slice(None),) * axis + (slice(at * gap, at * gap + reach, stride),)] for at in range(size)
        ]
        y = tf.reduce_max(shifts, 0)
    return tf.cast(y, x.dtype)


def _average_pool(
    x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **sliding: Any
) -> Tensor:
    found = window(x.shape[2:], kernel_shape, **sliding)

    def pool(y: Tensor, margin: int) -> Tensor:
        y = _channels_last(pad(pad(y, found.margins, margin), found.overhang))
        return _channels_first(tf.nn.avg_pool(y, kernel_shape, found.strides, "VALID"))

    return pool(x, 0) / pool(tf.ones([1, 1, *x.shape[2:]], x.dtype), count_include_pad)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor,
    *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    factor = scale * tf.math.rsqrt(variance + epsilon)
    return (x - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _layer_norm(x, _per_channel(scale, x), _per_channel(bias, x), axis=2, epsilon=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    mean, variance = tf.nn.moments(x, list(range(x.shape.rank))[axis:], keepdims=True)
    y = (x - mean) * tf.math.rsqrt(variance + epsilon) * scale
    return y if bias is None else y + bias


def _channels_last(x: Tensor) -> Tensor:
    return tf.transpose(x, [0, *range(2, x.shape.rank), 1])


def _channels_first(x: Tensor) -> Tensor:
    return tf.transpose(x, [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)])


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return tf.reshape(values, [-1, *[1] * (x.shape.rank - 2)])


# Arithmetic.


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_floating else tf.cast(x, tf.float64)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_floating or not y.dtype.is_floating:
        return tf.pow(x, tf.cast(y, x.dtype))
    return tf.cast(tf.pow(_real(x), tf.cast(y, tf.float64)), x.dtype)


def _clip(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    x = x if low is None else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return tf.math.is_inf(x) & tf.where(x < 0, bool(detect_negative), bool(detect_positive))


def _elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return tf.where(x < 0, tf.math.expm1(x) * alpha, x)


def _selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return _elu(x, alpha=alpha) * gamma


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return _clip(x * alpha + beta, 0, 1)


def _along(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, axis: int = -1) -> Tensor:
        return swap_last(function(swap_last(x, axis)), axis)

    return operator


def _reduction(over: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        return tf.cast(over(x, axes or ([] if noop_with_empty_axes else None), bool(keepdims)), x.dtype)

    return operator


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        y = find(tf.reverse(x, [axis]) if select_last_index else x, axis)
        y = sizes(x)[axis] - 1 - y if select_last_index else y
        return tf.expand_dims(y, axis) if keepdims else y

    return operator


def _cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return tf.cumsum(x, single(axis), bool(exclusive), bool(reverse))


def _top_k(x: Tensor, k: list[float], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    x = swap_last(x, axis)
    scores = x if x.dtype.is_floating else tf.cast(x, tf.int64)
    places = tf.cast(tf.math.top_k(scores if largest else -scores, single(k)).indices, tf.int64)
    return [swap_last(y, axis) for y in (tf.gather(x, places, batch_dims=x.shape.rank - 1), places)]


def _constant_of_shape(shape: Tensor, *, value: Any = None) -> Tensor:
    return tf.fill(shape, np.float32(0) if value is None else value.reshape(()))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": tf.abs,
    "Add": _add,
    "And": tf.logical_and,
    "ArgMax": _position(tf.argmax),
    "ArgMin": _position(tf.argmin),
    "Atan": tf.atan,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to: tf.cast(x, to),
    "CastLike": lambda x, like: tf.cast(x, like.dtype),
    "Ceil": tf.math.ceil,
    "Celu": lambda x, *, alpha=1.0: _elu(x / alpha) * alpha,
    "Clip": _clip,
    "Concat": lambda *xs, axis: tf.concat(xs, axis),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Cos": tf.cos,
    "CumSum": _cumulative_sum,
    "Div": lambda x, y: x / y if x.dtype.is_floating else tf.truncatediv(x, y),
    "Einsum": lambda *xs, equation: tf.einsum(equation, *xs),
    "Elu": _elu,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Expand": _expand,
    "Flatten": _flatten,
    "Floor": tf.floor,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: _gather_nd(x, _coordinates(indices, axis)),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: tf.reduce_mean(x, list(range(2, x.shape.rank)), True),
    "GlobalMaxPool": lambda x: tf.reduce_max(x, list(range(2, x.shape.rank)), True),
    "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Identity": tf.identity,
    "InstanceNormalization": _instance_norm,
    "IsInf": _is_inf,
    "IsNaN": tf.math.is_nan,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: tf.nn.leaky_relu(x, alpha),
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Log": tf.math.log,
    "LogSoftmax": _along(tf.nn.log_softmax),
    "MatMul": _matmul,
    "Max": lambda *xs: reduce(tf.maximum, xs),
    "MaxPool": _max_pool,
    "Mean": lambda *xs: reduce(_add, xs) / len(xs),
    "Min": lambda *xs: reduce(tf.minimum, xs),
    "Mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "Mod": lambda x, y, *, fmod=0: tf.truncatemod(x, y) if fmod else tf.math.floormod(x, y),
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "OneHot": _one_hot,
    "Or": tf.logical_or,
    "PRelu": lambda x, slope: tf.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": _power,
    "Range": tf.range,
    "Reciprocal": tf.math.reciprocal,
    "ReduceL1": _reduction(lambda x, *how: tf.reduce_sum(tf.abs(x), *how)),
    "ReduceL2": _reduction(lambda x, *how: tf.sqrt(tf.reduce_sum(tf.square(_real(x)), *how))),
    "ReduceLogSumExp": _reduction(lambda x, *how: tf.reduce_logsumexp(_real(x), *how)),
    "ReduceMax": _reduction(tf.reduce_max),
    "ReduceMean": _reduction(tf.reduce_mean),
    "ReduceMin": _reduction(tf.reduce_min),
    "ReduceProd": _reduction(tf.reduce_prod),
    "ReduceSum": _reduction(tf.reduce_sum),
    "ReduceSumSquare": _reduction(lambda x, *how: tf.reduce_sum(tf.square(x), *how)),
    "Relu": tf.nn.relu,
    "Reshape": _reshape,
    "Round": tf.round,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Selu": _selu,
    "Shape": lambda x, *, start=0, end=None: vector(sizes(x)[start:end]),
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Size": lambda x: tf.size(x, tf.int64),
    "Slice": _slice,
    "Softmax": _along(tf.nn.softmax),
    "Softplus": tf.nn.softplus,
    "Softsign": tf.nn.softsign,
    "Split": _split,
    "Sqrt": tf.sqrt,
    "Squeeze": _squeeze,
    "Sub": tf.subtract,
    "Sum": lambda *xs: reduce(_add, xs),
    "Tanh": tf.tanh,
    "Tile": tf.tile,
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: tf.transpose(x, perm),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
    "Where": tf.where,
    "Xor": tf.math.logical_xor,
}
_cells = Cells(OPERATORS, tf.zeros_like)
OPERATORS |= {"GRU": _cells.gru, "LSTM": _cells.lstm, "RNN": _cells.rnn}
