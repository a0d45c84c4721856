"""The operators that are network layers, in torch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlexport.runtime.engines.geometry import transposed_window, window
from rlexport.runtime.engines.on_torch.shaping import pad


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


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MaxPool": _max_pool,
}
