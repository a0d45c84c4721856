"""Changing an artifact's graph in memory, for an engine or an export. Its files, and so its id, stay as they are."""

from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.program import inferred_shapes, read_tensor


class Editor:
    def __init__(self, model: ir.Model, weights: bytes = b"") -> None:
        self._model, self._weights, self.graph = model, weights, model.graph
        self._shapes = inferred_shapes(ir.to_proto(model))
        self.replaced = 0  # Nodes so far.

    @classmethod
    def decoded(cls, data: bytes, weights: bytes) -> Self:
        return cls(ir.from_proto(onnx.load_model_from_string(data)), weights)

    def nodes(self, *operators: str) -> list[ir.Node]:
        return [node for node in self.graph if node.op_type in operators]

    def array(self, value: ir.Value | None) -> Array | None:
        """Return a constant's numbers, or None for any other value."""
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return None if tensor is None else read_tensor(ir.to_proto(tensor), self._weights)

    def shape(self, value: ir.Value | None) -> list[int | None] | None:
        """Return what ONNX can tell of a shape in the original graph. It is None where even the rank is unknown."""
        return self._shapes.get(str(value and value.name))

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
        """Put a value in the place of a node, of which only the first output is used."""
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], [], node.outputs[:1], [value])
        self.replaced += 1

    def encoded(self) -> bytes:
        RemoveUnusedNodesPass()(self._model)
        return bytes(ir.to_proto(self._model).SerializeToString())
