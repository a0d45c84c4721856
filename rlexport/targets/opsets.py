"""Rewriting a graph for runtimes older than our opset. ONNX's version converter can't step down from 18."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlexport.errors import Error
from rlexport.formats.graph_check import OPSET
from rlexport.runtime.engines.geometry import pairs, split_sizes
from rlexport.runtime.engines.program import constant_value, inferred_shapes

OLDEST_OPSET = 15


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """The model holds its own weights."""
    if opset == OPSET:
        return
    rewriter = _Rewriter(model, opset)
    for node in model.graph.node:
        rewriter.rewrite(node)
    del model.graph.node[:]
    model.graph.node.extend(rewriter.nodes)
    # Runtimes warn of what nothing uses, such as axes that have become attributes.
    used = {name for node in model.graph.node for name in node.input} | {
        value.name for value in model.graph.output
    }
    for node in [
        node for node in model.graph.node if node.op_type == "Constant" and node.output[0] not in used
    ]:
        model.graph.node.remove(node)
    model.opset_import[0].version = opset


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._opset, self._shapes = opset, inferred_shapes(model)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._constants = {node.output[0]: node for node in model.graph.node if node.op_type == "Constant"}

    def rewrite(self, node: onnx.NodeProto) -> None:
        op, attributes = node.op_type, _attributes(node)
        rules: dict[str, Callable[..., None]] = {
            "Gemm": self._gemm,
            "Mish": self._mish,
            "Pad": self._pad,
            "Split": self._split,
        }
        if self._opset < 17:
            rules["LayerNormalization"] = self._layer_norm
        if op.startswith("Reduce") and op != "ReduceSum":
            self._reduce(node, **attributes)
        elif op.startswith("Scatter"):
            self._scatter(node, **attributes)
        elif op in rules:
            rules[op](node, **attributes)
        else:
            self._replace(node, op, *node.input, **attributes)

    def _reduce(self, node: onnx.NodeProto, noop_with_empty_axes: int = 0, **attributes: Any) -> None:
        x, axes = [*node.input, ""][:2]
        if axes and (listed := self._value(node, axes)):
            attributes["axes"] = listed
        elif noop_with_empty_axes:
            raise self._refusal(node, "with noop_with_empty_axes")
        self._replace(node, node.op_type, x, **attributes)

    def _scatter(self, node: onnx.NodeProto, reduction: bytes = b"none", **attributes: Any) -> None:
        if reduction in (b"max", b"min") or (reduction != b"none" and self._opset < 16):
            raise self._refusal(node, "with this reduction")
        if reduction != b"none":
            attributes["reduction"] = reduction
        self._replace(node, node.op_type, *node.input, **attributes)

    def _gemm(self, node: onnx.NodeProto, **attributes: Any) -> None:
        inputs = list(filter(None, node.input))
        # ONNX Runtime 1.10 fuses a Gemm with its activation, and then rejects it unless it has a bias.
        if len(inputs) == 2 and inputs[1] in self._initializers:
            dtype = helper.tensor_dtype_to_np_dtype(self._initializers[inputs[1]].data_type)
            inputs.append(self._constant(np.zeros(1, dtype)))
        self._replace(node, "Gemm", *inputs, **attributes)

    def _mish(self, node: onnx.NodeProto) -> None:
        self._replace(node, "Mul", node.input[0], self._add("Tanh", self._add("Softplus", node.input[0])))

    def _pad(self, node: onnx.NodeProto, **attributes: Any) -> None:
        x, pads, value, axes = [*node.input, "", ""][:4]
        if axes:
            margins = pairs(self._value(node, pads), len(self._shape(node)), self._value(node, axes))
            pads = self._constant(np.array(margins, np.int64).T.ravel())
        self._replace(node, "Pad", *filter(None, [x, pads, value]), **attributes)

    def _split(self, node: onnx.NodeProto, num_outputs: int = 0, axis: int = 0) -> None:
        inputs = list(filter(None, node.input))
        # With no sizes, the older Split makes equal parts, and fails where it can't.
        if num_outputs and node.input[0] in self._shapes and (size := self._shape(node)[axis]):
            inputs.append(self._constant(np.array(split_sizes(size, num_outputs), np.int64)))
        self._replace(node, "Split", *inputs, axis=axis)

    def _layer_norm(
        self, node: onnx.NodeProto, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
    ) -> None:
        x, scale, bias = [*node.input, ""][:3]
        axes = list(range(axis, 0 if axis < 0 else len(self._shape(node))))
        centered = self._add("Sub", x, self._add("ReduceMean", x, axes=axes))
        variance = self._add("ReduceMean", self._add("Mul", centered, centered), axes=axes)
        spread = self._add("Sqrt", self._add("Add", variance, self._constant(np.float32(epsilon))))
        y = self._add("Mul", self._add("Div", centered, spread), scale)
        op, inputs = ("Add", [y, bias]) if bias else ("Identity", [y])
        self.nodes.append(helper.make_node(op, inputs, node.output[:1]))

    def _replace(self, node: onnx.NodeProto, op: str, /, *inputs: str, **attributes: Any) -> None:
        self.nodes.append(helper.make_node(op, inputs, node.output, **attributes))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"lowered/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _value(self, node: onnx.NodeProto, name: str) -> list[int]:
        if name in self._initializers:
            array = numpy_helper.to_array(self._initializers[name])
        elif name in self._constants:
            given = _attributes(self._constants[name])
            array = numpy_helper.to_array(given["value"]) if "value" in given else constant_value(given)
        else:
            raise self._refusal(node, "with computed axes")
        return list(array.ravel().tolist())

    def _shape(self, node: onnx.NodeProto) -> list[int | None]:
        if node.input[0] not in self._shapes:
            raise self._refusal(node, "on a tensor of unknown rank")
        return self._shapes[node.input[0]]

    def _refusal(self, node: onnx.NodeProto, how: str) -> Error:
        return Error(
            "unsupported",
            f"This policy uses {node.op_type} {how}, which opset {self._opset} lacks. Leave --opset off.",
        )


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}
