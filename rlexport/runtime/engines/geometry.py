"""The arithmetic of ONNX's paddings, windows and axes, which no framework does quite the same way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Margins = list[tuple[int, int]]  # Before and after, for each axis.


class Window(NamedTuple):
    """How a kernel slides over the axes after batch and channel."""

    strides: list[int]
    dilations: list[int]
    margins: Margins
    overhang: Margins  # What `ceil_mode` adds. It never counts towards an average.


def window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Window:
    count = len(kernel_shape)
    found = Window(list(strides or [1] * count), list(dilations or [1] * count), pairs(pads, count), [])
    for axis, size in enumerate(sizes):
        stride, span = found.strides[axis], (kernel_shape[axis] - 1) * found.dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            found.margins[axis] = _halves(total, auto_pad)
        extra = 0
        if ceil_mode:
            before, after = found.margins[axis]
            last = math.ceil((before + size + after - span) / stride) * stride
            if last < before + size:  # A window may not start in the padding.
                extra = last + span - (before + size + after)
        found.overhang.append((0, extra))
    return found


def transposed_window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Window:
    """Return the window of a transposed convolution.

    Its margins go around the unpadded result, and are negative where they crop it.
    """
    count = len(kernel_shape)
    found = Window(list(strides or [1] * count), list(dilations or [1] * count), [], [])
    for axis, (before, after) in enumerate(pairs(pads, count)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            size, stride = sizes[axis], found.strides[axis]
            full = (size - 1) * stride + (kernel_shape[axis] - 1) * found.dilations[axis] + 1 + extra
            excess = full - (output_shape[axis - count] if output_shape else min(full, size * stride))
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        found.margins.append((-before, extra - after))
    return found


def pairs(pads: Sequence[int] | None, rank: int, axes: Sequence[int] | None = None) -> Margins:
    """Return each axis's margins from ONNX's form: all the beginnings, then all the ends."""
    margins = [(0, 0)] * rank
    if pads:
        for at, axis in enumerate(range(rank) if axes is None else axes):
            margins[axis] = pads[at], pads[at + len(pads) // 2]
    return margins


def split_sizes(size: int, count: int) -> list[int]:
    """Return the sizes of equal parts, of which the last may be smaller."""
    part = math.ceil(size / count)
    return [part] * (count - 1) + [size - part * (count - 1)]


def single(value: float | list[float]) -> int:
    """Return a number that ONNX allows as a scalar or as a list of one."""
    return int(value[0] if isinstance(value, list) else value)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)
