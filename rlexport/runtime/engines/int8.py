"""Dense layers in 8-bit integers, for ONNX Runtime on the CPU."""

import numpy as np
import onnx_ir as ir

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.editing import Editor

_LEAST_WIDTH = 64  # A narrower layer, such as a head, gains nothing and loses the most.
# Without VNNI, x86 adds two products in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_DOMAIN = "com.microsoft"


def quantize_dense_layers(editor: Editor) -> None:
    """Rewrite each wide dense layer, but those that read the observation, whose numbers may differ widely in scale."""
    raw = {value for value in editor.graph.inputs if str(value.name).startswith("observation")}
    for node in list(editor.graph):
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
            y = _product(
                editor.before(node), node.inputs[0], kernel.T if given.get_int("transB", 0) else kernel
            )
            bias = node.inputs[2] if len(node.inputs) > 2 else None
            editor.replace(node, y if bias is None else editor.add("Add", y, bias))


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
