"""Convolutions with a large kernel as products in the frequency domain, for ONNX Runtime on the CPU.

RLlib's default CNN ends in an 11x11 kernel on an 11x11 image. That takes 120 million products directly, of which 43%
are with padding, and 14 million this way. The answers differ only by rounding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.editing import Editor
from rlexport.runtime.engines.geometry import window

_LEAST_PRODUCTS = 2**22  # Below this, the added operators cost more than they save.
_LEAST_GAIN = 4  # In the count of products.
_MOST_NUMBERS = 2**23  # In the constants that take one kernel's place.
_CONTINUOUS = frozenset(
    """
    Add AveragePool BatchNormalization Concat Conv Elu Flatten GlobalAveragePool Identity LeakyRelu MaxPool Mul Relu
    Reshape Sigmoid Squeeze Tanh Transpose
    """.split()  # noqa: SIM905
)


class _Axis(NamedTuple):
    size: int
    kernel: int
    before: int  # Padding.
    after: int

    @property
    def outputs(self) -> int:
        return self.before + self.size + self.after - self.kernel + 1

    @property
    def period(self) -> int:
        """The shortest at which what wraps around falls on padding."""
        return self.size + max(self.before, self.after)


def transform_convolutions(editor: Editor) -> None:
    """Rewrite each plain convolution for which that pays."""
    for node in editor.nodes("Conv"):
        kernel, shape = editor.array(node.inputs[1]), editor.shape(node.inputs[0]) or []
        bias = editor.array(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(())
        settings = {name: item.value for name, item in node.attributes.items() if name != "kernel_shape"}
        if kernel is None or bias is None or kernel.dtype != np.float32 or settings.pop("group", 1) != 1:
            continue
        sizes = [size for size in shape[2:] if size]
        if len(sizes) != kernel.ndim - 2 or not _ends_in_dense_layers(editor, node.outputs[0]):
            continue
        found = window(sizes, kernel.shape[2:], **settings)
        axes = [
            _Axis(size, taps, *pair)
            for size, taps, pair in zip(sizes, kernel.shape[2:], found.margins, strict=True)
        ]
        if {*found.strides, *found.dilations} == {1} and _pays(axes, *kernel.shape[:2]):
            editor.replace(node, _convolved(editor.before(node), node.inputs[0], kernel, bias, axes))


def _ends_in_dense_layers(editor: Editor, value: ir.Value) -> bool:
    """Return whether rounding can't matter on the way.

    A direct convolution gives equal windows exactly equal results. Logits for each cell of a board may tie so, and
    rounding would then choose another action.
    """
    waiting, seen = [value], {value}
    for item in waiting:
        if item.is_graph_output():
            return False
        for node in item.consumers():
            if node.op_type == "Shape" or (
                node.op_type in ("Gemm", "MatMul") and len(editor.shape(item) or []) == 2
            ):
                continue
            if node.op_type not in _CONTINUOUS:
                return False
            waiting += [output for output in node.outputs if output not in seen]
            seen.update(node.outputs)
    return True


def _pays(axes: Sequence[_Axis], filters: int, channels: int) -> bool:
    inputs, outputs, taps, parts = (
        math.prod(getattr(axis, name) for axis in axes) for name in ("size", "outputs", "kernel", "period")
    )
    direct = outputs * taps * channels * filters
    products = parts * (2 * inputs * channels + 2 * channels * filters + outputs * filters)
    numbers = parts * (2 * inputs + channels * filters + outputs)
    return direct >= max(_LEAST_PRODUCTS, _LEAST_GAIN * products) and numbers <= _MOST_NUMBERS


def _convolved(
    editor: Editor, x: ir.Value | None, kernel: Array, bias: Array, axes: Sequence[_Axis]
) -> ir.Value:
    periods, (filters, channels) = np.array([axis.period for axis in axes]), kernel.shape[:2]
    # A real image's spectrum is symmetric, so one of each pair of opposite frequencies stands for both.
    every = np.indices(tuple(periods)).reshape(len(axes), -1).T
    place, opposite = np.arange(len(every)), np.ravel_multi_index((-every % periods).T, periods)
    frequencies, counts = every[place <= opposite], np.where(place == opposite, 1, 2)[place <= opposite]

    def waves(sizes: Sequence[int], shift: Sequence[int] | int = 0) -> Array:
        """Return exp(2 pi i f x), by frequency and position."""
        positions = np.indices(sizes).reshape(len(axes), -1).T - shift
        return np.asarray(np.exp(2j * np.pi * (frequencies / periods) @ positions.T))

    count, outputs = len(frequencies), [axis.outputs for axis in axes]
    forward = waves([axis.size for axis in axes]).conj()
    # One real product with [[re, -im], [im, re]] makes a complex one, and the kernel is stored only once.
    forward = np.stack([forward.real, -forward.imag, forward.imag, forward.real], axis=1)
    taps = waves(kernel.shape[2:], [axis.before for axis in axes])
    by_tap = np.moveaxis(kernel, (1, 0), (-2, -1)).reshape(-1, channels * filters)
    spectrum = np.stack([taps.real, taps.imag], axis=1).reshape(2 * count, -1) @ by_tap
    inverse = waves(outputs) * (counts / periods.prod())[:, None]
    inverse = np.stack([inverse.real, -inverse.imag], axis=1).reshape(2 * count, -1).T

    add, number = editor.add, editor.constant
    y = add("Reshape", x, number([-1, forward.shape[-1]]))
    y = add("Gemm", number(forward.reshape(4 * count, -1), np.float32), y, transB=1)
    y = add("Transpose", add("Reshape", y, number([2 * count, 2, -1, channels])), perm=[0, 2, 1, 3])
    # As products with single rows, for which ONNX Runtime reads the constant in place and does not repack it.
    y = add("Reshape", y, number([count, -1, 1, 2 * channels]))
    y = add("MatMul", y, number(spectrum.reshape(count, 1, 2 * channels, filters), np.float32))
    y = add("MatMul", number(inverse, np.float32), add("Reshape", y, number([2 * count, -1])))
    y = add("Add", add("Reshape", y, number([*outputs, -1, filters])), number(bias, np.float32))
    return add("Transpose", y, perm=[len(axes), len(axes) + 1, *range(len(axes))])
