"""What torch's ONNX exporter lacks or gets wrong, written with operations that it gets right.

These stand in for torch's own only during the export. The answers that the trace is checked against are the
untouched model's.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import accumulate
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

_IS_OLD = int(torch.__version__.partition(".")[0]) < 2
_BOUNDS_EACH_NORM = bool(
    torch.cosine_similarity(torch.full((1, 1), 0.1), torch.full((1, 1), 0.1), 1, 0.1) > 0.5
)
_DIVISION_FLOORS = bool(torch.tensor(-1) // 2 == -1)  # Before torch 1.13, `//` rounds towards zero.
_Function = Callable[..., Any]


class Ranked(NamedTuple):
    """What `sort` and `topk` return."""

    values: Any
    indices: Any


@contextmanager
def exporter_gaps_filled(run_model: Callable[[], Any]) -> Iterator[None]:
    # It imports the onnx package only to look for custom functions, and an old environment may lack that.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.onnx") and "_add_onnxscript_fn" in vars(module):
            vars(module)["_add_onnxscript_fn"] = lambda proto, *_: proto
    with ExitStack() as stack:
        _leave_attention_fast_path(stack, run_model)
        _replace_functions(stack)
        yield


def _leave_attention_fast_path(stack: ExitStack, run_model: Callable[[], Any]) -> None:
    """Keep attention off its fused kernels, which can't be exported, and keep the one answer that they change."""
    for encoder in _encoders_that_drop_padding(run_model):
        stack.enter_context(mock.patch.object(encoder, "forward", partial(_encode_without_padding, encoder)))
    # The layers leave the fast path if this is true. Only newer releases have a switch for it.
    if hasattr(torch, "_native_multi_head_attention"):
        stack.enter_context(mock.patch.object(torch.overrides, "has_torch_function", lambda _: True))


def _encoders_that_drop_padding(run_model: Callable[[], Any]) -> set[Any]:
    """Return the TransformerEncoders that make a nested tensor of their input, given a mask that allows it."""
    found: set[Any] = set()
    if _IS_OLD:
        return found
    forward, nest, running = nn.TransformerEncoder.forward, torch._nested_tensor_from_mask, []

    def try_encoder(
        encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *rest: Any, **options: Any
    ) -> Any:
        if src_key_padding_mask is not None:
            running.append(encoder)
            forward(encoder, src, mask, torch.zeros_like(src_key_padding_mask), *rest, **options)
        return forward(encoder, src, mask, src_key_padding_mask, *rest, **options)

    def note_nesting(*arguments: Any, **options: Any) -> Any:
        found.update(running[-1:])
        return nest(*arguments, **options)

    with mock.patch.object(nn.TransformerEncoder, "forward", try_encoder):  # noqa: SIM117
        with mock.patch.object(torch, "_nested_tensor_from_mask", note_nesting):
            run_model()
    return {encoder for encoder in found if type(encoder).forward is forward}


def _encode_without_padding(
    encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *rest: Any, **options: Any
) -> Any:
    """Encode as the fast path does: where all padding is at the end, it is zero before the last norm."""
    norm, encoder.norm = encoder.norm, None
    try:
        output = type(encoder).forward(encoder, src, mask, src_key_padding_mask, *rest, **options)
    finally:
        encoder.norm = norm
    if src_key_padding_mask is not None and mask is None:
        padded = (src_key_padding_mask != 0).float()
        gaps = (padded[:, :-1] * (1 - padded[:, 1:])).sum(1, keepdim=True)
        output = output.masked_fill(((padded > 0) & (gaps == 0)).unsqueeze(-1), 0)
    return output if norm is None else norm(output)


def _replace_functions(stack: ExitStack) -> None:
    """Replace functions and methods with their stand-ins, also where the code keeps one under a name of its own."""
    owners = [torch, torch.Tensor, getattr(torch, "special", None)]
    tables: list[tuple[list[Any], dict[str, _Function]]] = [
        (owners, _FUNCTIONS),
        ([functional], _LAYER_FUNCTIONS),
        (owners, _OLD_FUNCTIONS if _IS_OLD else {}),
    ]
    replaced = {}
    for places, table in tables:
        for name, stand_in in table.items():
            for owner in [place for place in places if hasattr(place, name)]:
                replaced[getattr(owner, name)] = stand_in
                stack.enter_context(mock.patch.object(owner, name, _as_method(stand_in)))
            if places is owners and name not in _NOT_COPIED and hasattr(torch.Tensor, name + "_"):
                stack.enter_context(mock.patch.object(torch.Tensor, name + "_", _in_place(stand_in)))
    if _IS_OLD:
        return
    stack.enter_context(
        mock.patch.object(torch.Tensor, "squeeze_", _as_method(partial(_squeeze, torch.Tensor.squeeze_)))
    )
    stack.enter_context(mock.patch.object(torch.Tensor, "mT", property(lambda x: x.transpose(-2, -1))))

    class Replacing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            return replaced.get(function, function)(*arguments, **(options or {}))

    stack.enter_context(Replacing())


