"""ONNX's operators as C. Those that work on constants alone, such as Shape and Range, are computed beforehand."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from rlexport.runtime.engines.cells import Cells
from rlexport.runtime.engines.geometry import pairs, single, split_sizes
from rlexport.runtime.engines.in_c import indexing, products
from rlexport.runtime.engines.in_c.functions import (
    BAD_INPUT,
    Lacking,
    Tensor,
    copied,
    elementwise,
    memory_order,
)
from rlexport.runtime.engines.in_c.products import largest, padded, per_channel, reduced
from rlexport.runtime.engines.in_c.syntax import TYPES

Operator = Callable[..., Any]
_SOFTPLUS = "(max_@({0}, 0) + log1p$(exp$(-fabs$({0}))))"


# Moving numbers about.


def _reshape(x: Tensor, shape: Sequence[int], *, allowzero: int = 0) -> Tensor:
    sizes = [size if size or allowzero else x.shape[at] for at, size in enumerate(shape)]
    y = x.moved(np.reshape, sizes)
    # A copy takes less room than a table of offsets.
    return copied(x).moved(np.reshape, sizes) if y.size and y.strides is None else y


def _slice(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:  # fmt: skip
    parts = [slice(None)] * x.ndim
    for at, axis in enumerate(axes or range(len(starts))):
        parts[axis] = slice(starts[at], ends[at], steps[at] if steps else 1)
    return x[tuple(parts)]


def _split(x: Tensor, sizes: list[int] | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Tensor]:
    ends = np.cumsum(sizes or split_sizes(x.shape[axis], num_outputs))[:-1]
    return [Tensor(x.buffer, part) for part in np.split(x.offsets, ends, axis)]


def _concat(*parts: Tensor, axis: int) -> Tensor:
    first, sizes = parts[0], [part.shape[axis] for part in parts]
    if len(parts) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(sizes)
    y = first.function.empty(shape, first.dtype, memory_order(first) if first.ndim > 3 else None)
    for place, part in zip(_split(y, sizes, axis=axis), parts, strict=True):
        y.function.loop("{0} = {1};", place, part)
    return y


def _pad(
    x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:  # fmt: skip
    margins = pairs(pads, x.ndim, axes)
    if mode == "constant":
        return padded(x, margins, np.ravel(value or 0)[0])
    x = padded(x, [(min(before, 0), min(after, 0)) for before, after in margins])
    return x.moved(np.pad, np.maximum(margins, 0), {"edge": "edge", "reflect": "reflect"}[mode])


def _trilu(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), single(k or 0))
    return _where(x.function.constant(kept), x, 0)


def _where(condition: Tensor, x: Tensor, y: Any) -> Tensor:
    return elementwise("{2} ? {0} : {1}", x, y, condition)


def _cast(x: Tensor, *, to: str) -> Tensor:
    if to not in TYPES:
        raise Lacking(f"to {to}")
    if x.dtype == to:
        return x
    return elementwise("{0} != 0" if to == "bool" else f"({TYPES[to]}){{0}}", x, dtype=to)


# Arithmetic.


def _formula(expression: str, dtype: Any = None, **defaults: float) -> Operator:
    """Return an elementwise operator. Its attributes follow its inputs, in the order of `defaults`."""
    if not defaults:
        return lambda *tensors: elementwise(expression, *tensors, dtype=dtype)

    def operator(x: Tensor, **given: float) -> Tensor:
        if unknown := given.keys() - defaults.keys():
            raise Lacking(f"with {', '.join(sorted(unknown))}")
        return elementwise(expression, x, *(defaults | given).values(), dtype=dtype)

    return operator


def _comparison(sign: str) -> Operator:
    def operator(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype.itemsize < 4:  # Or a compiler warns of a comparison such as with 255, which never fails.
            x, y = _cast(x, to="int32"), _cast(y, to="int32")
        return elementwise(f"{{0}} {sign} {{1}}", x, y, dtype=bool)

    return operator


def _fold(expression: str) -> Operator:
    return lambda *tensors: reduce(partial(elementwise, expression), tensors)


def _whole_division(expression: str, x: Tensor, y: Tensor) -> Tensor:
    """Divide whole numbers, where a divisor of 0 would end the process."""
    result = x.function.empty(np.broadcast_shapes(x.shape, y.shape), x.dtype)
    check = "" if y.values is not None and y.values.all() else f"if ({{2}} == 0) return {BAD_INPUT};\n"
    x.function.loop(f"{check}{{0}} = ({TYPES[x.dtype.name]})({expression});", result, x, y)
    return result


def _divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return x / y
    # So would the lowest number divided by -1.
    return _whole_division("{1} / {2}" if x.dtype.kind == "u" else "{2} == -1 ? -{1} : {1} / {2}", x, y)


def _mod(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    if x.dtype.kind == "f":
        rest = elementwise("fmod$({0}, {1})", x, y)
    else:
        rest = _whole_division("{1} % {2}" if x.dtype.kind == "u" else "{2} == -1 ? 0 : {1} % {2}", x, y)
    if fmod or x.dtype.kind == "u":
        return rest
    return elementwise("{0} != 0 && ({0} < 0) != ({1} < 0) ? {0} + {1} : {0}", rest, y)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype and x.dtype.kind == "f":
        return elementwise("pow$({0}, {1})", x, y)
    return elementwise(f"({TYPES[x.dtype.name]})pow((double){{0}}, (double){{1}})", x, y)


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    expression = "{0}" if low is None else "max_@({0}, {1})"
    return elementwise(expression if high is None else f"min_@({expression}, {{2}})", x, low or 0, high or 0)


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = [math.inf] * bool(detect_positive) + [-math.inf] * bool(detect_negative)
    tests = [f"{{0}} == {{{at + 1}}}" for at in range(len(wanted))]
    return elementwise(" || ".join(tests) or "0", x, *wanted, dtype=bool)


# Reductions, and what is built on them.


def _sum(x: Tensor, axes: Sequence[int], term: str = "{1}") -> Tensor:
    return reduced(f"{{0}} += {term};", 0, axes, x)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = elementwise("isinf({0}) ? 0 : {0}", largest(x, axes))
    return elementwise("log$({0}) + {1}", _sum(elementwise("exp$({0} - {1})", x, top), axes), top)


def _reduction(over: Callable[[Tensor, Sequence[int]], Tensor], is_real: bool = False) -> Operator:
    """Return an ONNX reduction. `over` keeps the axes that it reduces, and with `is_real` takes only floats."""

    def operator(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axes = axes or ([] if noop_with_empty_axes else list(range(x.ndim)))
        y = _cast(
            over(_cast(x, to="float64") if is_real and x.dtype.kind != "f" else x, axes), to=x.dtype.name
        )
        return y if keepdims else y.moved(np.squeeze, tuple(axes))

    return operator


def _softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    powers = elementwise("exp$({0} - {1})", x, largest(x, [axis]))
    return powers / _sum(powers, [axis])


def _log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - largest(x, [axis])
    return shifted - elementwise("log$({0})", _sum(shifted, [axis], "exp$({1})"))


def _cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    direction = slice(None, None, -1 if reverse else 1)
    x = x.moved(np.moveaxis, single(axis), 0)[direction]
    y = x.function.full((x.shape[0] + 1, *x.shape[1:]), 0, x.dtype)
    x.function.loop("{0} = {1} + {2};", y[1:], y[:-1], x)
    return (y[:-1] if exclusive else y[1:])[direction].moved(np.moveaxis, 0, single(axis))


def _normalized(x: Tensor, axes: Sequence[int], epsilon: float, scale: Tensor, bias: Tensor | None) -> Tensor:
    centred = x - _mean(x, axes)
    spread = elementwise("sqrt$({0} + {1})", _mean(centred * centred, axes), epsilon)
    return elementwise("{0} / {1} * {2} + {3}", centred, spread, scale, bias or 0)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:  # fmt: skip
    return _normalized(x, range(axis % x.ndim, x.ndim), epsilon, scale, bias)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _normalized(x, range(2, x.ndim), epsilon, per_channel(scale, x), per_channel(bias, x))


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor,
    *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    factor = elementwise("{0} / sqrt$({1} + {2})", scale, variance, epsilon)
    return elementwise("({0} - {1}) * {2} + {3}", x, *(per_channel(item, x) for item in (mean, factor, bias)))


def _computed_beforehand(*_: Any, **__: Any) -> Tensor:
    raise Lacking("with a size that depends on the observation")


OPERATORS: dict[str, Operator] = {
    **{
        name: _formula(f"{name.lower()}$({{0}})")
        for name in ("Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Sin", "Sqrt")
    },
    **dict.fromkeys(("ConstantOfShape", "Range", "Shape", "Size"), _computed_beforehand),
    "Abs": lambda x: (
        x
        if x.dtype.kind == "u"
        else elementwise("fabs$({0})" if x.dtype.kind == "f" else "max_@({0}, -{0})", x)
    ),
    "Add": Tensor.__add__,
    "And": _formula("{0} & {1}"),
    "ArgMax": indexing.position(">"),
    "ArgMin": indexing.position("<"),
    "AveragePool": products.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like: _cast(x, to=like.dtype.name),
    "Celu": _formula("{0} < 0 ? {1} * expm1$({0} / {1}) : {0}", alpha=1),
    "Clip": _clip,
    "Concat": _concat,
    "Conv": products.conv,
    "ConvTranspose": products.conv_transpose,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Einsum": products.einsum,
    "Elu": _formula("{0} < 0 ? {1} * expm1$({0}) : {0}", alpha=1),
    "Equal": _comparison("=="),
    "Expand": lambda x, shape: x.moved(np.broadcast_to, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, *, axis=1: _reshape(
        x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])], allowzero=1
    ),
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "Gemm": products.gemm,
    "GlobalAveragePool": lambda x: _mean(x, range(2, x.ndim)),
    "GlobalMaxPool": lambda x: largest(x, range(2, x.ndim)),
    "Greater": _comparison(">"),
    "GreaterOrEqual": _comparison(">="),
    "HardSigmoid": _formula("min_@(max_@({0} * {1} + {2}, 0), 1)", alpha=0.2, beta=0.5),
    "HardSwish": _formula("{0} * min_@(max_@({0} + 3, 0), 6) / 6"),
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "IsInf": _is_inf,
    "IsNaN": _formula("isnan({0}) != 0", bool),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _formula("{0} * ({0} < 0 ? {1} : 1)", alpha=0.01),
    "Less": _comparison("<"),
    "LessOrEqual": _comparison("<="),
    "LogSoftmax": _log_softmax,
    "MatMul": products.matmul,
    "Max": _fold("max_@({0}, {1})"),
    "MaxPool": products.max_pool,
    "Mean": lambda *tensors: reduce(Tensor.__add__, tensors) / len(tensors),
    "Min": _fold("min_@({0}, {1})"),
    "Mish": _formula(f"{{0}} * tanh_@({_SOFTPLUS})"),
    "Mod": _mod,
    "Mul": Tensor.__mul__,
    "Neg": _formula("-{0}"),
    "Not": _formula("!{0}"),
    "OneHot": indexing.one_hot,
    "Or": _formula("{0} | {1}"),
    "PRelu": _formula("{0} * ({0} < 0 ? {1} : 1)"),
    "Pad": _pad,
    "Pow": _power,
    "Reciprocal": _formula("1 / {0}"),
    "ReduceL1": _reduction(partial(_sum, term="fabs$({1})"), is_real=True),
    "ReduceL2": _reduction(
        lambda x, axes: elementwise("sqrt$({0})", _sum(x, axes, "{1} * {1}")), is_real=True
    ),
    "ReduceLogSumExp": _reduction(_log_sum_exp, is_real=True),
    "ReduceMax": _reduction(largest),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(partial(largest, which="min")),
    "ReduceProd": _reduction(lambda x, axes: reduced("{0} *= {1};", 1, axes, x)),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(partial(_sum, term="{1} * {1}")),
    "Relu": _formula("{0} < 0 ? 0 : {0}"),
    "Reshape": _reshape,
    "Round": _formula("nearbyint$({0})"),
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_nd,
    "Selu": _formula(
        "{2} * ({0} < 0 ? {1} * expm1$({0}) : {0})", alpha=1.6732632423543772, gamma=1.0507009873554805
    ),
    "Sigmoid": _formula("sigmoid_@({0})"),
    "Sign": lambda x: elementwise(
        "{0} > 0 ? 1 : {0}" if x.dtype.kind == "u" else "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", x
    ),
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": _formula(_SOFTPLUS),
    "Softsign": _formula("{0} / (1 + fabs$({0}))"),
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.moved(np.squeeze, tuple(axes) if axes else None),
    "Sub": Tensor.__sub__,
    "Sum": _fold("{0} + {1}"),
    "Tanh": _formula("tanh_@({0})"),
    "Tile": lambda x, repeats: x.moved(np.tile, repeats),
    "TopK": indexing.top_k,
    "Transpose": lambda x, *, perm=None: x.moved(np.transpose, perm),
    "Trilu": _trilu,
    "Unsqueeze": lambda x, axes: x.moved(np.expand_dims, axes),
    "Where": _where,
    "Xor": _formula("{0} ^ {1}"),
}
_cells = Cells(OPERATORS, lambda x: x.function.constant(np.zeros(x.shape, x.dtype)))
OPERATORS |= {"GRU": _cells.gru, "LSTM": _cells.lstm, "RNN": _cells.rnn}
