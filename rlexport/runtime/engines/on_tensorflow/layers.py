"""The operators that are network layers, in TensorFlow, whose CPU kernels want the channels last."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from rlexport.runtime.engines.geometry import transposed_window, window
from rlexport.runtime.engines.on_tensorflow.shaping import pad, sizes, vector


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
    return y if c is None else y + (c if beta == 1 else c * beta)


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


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: tf.reduce_mean(x, list(range(2, x.shape.rank)), True),
    "GlobalMaxPool": lambda x: tf.reduce_max(x, list(range(2, x.shape.rank)), True),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
}
