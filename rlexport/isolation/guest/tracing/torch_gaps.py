"""What torch's ONNX exporter lacks or gets wrong, written with operations that it gets right.

These stand in for torch's own only during the export. The answers that the trace is checked against are the
untouched model's.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from itertools import accumulate, cycle
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
IS_OLD = RELEASE < (2, 0)
_BOUNDS_EACH_NORM = bool(
    torch.cosine_similarity(torch.full((1, 1), 0.1), torch.full((1, 1), 0.1), 1, 0.1) > 0.5
)
_DIVISION_FLOORS = bool(torch.tensor(-1) // 2 == -1)  # Before torch 1.13, `//` rounds towards zero.
_ATTEND: Any = getattr(functional, "scaled_dot_product_attention", None)
# Before torch 2.5, a query whose keys are all masked gives NaN.
_ATTENDS_TO_NOTHING = bool(
    _ATTEND and _ATTEND(*[torch.ones(1, 1, 1)] * 3, torch.full((1, 1), -math.inf)) == 0
)
_IS_FUSED = ContextVar("is_fused", default=False)  # Whether the untouched model takes a fused kernel here.
_Function = Callable[..., Any]


class Ranked(NamedTuple):
    """What `sort`, `topk` and `median` return."""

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
    """Keep attention off its fused kernels, which can't be exported, and keep the answers that they change."""
    encoders = _encoders_that_drop_padding(run_model)
    if _ATTENDS_TO_NOTHING:
        _mark_fused_calls(stack, run_model)
    for encoder in encoders:
        stack.enter_context(mock.patch.object(encoder, "forward", partial(_encode_without_padding, encoder)))
    # The layers leave the fast path if this is true. Only newer releases have a switch for it.
    if hasattr(torch, "_native_multi_head_attention"):
        stack.enter_context(mock.patch.object(torch.overrides, "has_torch_function", lambda _: True))


def _mark_fused_calls(stack: ExitStack, run_model: Callable[[], Any]) -> None:
    """Set `_IS_FUSED` during each call of a MultiheadAttention that the untouched model leaves to a fused kernel.

    Those give NaN where all keys are masked, and a model may count on that, with `nan_to_num`.
    """
    forward = nn.MultiheadAttention.forward
    calls: list[bool] = []

    def note(function: _Function, is_fused: bool, replaces: int, *arguments: Any, **options: Any) -> Any:
        calls[len(calls) - replaces :] = [is_fused]
        return function(*arguments, **options)

    with ExitStack() as noting:
        for owner, name, is_fused, replaces in (
            (nn.MultiheadAttention, "forward", False, 0),
            (torch, "_native_multi_head_attention", True, 1),  # That `forward` calls it.
            (torch, "_transformer_encoder_layer_fwd", True, 0),
        ):
            noted = _as_method(partial(note, getattr(owner, name), is_fused, replaces))
            noting.enter_context(mock.patch.object(owner, name, noted))
        run_model()
    marks = cycle(calls or [False])  # The exporter may run the model more than once.

    def marked(*arguments: Any, **options: Any) -> Any:
        token = _IS_FUSED.set(next(marks))
        try:
            return forward(*arguments, **options)
        finally:
            _IS_FUSED.reset(token)

    stack.enter_context(mock.patch.object(nn.MultiheadAttention, "forward", marked))


def _encoders_that_drop_padding(run_model: Callable[[], Any]) -> set[Any]:
    """Return the TransformerEncoders that make a nested tensor of their input, given a mask that allows it."""
    found: set[Any] = set()
    if IS_OLD:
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
        (owners, _OLD_FUNCTIONS if IS_OLD else {}),
    ]
    replaced = {}
    for places, table in tables:
        for name, stand_in in table.items():
            for owner in [place for place in places if hasattr(place, name)]:
                replaced[getattr(owner, name)] = stand_in
                stack.enter_context(mock.patch.object(owner, name, _as_method(stand_in)))
            if places is owners and name not in _NOT_COPIED and hasattr(torch.Tensor, name + "_"):
                stack.enter_context(mock.patch.object(torch.Tensor, name + "_", _in_place(stand_in)))
    if IS_OLD:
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


