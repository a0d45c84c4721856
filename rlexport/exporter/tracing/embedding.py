"""A traced graph as nodes of our own, which the usual steps can surround."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import numpy_helper

from rlexport.exporter.graph.lowering import in_order
from rlexport.exporter.graph.nodes import Node, literal, weight
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array


def embed(graph: ir.Graph, inputs: Mapping[str, Node], stored: Mapping[str, Array]) -> dict[str, Node]:
    """Return the graph's outputs by name. Only the caller knows their shapes and types.

    None of the exporter's names is kept: they count what else its process had made.
    """
    nodes: dict[ir.Value | None, Node | None] = {
        None: None,
        **{value: inputs[str(value.name)] for value in graph.inputs},
    }
    for value in graph.initializers.values():
        assert value.const_value is not None
        array = value.const_value.numpy()
        is_weight = array.dtype.kind == "f" and array.size > 1
        nodes[value] = weight("", array, array.dtype.name) if is_weight else literal(array, array.dtype.name)
    for item in graph:
        if item.op_type == "Identity":
            nodes[item.outputs[0]] = nodes[item.inputs[0]]
            continue
        node = Node(item.op_type, [nodes[value] for value in item.inputs], (), attributes=_attributes(item))
        for index, value in enumerate(item.outputs):
            result = Node("output", (node,), (), attributes={"index": index, "count": len(item.outputs)})
            nodes[value] = node if len(item.outputs) == 1 else result
    outputs = {str(value.name): found for value in graph.outputs if (found := nodes[value])}
    _name_weights(
        [node for node in in_order(outputs.values(), {}) if node.op == "weight" and not node.name], stored
    )
    return outputs


def _attributes(node: ir.Node) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, item in node.attributes.items():
        if item.type == ir.AttributeType.TENSOR:
            values[name] = numpy_helper.from_array(item.as_tensor().numpy())
        elif item.value not in ([], ()):
            values[name] = item.value
    return values


def _name_weights(weights: list[Node], stored: Mapping[str, Array]) -> None:
    """Name each weight after the checkpoint's tensor where the exporter left it as it was, else by number."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, array in stored.items():
        by_shape.setdefault(array.shape, []).append(name)
    count = 0
    for node in weights:
        assert node.value is not None
        same = (name for name in by_shape.get(node.shape, []) if np.array_equal(stored[name], node.value))
        found = next(same, None) if node.dtype == "float32" else None
        if found:
            node.name = tensor_name("model", tuple(found.replace("/", ".").split(".")))
        else:
            node.name, count = f"traced.{count}", count + 1
