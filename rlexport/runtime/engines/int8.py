"""Dense layers in 8-bit integers, for ONNX Runtime on the CPU."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.editing import Editor

_LEAST_WIDTH = 64  # A narrower layer, such as a head, gains nothing and loses the most.
# Without VNNI, x86 adds two products in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_DOMAIN = "com.microsoft"


class _Dense(NamedTuple):
    x: ir.Value | None
    kernel: Array  # Inputs by outputs.
    biases: list[ir.Value]


def quantize_dense_layers(editor: Editor) -> None:
    """Rewrite each wide dense layer, but those that read the observation, whose numbers may differ widely in scale."""
    layers = _wide_layers(editor)
    _join_sums(editor, layers)
    results = {}
    for node, (x, kernel, biases) in layers.items():
        results[node] = _product(editor.before(node), x, kernel)
        for bias in biases:
            results[node] = editor.add("Add", results[node], bias)
    for node, y in results.items():  # Only now, since one layer may read another.
        editor.replace(node, y)


def _wide_layers(editor: Editor) -> dict[ir.Node, _Dense]:
    raw = {value for value in editor.graph.inputs if str(value.name).startswith("observation")}
    layers = {}
    for node in editor.graph:
        if node.op_type not in ("Conv", "Gemm", "MatMul", "Shape") and raw.intersection(node.inputs):
            raw.update(node.outputs)
        if node.op_type not in ("Gemm", "MatMul") or node.inputs[0] in raw:
            continue
        kernel, given = editor.array(node.inputs[1]), node.attributes
        is_plain = given.get_float("alpha", 1) == given.get_float("beta", 1) == 1 and not given.get_int(
            "transA", 0
        )
        if kernel is None or kernel.dtype != np.float32 or kernel.ndim != 2 or not is_plain:
            continue
        if min(kernel.shape) >= _LEAST_WIDTH:
            kernel = kernel.T if given.get_int("transB", 0) else kernel
            layers[node] = _Dense(node.inputs[0], kernel, [bias for bias in node.inputs[2:] if bias])
    return layers


def _join_sums(editor: Editor, layers: dict[ir.Node, _Dense]) -> None:
    """Make one layer of two that are added, as an LSTM's are, which halves the passes over the result."""
    for node in editor.nodes("Add"):
        terms = [y for y in node.inputs if y and len(y.uses()) == 1 and not y.is_graph_output()]
        parts = [part for y in terms if (part := y.producer()) and part in layers]
        shapes = [editor.shape(y) or [] for y in terms]
        if len(parts) != 2 or len(shapes[0]) != 2 or shapes[0] != shapes[1]:
            continue
        if _are_alike(layers[parts[0]].kernel, layers[parts[1]].kernel):
            first, second = map(layers.pop, parts)
            x = editor.before(node).add("Concat", first.x, second.x, axis=1)
            layers[node] = _Dense(
                x, np.concatenate([first.kernel, second.kernel]), first.biases + second.biases
            )


def _are_alike(*kernels: Array) -> bool:
    """Return whether they can share their scales. Rounding then costs at most a few times as much, for any input."""
    sizes = np.array([(np.abs(kernel).max(), np.linalg.norm(kernel)) for kernel in kernels])
    return bool(np.all(sizes.max(axis=0) <= 2 * sizes.min(axis=0)))


def _product(editor: Editor, x: ir.Value | None, kernel: Array) -> ir.Value:
    """Each row has a scale of its own. ONNX's DynamicQuantizeLinear would make it depend on the rest of its batch."""
    add, number = editor.add, editor.constant
    last, one, middle = number([-1]), number(1, np.float32), number(128, np.uint8)
    sizes = add("Abs", x)
    step = add(
        "Add", add("Div", add("ReduceMax", sizes, last), number(127, np.float32)), number(1e-30, np.float32)
    )
    # Rounding would hide a NaN, so the scale carries it on.
    step = add("Add", step, add("Mul", add("ReduceSum", sizes, last), number(0, np.float32)))
    scales = np.abs(kernel).max(axis=0) / _LARGEST_WEIGHT + np.float32(1e-30)
    y = add(
        "MatMulIntegerToFloat",
        add("QuantizeLinear", add("Div", x, step), one, middle),
        number(np.round(kernel / scales), np.int8),
        one,
        number(scales, np.float32),
        middle,
        domain=_DOMAIN,
    )
    return add("Mul", y, step)
