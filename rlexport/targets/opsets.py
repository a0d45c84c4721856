"""Rewriting a graph for runtimes older than our opset. ONNX's version converter can't step down from 18."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from rlexport.errors import Error
from rlexport.formats.graph_check import OPERATORS, OPSET
from rlexport.runtime.engines.editing import Editor
from rlexport.runtime.engines.geometry import pairs, split_sizes

OLDEST_OPSET = 15


def lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite a model that holds its own weights for an older opset, in place."""
    if opset == OPSET:
        return
    graph, rewriter = model.graph, _Rewriter(model, opset)
    for node in list(graph):
        rewriter.rewrite(node)
    # Runtimes warn of what nothing uses, such as axes that have become attributes.
    constants = [node.outputs[0] for node in graph if node.op_type == "Constant"]
    for value in constants:
        if not (value.uses() or value.is_graph_output()):
            graph.remove(value.producer() or [])
    graph.opset_imports[""] = opset


class _Rewriter:
    def __init__(self, model: ir.Model, opset: int) -> None:
        self._editor, self._opset = Editor(model), opset
        self._rules: dict[str, Callable[[ir.Node], None]] = {
            **{op: self._reduce for op in OPERATORS if op.startswith("Reduce") and op != "ReduceSum"},
            **dict.fromkeys(("ScatterElements", "ScatterND"), self._scatter),
            "Gemm": self._gemm,
            "Mish": self._mish,
            "Pad": self._pad,
            "Split": self._split,
        }
        if opset < 17:
            self._rules["LayerNormalization"] = self._layer_norm

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type in self._rules:
            self._node = node
            self._editor.before(node)
            self._rules[node.op_type](node)

    def _reduce(self, node: ir.Node) -> None:
        axes = self._value(_input(node, 1))
        if _take(node, "noop_with_empty_axes") and not axes:
            raise self._refusal("with noop_with_empty_axes")
        if axes:
            node.attributes.add(ir.AttrInt64s("axes", axes))
        node.resize_inputs(1)

    def _scatter(self, node: ir.Node) -> None:
        reduction = node.attributes.get_string("reduction", "none")
        if reduction == "none":
            _take(node, "reduction")
        elif reduction in ("max", "min") or self._opset < 16:
            raise self._refusal("with this reduction")

    def _gemm(self, node: ir.Node) -> None:
        """Add a bias of zero. ONNX Runtime 1.10 fuses a Gemm with its activation, and then needs one."""
        kernel = node.inputs[1]
        if _input(node, 2) is None and kernel and kernel.const_value:
            _set_input(node, 2, self._editor.constant(np.zeros(1, kernel.const_value.dtype.numpy())))

    def _mish(self, node: ir.Node) -> None:
        node.op_type = "Mul"
        _set_input(node, 1, self._editor.add("Tanh", self._editor.add("Softplus", node.inputs[0])))

    def _pad(self, node: ir.Node) -> None:
        if axes := self._value(_input(node, 3)):
            margins = pairs(self._value(node.inputs[1]), len(self._shape()), axes)
            _set_input(node, 1, self._editor.constant(np.array(margins, np.int64).T.ravel()))
        node.resize_inputs(3 if _input(node, 2) else 2)

    def _split(self, node: ir.Node) -> None:
        """Give the sizes. Without them the older Split makes equal parts, and fails where it can't."""
        count, axis = _take(node, "num_outputs"), node.attributes.get_int("axis", 0)
        if count and (shape := self._editor.shape(self._node.inputs[0])) and (size := shape[axis]):
            _set_input(node, 1, self._editor.constant(np.array(split_sizes(size, count), np.int64)))

    def _layer_norm(self, node: ir.Node) -> None:
        add = self._editor.add
        x, scale, bias = (_input(node, at) for at in range(3))
        axis, epsilon = node.attributes.get_int("axis", -1), node.attributes.get_float("epsilon", 1e-5)
        axes = list(range(axis, 0 if axis < 0 else len(self._shape())))
        centered = add("Sub", x, add("ReduceMean", x, axes=axes))
        variance = add("ReduceMean", add("Mul", centered, centered), axes=axes)
        spread = add("Sqrt", add("Add", variance, self._editor.constant(np.float32(epsilon))))
        y = add("Mul", add("Div", centered, spread), scale)
        self._editor.replace(node, add("Add", y, bias) if bias else add("Identity", y))

    def _value(self, value: ir.Value | None) -> list[int]:
        if value is None:
            return []
        if (array := self._editor.array(value)) is None:
            raise self._refusal("with computed axes")
        return list(array.ravel().tolist())

    def _shape(self) -> list[int | None]:
        if (shape := self._editor.shape(self._node.inputs[0])) is None:
            raise self._refusal("on a tensor of unknown rank")
        return shape

    def _refusal(self, how: str) -> Error:
        return Error(
            "unsupported",
            f"This policy uses {self._node.op_type} {how}, which opset {self._opset} lacks. Leave --opset off.",
        )


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(index + 1, len(node.inputs)))
    node.replace_input_with(index, value)


def _take(node: ir.Node, attribute: str) -> Any:
    """Remove an attribute, and return its value or None."""
    found = node.attributes.pop(attribute, None)
    return None if found is None else found.value
