"""ONNX's operators in torch.

None may read a tensor's value or make a tensor from Python data: on a GPU the one waits for the GPU and
the other copies to it, and a CUDA graph can hold neither.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlexport.runtime.engines.cells import Cells
from rlexport.runtime.engines.geometry import Margins, pairs, single, split_sizes, transposed_window, window

INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


# Moving numbers about. Indices have been through `check_indices`.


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
    # A crop may reach the padding.
    for part in ([max(size, 0) for size in flat], [min(size, 0) for size in flat]):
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


# Network layers.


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
    a, b = a.t() if transA else a, b.t() if transB else b
    if c is not None:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    return a @ b if alpha == 1 else a @ b * alpha


def _conv(
    x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:
    found = window(x.shape[2:], w.shape[2:], **sliding)
    both = [min(pair) for pair in found.margins]  # torch pads both sides alike, without a copy.
    x = pad(
        x, [(before - even, after - even) for (before, after), even in zip(found.margins, both, strict=True)]
    )
    return _for_rank("conv", x)(x, w, bias, found.strides, both, found.dilations, group)


def _conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:
    found = transposed_window(x.shape[2:], w.shape[2:], **sliding)
    y = _for_rank("conv_transpose", x)(x, w, stride=found.strides, groups=group, dilation=found.dilations)
    y = pad(y, found.margins)
    return y if bias is None else y + _per_channel(bias, y)


def _max_pool(x: Tensor, *, kernel_shape: list[int], storage_order: int = 0, **sliding: Any) -> Tensor:
    found = window(x.shape[2:], kernel_shape, **sliding)
    y = pad(
        pad(x if x.is_floating_point() else x.float(), found.margins, -math.inf), found.overhang, -math.inf
    )
    return _for_rank("max_pool", x)(y, kernel_shape, found.strides, 0, found.dilations).to(x.dtype)


def _average_pool(
    x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **sliding: Any
) -> Tensor:
    found = window(x.shape[2:], kernel_shape, **sliding)

    def pool(y: Tensor, margin: int) -> Tensor:
        y = pad(pad(y, found.margins, margin), found.overhang)
        return _for_rank("avg_pool", x)(y, kernel_shape, found.strides)

    return pool(x, 0) / pool(torch.ones_like(x[:1, :1]), count_include_pad)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor,
    *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0,
) -> Tensor:  # fmt: skip
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[2:], eps=epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon) * scale
    return y if bias is None else y + bias


def _for_rank(name: str, x: Tensor) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


# Arithmetic.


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
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to: x.to(getattr(torch, to)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": torch.ceil,
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Cos": torch.cos,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": _expand,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Floor": torch.floor,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "IsInf": _is_inf,
    "IsNaN": torch.isnan,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": torch.matmul,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "MaxPool": _max_pool,
    "Mean": lambda *xs: reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": functional.mish,
    "Mod": lambda x, y, *, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "OneHot": _one_hot,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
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
    "Reshape": _reshape,
    "Round": torch.round,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Selu": _selu,
    "Shape": lambda x, *, start=0, end=None: _sizes(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Size": lambda x: _sizes(x.numel()),
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes in (None, []) else x.squeeze(axes),
    "Sub": torch.sub,
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, k=None, *, upper=1: (x.triu if upper else x.tril)(single(k or 0)),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
_cells = Cells(OPERATORS, torch.zeros_like)
OPERATORS |= {"GRU": _cells.gru, "LSTM": _cells.lstm, "RNN": _cells.rnn}
