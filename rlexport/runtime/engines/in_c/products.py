"""Matrix products, convolutions and pools as loops."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.geometry import Margins, Window, transposed_window, window
from rlexport.runtime.engines.in_c.functions import Tensor, elementwise, memory_order, strided, typed
from rlexport.runtime.engines.in_c.syntax import TYPES, Loops, total

# How many of a layer's outputs are summed side by side: eight registers of AVX2.
_BLOCK = 64
# How many partial sums each output of a narrow layer has.
_LANES = 16


def reduced(statement: str, start: Any, axes: Sequence[int], *tensors: Tensor) -> Tensor:
    """Run a statement such as `{0} += {1};` over these axes of the tensors. The result keeps the axes."""
    first = tensors[0]
    shape = list(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    for axis in axes:
        shape[axis] = 1
    order = memory_order(first) if len(tensors) == 1 else None
    result = first.function.full(shape, start, first.dtype, order)
    first.function.loop(typed(statement, first.dtype), result, *tensors)
    return result


def largest(x: Tensor, axes: Sequence[int], which: str = "max") -> Tensor:
    """Return the largest numbers along the axes, or for "min" the smallest."""
    axes = [axis % x.ndim for axis in axes]
    first = x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
    return reduced(f"{{0}} = {which}_@({{0}}, {{1}});", first, axes, x)


def _sum_of_products(axes: Sequence[int], *tensors: Tensor) -> Tensor:
    product = " * ".join(f"{{{at + 1}}}" for at in range(len(tensors)))
    return reduced(f"{{0}} += {product};", 0, axes, *tensors).moved(np.squeeze, tuple(axes))


def _narrow_dense(x: Tensor, kernel: Array, bias: Array | None) -> Tensor:
    """Return a layer with too few outputs to fill a register, where one sum each would make every addition wait."""
    weights = x.function.constant(kernel.reshape(-1, _LANES, kernel.shape[1]).swapaxes(1, 2))
    parts = _sum_of_products([-3], x.moved(np.reshape, (*x.shape[:-1], -1, 1, _LANES)), weights)
    y = _sum_of_products([-1], parts)
    return y if bias is None else y + x.function.constant(bias, x.dtype)


def _dense(x: Tensor, kernel: Array, bias: Array | None) -> Tensor:
    """Return the sums over x's last axes, which are the kernel's first ones.

    The kernel is stored in the order in which it is read, and each output has a sum of its own. So the inner loop
    vectorises without a change in the order of any addition, which only fast-math would allow.
    """
    function, (x, strides), kind = x.function, strided(x), TYPES[x.dtype.name]
    *inner, width = kernel.shape
    split = x.ndim - len(inner)
    if x.shape[split:] != tuple(inner):
        raise ValueError(f"the shapes {x.shape} and {kernel.shape} do not fit")
    if len(inner) == 1 and inner[0] % _LANES == 0 and inner[0] >= 4 * _LANES and 0 < width < _LANES // 2:
        return _narrow_dense(x, kernel, bias)
    y, y_strides = strided(function.empty((*x.shape[:split], width), x.dtype))
    offsets = function.constant(np.broadcast_to(0 if bias is None else bias, width), x.dtype).buffer
    whole = width - width % _BLOCK
    for begin, end, count in ((0, whole, _BLOCK), (whole, width, width - whole)):
        if begin == end:
            continue
        blocks = np.moveaxis(kernel[..., begin:end].reshape(*inner, -1, count), -2, 0)
        weights, (block_stride, *weight_strides, _) = strided(function.constant(blocks))
        rows = Loops(
            (len(blocks), *x.shape[:split]),
            [
                [0, *strides[:split]],
                [count, *y_strides[:-1]],
                [block_stride] + [0] * split,
                [count] + [0] * split,
            ],
        )
        terms = Loops(inner, [strides[split:], weight_strides], "k")
        x_at, y_at, weights_at, bias_at = rows.indices
        each = f"for (long j = 0; j < {count}; j++)"
        start = "0" if bias is None else f"{offsets.name}[{total(begin, bias_at, 'j')}]"
        term = (
            f"const {kind} x = {x.buffer.name}[{total(x.start, x_at, terms.indices[0])}];\n"
            f"{each} sums[j] += x * {weights.buffer.name}[{total(weights_at, terms.indices[1], 'j')}];"
        )
        body = (
            f"{kind} sums[{count}];\n{each} sums[j] = {start};\n{terms.around(term)}\n"
            f"{each} {y.buffer.name}[{total(begin, y_at, 'j')}] = sums[j];"
        )
        used = [x.buffer, weights.buffer] if bias is None else [x.buffer, weights.buffer, offsets]
        function.add(rows.around(body), [y.buffer], used)
    return y


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 2 and a.size and b.size and (kernel := b.values) is not None:
        return _dense(a, kernel, None)
    if b.ndim == 1:
        return _sum_of_products([-1], a, b)
    return _sum_of_products([-2], a[..., None], b if a.ndim == 1 else b[..., None, :, :])


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None,
    *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:  # fmt: skip
    a, b = a.moved(np.transpose) if transA else a, b.moved(np.transpose) if transB else b
    kernel, bias = b.values, c.values if c else None
    if alpha == beta == 1 and kernel is not None and bias is not None and bias.shape[:-1] in ((), (1,)):
        return _dense(a, kernel, bias.ravel())
    y = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


def einsum(*tensors: Tensor, equation: str) -> Tensor:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, spare = (
        left.split(","),
        "".join(letter for letter in string.ascii_letters if letter not in equation),
    )
    hidden = [tensor.ndim - len(term.replace("...", "")) for term, tensor in zip(terms, tensors, strict=True)]
    dots = spare[: max(hidden)]
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    terms = [
        term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    result = result.replace("...", dots)
    letters = result + "".join(sorted(set("".join(terms)) - set(result)))
    aligned = []
    for term, tensor in zip(terms, tensors, strict=True):
        own = np.einsum(f"{term}->{''.join(letter for letter in letters if letter in term)}", tensor.offsets)
        aligned.append(
            Tensor(tensor.buffer, own)[tuple(slice(None) if one in term else None for one in letters)]
        )
    return _sum_of_products(range(len(result), len(letters)), *aligned)


def padded(x: Tensor, margins: Margins, value: Any = 0, order: Sequence[int] | None = None) -> Tensor:
    """Pad the last axes. A negative margin crops."""
    margins = [(0, 0)] * (x.ndim - len(margins)) + margins
    if any(size > 0 for pair in margins for size in pair):
        inside = [
            slice(max(before, 0), max(before, 0) + size)
            for (before, _), size in zip(margins, x.shape, strict=True)
        ]
        shape = [part.stop + max(after, 0) for part, (_, after) in zip(inside, margins, strict=True)]
        whole = x.function.full(shape, value, x.dtype, order or memory_order(x))
        x.function.loop("{0} = {1};", whole[tuple(inside)], x)
        x = whole
    kept = zip(margins, x.shape, strict=True)
    return x[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in kept)]


def _windows(x: Tensor, kernel_shape: Sequence[int], found: Window) -> Tensor:
    """Return a view with the position's axes in the place of the last ones, followed by the kernel's."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel_shape, found.dilations, strict=True)]
    view = x.moved(sliding_window_view, spans, tuple(range(x.ndim - len(spans), x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*found.strides, *found.dilations)))]


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.moved(np.reshape, (-1, *[1] * (x.ndim - 2)))


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:  # fmt: skip
    found, rank = window(x.shape[2:], w.shape[2:], **sliding), x.ndim - 2
    patches = _windows(padded(x, found.margins, 0, [0, *range(2, x.ndim), 1]), w.shape[2:], found)
    kernel, offsets = w.values, bias.values if bias else None
    if group == 1 and kernel is not None and (bias is None or offsets is not None):
        y = _dense(patches.moved(np.moveaxis, 1, -1), np.moveaxis(kernel, (1, 0), (-2, -1)), offsets)
        return y.moved(np.moveaxis, -1, 1)
    # The axes are the batch, the group, its outputs, its inputs, the position and the kernel.
    patches = patches.moved(np.reshape, (x.shape[0], group, 1, -1, *patches.shape[2:]))
    w = w.moved(np.reshape, (group, -1, w.shape[1], *[1] * rank, *w.shape[2:]))
    y = _sum_of_products([3, *range(-rank, 0)], patches, w)
    y = y.moved(np.reshape, (x.shape[0], -1, *y.shape[3:]))
    return y if bias is None else y + per_channel(bias, y)