def _as_method(stand_in: _Function) -> _Function:
    """Return a plain function, since a partial does not bind to its tensor."""
    return lambda *arguments, **options: stand_in(*arguments, **options)


def _in_place(stand_in: _Function) -> _Function:
    return lambda tensor, *arguments, **options: tensor.copy_(stand_in(tensor, *arguments, **options))


# The stand-ins' parameters have torch's names, since callers may use them.


def _real(tensor: Any) -> Any:
    return tensor if tensor.is_floating_point() else tensor.float()


class _OnnxFunction(torch.autograd.Function):  # type: ignore[misc]
    """A function that ONNX has and the exporter does not know. `graph/passes.py` rewrites it."""

    @staticmethod
    def forward(context: Any, tensor: Any, name: str) -> Any:
        return _PLAIN[name](tensor)

    @staticmethod
    def symbolic(graph: Any, tensor: Any, name: str) -> Any:
        return graph.op(name.capitalize(), tensor)


def _by_onnx(name: str, input: Any) -> Any:
    return _OnnxFunction.apply(_real(input), name)


def _atan2(input: Any, other: Any) -> Any:
    """Return the angle in every quadrant and on every axis. A zero's sign counts, and its reciprocal shows it."""
    y, x = _real(input), _real(other)
    height, width = y.abs(), x.abs()
    angle = torch.where(height == width, height.sign(), height / width).atan()
    angle = torch.where((x < 0) | (1 / x < 0), math.pi - angle, angle)
    return torch.where((y < 0) | (1 / y < 0), -angle, angle)


def _hypot(input: Any, other: Any) -> Any:
    first, second = input.abs(), other.abs()
    larger, smaller = torch.max(first, second), torch.min(first, second)
    ratio = torch.where(larger == smaller, larger.sign(), smaller / larger)
    return larger * (1 + ratio * ratio).sqrt()


def _logaddexp(input: Any, other: Any) -> Any:
    gap = (input - other).abs().masked_fill(input == other, 0)  # Equal infinities have no difference.
    return torch.max(input, other) + (-gap).exp().log1p()


def _trunc(input: Any) -> Any:
    return torch.where(input < 0, input.ceil(), input.floor()) if input.is_floating_point() else input


def _divide_down(input: Any, other: Any) -> tuple[Any, Any]:
    """Return the floored quotient and the remainder, from `fmod` as torch has them.

    The exporter's `//` rounds towards zero, and its other forms floor a rounded quotient: 1 / 0.1 is 10, not 9.
    """
    kind = torch.result_type(input, other)
    x, y = (
        item.to(kind) if torch.is_tensor(item) else torch.tensor(item, dtype=kind) for item in (input, other)
    )
    if not kind.is_floating_point:
        return _DIV(x, y, rounding_mode="floor"), _REMAINDER(x, y)
    rest = torch.fmod(x, y)
    is_over = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = torch.where(y == 0, _DIV(x, y), _DIV(x - rest, y).round() - is_over.to(kind))
    return quotient, torch.where(is_over, rest + y, rest)


def _is_size(value: Any) -> bool:
    """Return whether a value may be an axis's size, which is a tensor while it is traced."""
    if not torch.is_tensor(value):
        return isinstance(value, int) and value >= 0
    return value.dim() == 0 and value.dtype == torch.int64 and bool(value >= 0)


def _floor_divide(input: Any, other: Any) -> Any:
    """Divide, and leave sizes to the exporter, which must know some of them as constants."""
    if _is_size(input) and _is_size(other):
        return _FLOOR_DIVIDE(input, other)
    return _divide_down(input, other)[0]


def _remainder(input: Any, other: Any) -> Any:
    is_real = torch.result_type(input, other).is_floating_point
    return _divide_down(input, other)[1] if is_real else _REMAINDER(input, other)


def _div(input: Any, other: Any, **options: Any) -> Any:
    is_floored = options.get("rounding_mode") == "floor" and torch.result_type(input, other).is_floating_point
    return _divide_down(input, other)[0] if is_floored else _DIV(input, other, **options)