def _cut_to(index: Any, src: Any) -> Any:
    """Return the part of `src` that a scatter reads."""
    return src[tuple(slice(size) for size in index.shape)]


def _scatter_add(input: Any, dim: int, index: Any, src: Any) -> Any:
    """Add by comparing each index with each place. Before opset 16, a scatter keeps one of the repeated indices."""
    axis = dim % input.dim()
    places = torch.arange(input.shape[axis]).reshape(-1, *[1] * (input.dim() - axis))
    terms = _cut_to(index, src).unsqueeze(axis)
    sums = torch.where(index.unsqueeze(axis) == places, terms, torch.zeros_like(terms)).sum(axis + 1)
    for other in range(input.dim()):
        if int(sums.shape[other]) != int(input.shape[other]):
            gap = [*sums.shape[:other], input.shape[other] - sums.shape[other], *sums.shape[other + 1 :]]
            sums = torch.cat([sums, sums.new_zeros(gap)], other)
    return input + sums.to(input.dtype)


def _scatter_reduce(
    input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    """Reduce from a start that changes nothing. The exporter knows neither `include_self=False` nor the mean."""
    src = _cut_to(index, src)
    if not include_self:
        neutral = src if reduce in ("amax", "amin") else torch.full_like(src, int(reduce == "prod"))
        input = input.scatter(dim, index, neutral)
    if reduce not in ("sum", "mean"):
        return _SCATTER_REDUCE(input, dim, index, src, reduce)
    total = input.scatter_add(dim, index, src)
    if reduce == "sum":
        return total
    counts = torch.full_like(input, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    return torch.div(total, counts.clamp(min=1), rounding_mode=None if total.is_floating_point() else "floor")


def _along(index: Any, dim: int, source: Any) -> Any:
    """Return the index of whole slices as that of their elements."""
    return index.long().reshape(-1, *[1] * (source.dim() - 1 - dim % source.dim())).expand_as(source)


def _index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return input.scatter_add(dim, _along(index, dim, source), source * alpha)


def _index_reduce(input: Any, dim: int, index: Any, source: Any, reduce: str, **options: Any) -> Any:
    return _scatter_reduce(input, dim, _along(index, dim, source), source, reduce, **options)


def _index_put(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """Add at flat positions. The exporter's keeps one of the repeated indices, which a mask does not have."""
    if not accumulate or any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return _INDEX_PUT(input, indices, values, accumulate)
    flat = input.reshape(-1)
    wrapped = tuple(index.long() % size for index, size in zip(indices, input.shape))
    places = torch.arange(flat.shape[0]).view_as(input)[wrapped]
    return flat.scatter_add(0, places.reshape(-1), values.expand_as(places).reshape(-1)).view_as(input)


def _set_item(tensor: Any, index: Any, value: Any) -> None:
    """Assign. The exporter lines a mask up with the last axes, miscounts axes after a None, and broadcasts badly.

    `torch_aliases.py` carries a write to a view over to its tensor.
    """
    parts = index if isinstance(index, tuple) else (index,)
    is_mask = len(parts) == 1 and getattr(parts[0], "dtype", None) == torch.bool
    if all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        view = tensor[index]
        source = value if torch.is_tensor(value) else torch.tensor(value, dtype=tensor.dtype)
        while source.dim() > view.dim():
            source = source[0]
        view.copy_(source)
    elif is_mask and parts[0].dim() < tensor.dim() and getattr(value, "ndim", 0) == 0:
        tensor.masked_fill_(parts[0][(..., *[None] * (tensor.dim() - parts[0].dim()))], value)
    else:
        _SET_ITEM(tensor, index, value)


def _median(input: Any, dim: int | None = None, keepdim: bool = False, **names: Any) -> Any:
    """Return the lower of the middle values, or the first NaN if there is one."""
    dim = names.get("axis", dim)
    if dim is None:
        return _median(input.reshape(-1), 0).values
    axis = dim % input.dim()
    order = _SORT(input, axis)[1].narrow(axis, (int(input.shape[axis]) - 1) // 2, 1)
    has_nan, first_nan = (input != input).float().max(axis, keepdim=True)
    order = torch.where(has_nan > 0, first_nan, order)
    return Ranked(*(item if keepdim else item.squeeze(axis) for item in (input.gather(axis, order), order)))


def _attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any) -> Any:
    """Attend, with zeros for a query whose keys are all masked. The exporter's softmax gives NaN there."""
    result = _ATTEND(query, key, value, attn_mask, *rest, **options)
    if attn_mask is None or _IS_FUSED.get():
        return result
    is_seen = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return result.masked_fill(~is_seen.any(-1, keepdim=True), 0)


def _clamp(input: Any, min: Any = None, max: Any = None, **options: Any) -> Any:
    """Clamp. The exporter casts the bounds to the tensor's type, where torch makes integers real."""
    bounds = [bound for bound in (min, max) if bound is not None]
    is_real = not IS_OLD and any(torch.result_type(input, bound).is_floating_point for bound in bounds)
    return _CLAMP(_real(input) if is_real else input, min, max, **options)


def _softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    """Return the softplus. The exporter ignores `threshold`, which shows unless it is high."""
    result = _SOFTPLUS(input, beta, threshold)
    return result if threshold >= 20 else torch.where(input * beta > threshold, input, result)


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
_CLAMP, _SOFTPLUS = torch.clamp, functional.softplus
_INDEX_PUT, _SET_ITEM = torch.index_put, torch.Tensor.__setitem__
_SCATTER_REDUCE: Any = getattr(torch, "scatter_reduce", None)
# Their in-place forms need no stand-in, or another.
_NOT_COPIED = ("squeeze", "div", "divide", "clamp", "clip")
_DIVISIONS: dict[str, _Function] = {
    **dict.fromkeys(("div", "divide"), _div),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    "__rshift__": lambda input, other: _floor_divide(input, 2**other),  # The exporter's rounds towards zero.
    "__ifloordiv__": _in_place(_floor_divide),
    "__imod__": _in_place(_remainder),
}
# Of torch, torch.special and tensors, wherever this release has them.
_FUNCTIONS: dict[str, _Function] = {
    **{name: partial(_by_onnx, name) for name in _PLAIN},
    **{f"arc{name[1:]}": partial(_by_onnx, name) for name in ("asinh", "acosh", "atanh")},
    **(_DIVISIONS if _DIVISION_FLOORS else {}),
    # These two need `torch_aliases.py`.
    **({} if IS_OLD else {"__setitem__": _set_item, "index_put": _index_put}),
    "argsort": lambda *arguments, **options: _sort(*arguments, **options).indices,
    "atan2": _atan2,
    "arctan2": _atan2,
    "cdist": _cdist,
    "clamp": _clamp,
    "clip": _clamp,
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
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    "logaddexp": _logaddexp,
    "median": _median,
    "nanmean": _nanmean,
    "rad2deg": lambda input: _real(input) * (180 / math.pi),
    "scatter_reduce": _scatter_reduce,
    "sort": _sort,
    "squeeze": partial(_squeeze, torch.squeeze),
    "take_along_dim": _take_along_dim,
    "trunc": _trunc,
    **({"unflatten": _unflatten} if RELEASE < (2, 1) else {}),
}
# Of torch.nn.functional.
_LAYER_FUNCTIONS: dict[str, _Function] = {
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, _mean, axes) for axes in (1, 2, 3)},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive_pool, _largest, axes) for axes in (1, 2, 3)},
    "bilinear": _bilinear,
    "cosine_similarity": _cosine_similarity,
    "logsigmoid": lambda input: -functional.softplus(-input),  # The exporter's is -inf far below 0.
    "rms_norm": _rms_norm,
    "softplus": _softplus,
    **({"scaled_dot_product_attention": _attend} if _ATTENDS_TO_NOTHING else {}),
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
    "scatter_add": _scatter_add,
}