def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **sliding: Any
) -> Tensor:  # fmt: skip
    found, ones = transposed_window(x.shape[2:], w.shape[2:], **sliding), [1] * (x.ndim - 2)
    each = zip(x.shape[2:], found.strides, w.shape[2:], found.dilations, strict=True)
    sizes = [(size - 1) * stride + (length - 1) * dilation + 1 for size, stride, length, dilation in each]
    # The axes are the batch, the group, its inputs, its outputs, the position and the kernel.
    y = x.function.full((x.shape[0], group, 1, w.shape[1], *sizes), 0, x.dtype)
    x.function.loop(
        "{0} += {1} * {2};",
        _windows(y, w.shape[2:], found),
        x.moved(np.reshape, (x.shape[0], group, -1, 1, *x.shape[2:], *ones)),
        w.moved(np.reshape, (group, -1, w.shape[1], *ones, *w.shape[2:])),
    )
    y = padded(y.moved(np.reshape, (x.shape[0], -1, *sizes)), found.margins)
    return y if bias is None else y + per_channel(bias, y)


def max_pool(x: Tensor, *, kernel_shape: list[int], storage_order: int = 0, **sliding: Any) -> Tensor:
    found, axes = window(x.shape[2:], kernel_shape, **sliding), tuple(range(-len(kernel_shape), 0))
    least = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    x = padded(padded(x, found.margins, least), found.overhang, least)
    return largest(_windows(x, kernel_shape, found), axes).moved(np.squeeze, axes)


def average_pool(x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **sliding: Any) -> Tensor:
    found, axes = window(x.shape[2:], kernel_shape, **sliding), tuple(range(-len(kernel_shape), 0))
    counted = np.pad(np.ones(x.shape[2:]), found.margins, constant_values=count_include_pad)
    counts = _windows(x.function.constant(np.pad(counted, found.overhang)), kernel_shape, found).values
    patches = _windows(padded(padded(x, found.margins), found.overhang), kernel_shape, found)
    return elementwise("{0} / {1}", _sum_of_products(axes, patches), np.sum(np.asarray(counts), axes))