def _diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    size = int(input.shape[-1])
    steps = torch.arange(size + abs(offset))
    is_diagonal = steps[None] - steps[:, None] == offset
    by_row = input.index_select(input.dim() - 1, (steps + min(offset, 0)).clamp(0, size - 1)).unsqueeze(-1)
    return _movedim(torch.where(is_diagonal, by_row, torch.zeros_like(by_row)), (-2, -1), (dim1, dim2))


def _sort(*arguments: Any, stable: bool = False, **options: Any) -> Ranked:
    """Sort without the word `stable`, which the exporter does not know. What it writes is always stable."""
    return Ranked(*_SORT(*arguments, **options))


def _squeeze(plain: _Function, input: Any, *axes: Any, **options: Any) -> Any:
    """Squeeze several axes one at a time, from the last."""
    given = options.get("dim", axes[0] if len(axes) == 1 else axes)
    if not (axes or options) or not isinstance(given, (tuple, list)):
        return plain(input, *axes, **options)
    for axis in sorted((axis % max(input.dim(), 1) for axis in given), reverse=True):
        input = plain(input, axis)
    return input


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: Any = None) -> Any:
    """Return the distances. The exporter's drops an axis unless `p` is 2."""
    gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p == 0:
        return gaps.sign().sum(-1)
    return gaps.max(-1)[0] if p == math.inf else gaps.pow(p).sum(-1).pow(1 / p)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    """Return the cosine. The exporter's bounds the product of the norms by `eps`, as only old releases do."""
    x1, x2 = x1 + torch.zeros_like(x2), x2 + torch.zeros_like(x1)
    first, second = ((x * x).sum(dim).sqrt() for x in (x1, x2))
    if _BOUNDS_EACH_NORM:
        return (x1 * x2).sum(dim) / first.clamp(min=eps) / second.clamp(min=eps)
    return (x1 * x2).sum(dim) / (first * second).clamp(min=eps)


def _cumprod(input: Any, dim: int, dtype: Any = None) -> Any:
    factors = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    slices = (factors.select(dim, at) for at in range(int(input.shape[dim])))
    return torch.stack(list(accumulate(slices, torch.mul)), dim)


def _diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    result = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        length = result.shape[dim] - 1
        later, earlier = result.narrow(dim, 1, length), result.narrow(dim, 0, length)
        result = later ^ earlier if result.dtype == torch.bool else later - earlier
    return result


def _take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return input.reshape(-1)[indices.reshape(-1)]
    spread = torch.zeros_like(input.narrow(dim, 0, 1), dtype=torch.int64) + torch.zeros_like(
        indices.narrow(dim, 0, 1)
    )
    return input.expand_as(torch.zeros_like(input, dtype=torch.int64) + spread).gather(dim, indices + spread)


def _nanmean(input: Any, *arguments: Any, **options: Any) -> Any:
    """Return a mean that old exporters can trace. A dueling head centres its advantages with `nanmean`."""
    counts = ~torch.isnan(input)
    total = torch.where(counts, input, torch.zeros_like(input)).sum(*arguments, **options)
    return total / counts.to(input.dtype).sum(*arguments, **options)


