"""ONNX's operators in torch.

None may read a tensor's value or make a tensor from Python data: on a GPU the one waits for the GPU and
the other copies to it, and a CUDA graph can hold neither.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlexport.runtime.engines.cells import Cells
from rlexport.runtime.engines.geometry import single
from rlexport.runtime.engines.on_torch import layers, shaping


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _clip(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (torch.isneginf(x) & bool(detect_negative)) | (torch.isposinf(x) & bool(detect_positive))


def _selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return functional.elu(x, alpha) * gamma


def _reduction(over: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """Return an ONNX reduction made from a function.

    `over` keeps the axes that it reduces.
    """

    def operator(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return over(x[None], [0])[0].to(x.dtype)
        axes = axes or list(range(x.ndim))
        y = over(x, axes).to(x.dtype)
        return y if keepdims else y.squeeze(axes)

    return operator


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return operator


def _cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = single(axis)
    y = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive:
        y = torch.cat([torch.zeros_like(y.narrow(axis, 0, 1)), y.narrow(axis, 0, y.shape[axis] - 1)], axis)
    return y.flip(axis) if reverse else y


def _top_k(x: Tensor, k: list[float], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    # Among equals ONNX takes the first, which torch.topk does not promise.
    return [
        part.narrow(axis, 0, single(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True)
    ]


def _constant_of_shape(shape: list[int], *, value: Any = None) -> Tensor:
    fill = (
        torch.zeros((), dtype=torch.float32, device="cpu")
        if value is None
        else torch.tensor(value, device="cpu")
    )
    return fill.reshape(()).expand(shape).contiguous()


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    return start + torch.arange(count, dtype=start.dtype, device="cpu") * delta


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "Atan": torch.atan,
    "Cast": lambda x, *, to: x.to(getattr(torch, to)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": torch.ceil,
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "ConstantOfShape": _constant_of_shape,
    "Cos": torch.cos,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "IsInf": _is_inf,
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": torch.matmul,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": functional.mish,
    "Mod": lambda x, y, *, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pow": lambda x, y: torch.pow(x, y).to(x.dtype),
    "Range": _range,
    "Reciprocal": torch.reciprocal,
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes, True)),
    "ReduceL2": _reduction(lambda x, axes: _real(x).square().sum(axes, True).sqrt()),
    "ReduceLogSumExp": _reduction(lambda x, axes: _real(x).logsumexp(axes, True)),
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, True)),
    "ReduceMean": _reduction(lambda x, axes: _real(x).mean(axes, True)),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, True)),
    "ReduceProd": _reduction(lambda x, axes: reduce(lambda y, axis: y.prod(axis, True), axes, x)),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, True)),
    "ReduceSumSquare": _reduction(lambda x, axes: x.square().sum(axes, True)),
    "Relu": torch.relu,
    "Round": torch.round,
    "Selu": _selu,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tanh": torch.tanh,
    "TopK": _top_k,
    "Where": torch.where,
    "Xor": torch.logical_xor,
    **layers.OPERATORS,
    **shaping.OPERATORS,
}
_cells = Cells(OPERATORS, torch.zeros_like)
OPERATORS |= {"GRU": _cells.gru, "LSTM": _cells.lstm, "RNN": _cells.rnn}
