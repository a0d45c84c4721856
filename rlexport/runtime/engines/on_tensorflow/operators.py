"""ONNX's operators in TensorFlow. The batch size is unknown while they are traced; every rank is known."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from rlexport.runtime.engines.cells import Cells
from rlexport.runtime.engines.geometry import single
from rlexport.runtime.engines.on_tensorflow import layers, shaping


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
        return shaping.swap_last(function(shaping.swap_last(x, axis)), axis)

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
        y = shaping.sizes(x)[axis] - 1 - y if select_last_index else y
        return tf.expand_dims(y, axis) if keepdims else y

    return operator


def _cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return tf.cumsum(x, single(axis), bool(exclusive), bool(reverse))


def _top_k(x: Tensor, k: list[float], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    x = shaping.swap_last(x, axis)
    scores = x if x.dtype.is_floating else tf.cast(x, tf.int64)
    places = tf.cast(tf.math.top_k(scores if largest else -scores, single(k)).indices, tf.int64)
    return [shaping.swap_last(y, axis) for y in (tf.gather(x, places, batch_dims=x.shape.rank - 1), places)]


def _constant_of_shape(shape: Tensor, *, value: Any = None) -> Tensor:
    return tf.fill(shape, np.float32(0) if value is None else value.reshape(()))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": tf.abs,
    "Add": tf.add,
    "And": tf.logical_and,
    "ArgMax": _position(tf.argmax),
    "ArgMin": _position(tf.argmin),
    "Atan": tf.atan,
    "Cast": lambda x, *, to: tf.cast(x, to),
    "CastLike": lambda x, like: tf.cast(x, like.dtype),
    "Ceil": tf.math.ceil,
    "Celu": lambda x, *, alpha=1.0: _elu(x / alpha) * alpha,
    "Clip": _clip,
    "ConstantOfShape": _constant_of_shape,
    "Cos": tf.cos,
    "CumSum": _cumulative_sum,
    "Div": lambda x, y: x / y if x.dtype.is_floating else tf.truncatediv(x, y),
    "Einsum": lambda *xs, equation: tf.einsum(equation, *xs),
    "Elu": _elu,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Floor": tf.floor,
    "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Identity": tf.identity,
    "IsInf": _is_inf,
    "IsNaN": tf.math.is_nan,
    "LeakyRelu": lambda x, *, alpha=0.01: tf.nn.leaky_relu(x, alpha),
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Log": tf.math.log,
    "LogSoftmax": _along(tf.nn.log_softmax),
    "Max": lambda *xs: reduce(tf.maximum, xs),
    "Mean": lambda *xs: reduce(tf.add, xs) / len(xs),
    "Min": lambda *xs: reduce(tf.minimum, xs),
    "Mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "Mod": lambda x, y, *, fmod=0: tf.truncatemod(x, y) if fmod else tf.math.floormod(x, y),
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Or": tf.logical_or,
    "PRelu": lambda x, slope: tf.where(x < 0, x * slope, x),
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
    "Round": tf.round,
    "Selu": _selu,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Softmax": _along(tf.nn.softmax),
    "Softplus": tf.nn.softplus,
    "Softsign": tf.nn.softsign,
    "Sqrt": tf.sqrt,
    "Sub": tf.subtract,
    "Sum": lambda *xs: reduce(tf.add, xs),
    "Tanh": tf.tanh,
    "TopK": _top_k,
    "Where": tf.where,
    "Xor": tf.math.logical_xor,
    **layers.OPERATORS,
    **shaping.OPERATORS,
}
_cells = Cells(OPERATORS, tf.zeros_like)
OPERATORS |= {"GRU": _cells.gru, "LSTM": _cells.lstm, "RNN": _cells.rnn}
