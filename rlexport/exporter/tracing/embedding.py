"""A traced graph as nodes of our own, which the usual steps can surround."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlexport.exporter.graph.lowering import in_order
from rlexport.exporter.graph.nodes import Node, literal, weight
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array


def embed(graph: onnx.GraphProto, inputs: Mapping[str, Node], stored: Mapping[str, Array]) -> dict[str, Node]:
    """The graph's outputs by name. Only the caller knows their shapes and types.

    None of the exporter's names is kept: they count what else its process had made.
    """
    nodes: dict[str, Node | None] = {"": None, **inputs}
    for tensor in graph.initializer:
        array = numpy_helper.to_array(tensor)
        is_weight = array.dtype.kind == "f" and array.size > 1
        nodes[tensor.name] = (
            weight("", array, array.dtype.name) if is_weight else literal(array, array.dtype.name)
        )
    for item in graph.node:
        if item.op_type == "Identity":
            nodes[item.output[0]] = nodes[item.input[0]]
            continue
        node = Node(item.op_type, [nodes[name] for name in item.input], (), attributes=_attributes(item))
        for index, name in enumerate(item.output):
            result = Node("output", (node,), (), attributes={"index": index, "count": len(item.output)})
            if name:
                nodes[name] = node if len(item.output) == 1 else result
    outputs = {item.name: found for item in graph.output if (found := nodes[item.name])}
    _name_weights(
        [node for node in in_order(outputs.values(), {}) if node.op == "weight" and not node.name], stored
    )
    return outputs


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    for name, value in values.items():
        if isinstance(value, onnx.TensorProto):
            values[name] = numpy_helper.from_array(numpy_helper.to_array(value))
    return {name: value for name, value in values.items() if value != []}


def _name_weights(weights: list[Node], stored: Mapping[str, Array]) -> None:
    """After the checkpoint's tensor where the exporter left it as it was, else by number."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, array in stored.items():
        by_shape.setdefault(array.shape, []).append(name)
    count = 0
    for node in weights:
        assert node.value is not None
        same = (name for name in by_shape.get(node.shape, []) if np.array_equal(stored[name], node.value))
        found = next(same, None) if node.dtype == "float32" else None
        node.name = (
            tensor_name("model", (*found.replace("/", ".").split("."),)) if found else f"traced.{count}"
        )
        count += not found