def _adaptive_pool(
    pool: _Function, axes: int, input: Any, output_size: Any, return_indices: bool = False
) -> Any:
    """Pool one axis at a time. The exporter needs sizes that it often doesn't know, and windows that are all alike."""
    if return_indices:
        raise NotImplementedError("adaptive pooling can't return its indices")
    counts = output_size if isinstance(output_size, (tuple, list)) else [output_size] * axes
    for axis, count in enumerate(counts, input.dim() - axes):
        size = int(input.shape[axis])
        if count is not None and int(count) != size:
            windows = [
                (at * size // int(count), math.ceil((at + 1) * size / int(count))) for at in range(count)
            ]
            input = torch.cat(
                [pool(input.narrow(axis, start, end - start), axis) for start, end in windows], axis
            )
    return input


def _mean(tensor: Any, axis: int) -> Any:
    return tensor.mean(axis, keepdim=True)


def _largest(tensor: Any, axis: int) -> Any:
    return tensor.max(axis, keepdim=True)[0]


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    square = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    result = input / (square + (torch.finfo(input.dtype).eps if eps is None else eps)).sqrt()
    return result if weight is None else result * weight


def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    products = (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(input1.dim() - 1)
    return functional.linear(products, weight.flatten(1), bias)


def _broadcast(*tensors: Any) -> tuple[Any, ...]:
    """Broadcast tensors by arithmetic.

    Every distribution broadcasts its parameters, with an operator that old exporters lack.
    """
    whole = sum(torch.zeros_like(item, dtype=torch.float32) for item in tensors)
    return tuple(item.expand_as(whole) for item in tensors)


def _concatenate(plain: _Function, tensors: Any, *arguments: Any, **options: Any) -> Any:
    """Concatenate tensors after casting them to one type.

    Old exporters forget that torch promotes the parts to one type, as it does a one-hot action.
    """
    common = reduce(torch.promote_types, (item.dtype for item in tensors))
    return plain([item.to(common) for item in tensors], *arguments, **options)


def _axes(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (tuple, list)) else [given]


def _movedim(input: Any, source: Any, destination: Any) -> Any:
    rank = input.dim()
    moved = {to % rank: axis % rank for axis, to in zip(_axes(source), _axes(destination))}
    others = (axis for axis in range(rank) if axis not in moved.values())
    return input.permute([moved[to] if to in moved else next(others) for to in range(rank)])


def _roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return _roll(input.reshape(-1), shifts, 0).reshape_as(input)
    for shift, axis in zip(_axes(shifts), _axes(dims)):
        size = int(input.shape[axis])
        input = input.index_select(axis % input.dim(), (torch.arange(size) - shift) % size)
    return input


def _unflatten(input: Any, dim: int, sizes: Any) -> Any:
    axis = dim % input.dim()
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


_PLAIN: dict[str, Any] = {
    name: getattr(torch, name, None) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")
}
_DIV, _FLOOR_DIVIDE, _REMAINDER, _SORT = torch.div, torch.floor_divide, torch.remainder, torch.sort
_NOT_COPIED = ("squeeze", "div", "divide")  # Their in-place forms are not a copy of the stand-in's result.
_DIVISIONS: dict[str, _Function] = {
    **dict.fromkeys(("div", "divide"), _div),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    "__ifloordiv__": _in_place(_floor_divide),
    "__imod__": _in_place(_remainder),
}
# Of torch, torch.special and tensors, wherever this release has them.
_FUNCTIONS: dict[str, _Function] = {
    **{name: partial(_by_onnx, name) for name in _PLAIN},
    **{f"arc{name[1:]}": partial(_by_onnx, name) for name in ("asinh", "acosh", "atanh")},
    **(_DIVISIONS if _DIVISION_FLOORS else {}),
    "argsort": lambda *arguments, **options: _sort(*arguments, **options).indices,
    "atan2": _atan2,
    "arctan2": _atan2,
    "cdist": _cdist,
    "cosine_similarity": _cosine_similarity,
    "cumprod": _cumprod,
    "deg2rad": lambda input: _real(input) * (math.pi / 180),
    "diag_embed": _diag_embed,
    "diff": _diff,
    "erfc": lambda input: 1 - _real(input).erf(),
    "exp2": lambda input: 2.0 ** _real(input),
    "expm1": lambda input: (_real(input) / 2).tanh() * (_real(input).exp() + 1),  # Nothing cancels near 0.
    "frac": lambda input: input - _trunc(input),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "nanmean": _nanmean,
    "rad2deg": lambda input: _real(input) * (180 / math.pi),
    "sort": _sort,
    "squeeze": partial(_squeeze, torch.squeeze),
    "take_along_dim": _take_along_dim,
    "trunc": _trunc,
}
# Of torch.nn.functional.
_LAYER_FUNCTIONS: dict[str, _Function] = {
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, _mean, axes) for axes in (1, 2, 3)},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive_pool, _largest, axes) for axes in (1, 2, 3)},
    "bilinear": _bilinear,
    "cosine_similarity": _cosine_similarity,
    "logsigmoid": lambda input: -functional.softplus(-input),  # The exporter's is -inf far below 0.
    "rms_norm": _rms_norm,
}
# What only the exporters before torch 2 lack.
_OLD_FUNCTIONS: dict[str, _Function] = {
    "broadcast_tensors": _broadcast,
    "cat": partial(_concatenate, torch.cat),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "log10": lambda input: _real(input).log() / math.log(10),
    "maximum": lambda input, other: torch.max(input, other),
    "minimum": lambda input, other: torch.min(input, other),
    "moveaxis": _movedim,
    "movedim": _movedim,
    "roll": _roll,
    "unflatten": _unflatten,
}
