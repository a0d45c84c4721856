"""Changing an artifact's graph in memory, with onnx-ir. Its files, and so its id, stay as they are."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.program import inferred_shapes, read_tensor


class Editor:
    def __init__(self, data: bytes, weights: bytes) -> None:
        self._weights = weights
        self._proto = onnx.load_model_from_string(data)
        self._model = ir.from_proto(self._proto)
        self.graph = self._model.graph
        self.replaced = 0  # Nodes so far.

    def nodes(self, *operators: str) -> list[ir.Node]:
        return [node for node in self.graph if node.op_type in operators]

    def array(self, value: ir.Value | None) -> Array | None:
        """Return a constant's numbers, or None for any other value."""
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return None if tensor is None else read_tensor(ir.to_proto(tensor), self._weights)

    def shape(self, value: ir.Value | None) -> list[int | None]:
        """Return what ONNX can tell of a shape in the original graph. It is empty where even the rank is unknown."""
        return self._shapes.get(str(value and value.name), [])

    def before(self, node: ir.Node) -> Self:
        """Have `add` put its nodes before this one."""
        self._place = node
        return self

    def add(self, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes, domain=domain)
        self.graph.opset_imports.setdefault(domain, 1)
        self.graph.insert_before(self._place, node)
        return node.outputs[0]

    def constant(self, value: Any, dtype: Any = None) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(value, dtype, order="C")))

    def replace(self, node: ir.Node, value: ir.Value) -> None:
        """Put a value in the place of a node's only output."""
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], [], node.outputs, [value])
        self.replaced += 1

    def encoded(self) -> bytes:
        RemoveUnusedNodesPass()(self._model)
        return bytes(ir.to_proto(self._model).SerializeToString())

    @cached_property
    def _shapes(self) -> dict[str, list[int | None]]:
        return inferred_shapes(self._proto)
