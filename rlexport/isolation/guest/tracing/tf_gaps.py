"""What tf2onnx gets wrong on values that samples rarely hold, written with operators that are right.

Each function changes one node of tf2onnx's graph, while that still has TensorFlow's operators.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

_FLOAT, _INT64, _BOOL, _DOUBLE = 1, 7, 9, 11  # ONNX's numbers for these types.
_FLOATS = (_FLOAT, _DOUBLE)


def fill_gaps(graph: Any, nodes: list[Any]) -> Any:
    """Rewrite a graph, as one of tf2onnx's `custom_rewriter`s."""
    for node in list(nodes):
        if node.type in _REWRITERS and not node.skip_conversion:
            _REWRITERS[node.type](_Editor(graph, node))
    return graph.get_nodes()


class _Editor:
    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node, self.inputs = graph, node, list(node.input)
        self.dtype = graph.get_dtype(node.output[0])

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return str(self.graph.make_node(kind, list(inputs), attr=attributes).output[0])

    def number(self, value: int | list[int], dtype: int | None = None) -> str:
        name = f"{self.node.name}/number_{len(self.graph.get_nodes())}"
        constant = self.graph.make_const(name, np.array(value, np.int64))
        return self.op("Cast", constant.output[0], to=dtype or self.dtype)

    def replace_with(self, result: str) -> None:
        node, graph = self.node, self.graph
        shapes, dtypes = node.output_shapes, node.output_dtypes
        graph.remove_node(node.name)
        graph.make_node(
            "Identity", [result], name=node.name, outputs=node.output, shapes=shapes, dtypes=dtypes
        )


def _select(edit: _Editor) -> None:
    """Choose with Where. tf2onnx adds both sides times a mask, so NaN comes through from the one not chosen."""
    if edit.dtype in _FLOATS:
        edit.node.set_attr("handles_nan", True)


def _remainder(edit: _Editor) -> str:
    """Return the remainder with the divisor's sign. tf2onnx's has the dividend's for integers."""
    op, (x, y) = edit.op, edit.inputs
    if edit.dtype not in _FLOATS:
        return op("Mod", x, y)
    rest, zero = op("Mod", x, y, fmod=1), edit.number(0)
    is_over = op("Less", op("Mul", op("Sign", rest), y), zero)
    return op("Where", is_over, op("Add", rest, y), rest)


def _floor_divide(edit: _Editor) -> None:
    if edit.dtype not in _FLOATS:
        edit.replace_with(edit.op("Div", edit.op("Sub", edit.inputs[0], _remainder(edit)), edit.inputs[1]))


def _one_hot(edit: _Editor) -> None:
    """Give no slot to a negative index. ONNX counts it from the end."""
    op, axis = edit.op, edit.node.get_attr_value("axis", -1)
    index, depth = (op("Cast", item, to=_INT64) for item in edit.inputs[:2])
    index = op("Where", op("Less", index, edit.number(0, _INT64)), depth, index)
    chosen = op("OneHot", index, depth, edit.number([0, 1], _FLOAT), axis=axis)
    on, off = (op("Cast", item, to=_DOUBLE) for item in edit.inputs[2:])
    edit.replace_with(op("Cast", op("Where", op("Cast", chosen, to=_BOOL), on, off), to=edit.dtype))


_REWRITERS: dict[str, Callable[[_Editor], None]] = {
    "FloorDiv": _floor_divide,
    "FloorMod": lambda edit: edit.replace_with(_remainder(edit)),
    "OneHot": _one_hot,
    "Select": _select,
    "SelectV2": _select,
}
