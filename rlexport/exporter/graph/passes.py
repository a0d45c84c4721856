"""The passes that make an exporter's ONNX a flat graph of our opset, with everything constant worked out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from rlexport.errors import Error, brief, listing
from rlexport.formats.graph_check import IR_VERSION, OPERATORS, OPSET
from rlexport.formats.spaces import Array
from rlexport.isolation.guest.tracing.stacks import user_line
from rlexport.runtime.engines.onnx_runtime import onnxruntime  # type: ignore[attr-defined]

Feed = Mapping[str, Array]
_SHAPE_ONLY = ("Shape", "Size")
_BRANCHES = {"If", "Loop", "Scan", "Switch", "Merge", "StatelessIf", "While"}
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def simplify(data: bytes, feeds: Sequence[Feed]) -> ir.Graph:
    """Run the passes until none applies, and refuse what an artifact may not hold.

    `feeds` are inputs at several batch sizes, which show what doesn't depend on that size.
    """
    graph = ir.from_proto(_at_our_opset(onnx.load_model_from_string(data))).graph
    _keep_only_structure(graph)
    while True:
        _rewrite_functions(graph)
        _remove_unused(graph)
        _refuse_operators(graph, but={"If", *(node.op_type for node in graph if onnx.defs.has(node.op_type))})
        _fold_constants(graph, feeds)
        if not _inline_settled_branches(graph):
            _remove_unused(graph)
            _refuse_operators(graph, but=OPERATORS)
            return graph


def _at_our_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if all(item.version == OPSET for item in model.opset_import if not item.domain):
        return model
    try:
        return version_converter.convert_version(model, OPSET)
    except Exception as error:  # Its C++ raises several kinds.
        raise Error(
            "unsupported",
            f"The traced graph can't be brought to ONNX opset {OPSET}: {brief(str(error), 300)}.",
        ) from error


def _refuse_operators(graph: ir.Graph, but: set[str] | frozenset[str]) -> None:
    found = {node.op_type for node in graph} - but
    lines = user_lines(node for node in graph if node.op_type in found)
    place = f", at {'; '.join(lines[:3])}" if lines else ""
    if found & _BRANCHES:
        raise Error(
            "unsupported",
            f"The model branches or loops on its data ({listing(sorted(found & _BRANCHES))}){place}, and an "
            "artifact's graph can't. Compute both sides and choose with `where`.",
        )
    if found:
        raise Error(
            "unsupported",
            f"The model needs operators that an artifact may not hold: {listing(sorted(found))}{place}. "
            "Write that step with other tensor operations. The weights still fit.",
        )


def user_lines(nodes: Iterable[ir.Node]) -> list[str]:
    """Return the lines of the user's code that made these nodes. Only torch's exporter records them."""
    return list(dict.fromkeys(filter(None, (user_line(node.doc_string or "") for node in nodes))))


def _keep_only_structure(graph: ir.Graph) -> None:
    """Drop the exporter's other opsets, and its claims about shapes, which may hold for one batch size only."""
    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    for node in graph:
        for value in node.outputs:
            value.shape = value.type = None


# Makes a node from an operator's name and its inputs. A number takes the type of the function's argument.
_Op = Callable[..., ir.Value]


def _cosine_of_arcsine(op: _Op, x: ir.Value) -> ir.Value:
    return op("Sqrt", op("Mul", op("Sub", 1, x), op("Add", 1, x)))


def _cosh(op: _Op, x: ir.Value) -> ir.Value:
    return op("Mul", 0.5, op("Add", op("Exp", x), op("Exp", op("Neg", x))))


def _log1p(op: _Op, x: ir.Value) -> ir.Value:
    """Return log(1 + x). Near 0 the sum would round x away, so there it is a series."""
    series = op(
        "Mul",
        x,
        op("Sub", 1, op("Mul", x, op("Sub", 1 / 2, op("Mul", x, op("Sub", 1 / 3, op("Mul", x, 1 / 4)))))),
    )
    return op("Where", op("Less", op("Abs", x), 0.02), series, op("Log", op("Add", 1, x)))


def _asinh(op: _Op, x: ir.Value) -> ir.Value:
    """Return sign(x) log(|x| + sqrt(x² + 1)), in a form that neither cancels near 0 nor squares a large x."""
    size = op("Abs", x)
    inverse = op("Reciprocal", size)
    rest = op("Div", size, op("Add", inverse, op("Sqrt", op("Add", 1, op("Mul", inverse, inverse)))))
    return op("Mul", op("Sign", x), _log1p(op, op("Add", size, rest)))


def _acosh(op: _Op, x: ir.Value) -> ir.Value:
    return op("Log", op("Add", x, op("Mul", op("Sqrt", op("Sub", x, 1)), op("Sqrt", op("Add", x, 1)))))


# Functions of one argument that exporters write and an artifact may not hold. tf2onnx passes on the first three.
_FUNCTIONS: dict[str, Callable[[_Op, ir.Value], ir.Value]] = {
    "Erfc": lambda op, x: op("Sub", 1, op("Erf", x)),
    "Expm1": lambda op, x: op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1)),
    "Log1p": _log1p,
    "Tan": lambda op, x: op("Div", op("Sin", x), op("Cos", x)),
    "Asin": lambda op, x: op("Atan", op("Div", x, _cosine_of_arcsine(op, x))),
    "Acos": lambda op, x: op("Mul", 2, op("Atan", op("Sqrt", op("Div", op("Sub", 1, x), op("Add", 1, x))))),
    "Sinh": lambda op, x: op("Mul", op("Tanh", x), _cosh(op, x)),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda op, x: op("Mul", 0.5, op("Sub", _log1p(op, x), _log1p(op, op("Neg", x)))),
}


def _rewrite_functions(graph: ir.Graph) -> None:
    """Replace each of `_FUNCTIONS` with operators that an artifact may hold."""
    for node in [node for node in graph if node.op_type in _FUNCTIONS]:
        _rewrite_function(graph, node)


def _rewrite_function(graph: ir.Graph, node: ir.Node) -> None:
    tape, argument = ir.tape.Tape(), node.inputs[0]
    assert argument is not None

    def as_value(item: ir.Value | float) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        number = tape.op("Constant", [], {"value": ir.tensor(np.array(item, np.float64))})
        return tape.op("CastLike", [number, argument])

    def op(name: str, *inputs: ir.Value | float) -> ir.Value:
        return tape.op(name, [as_value(item) for item in inputs], doc_string=node.doc_string)

    result = _FUNCTIONS[node.op_type](op, argument)
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])


def _remove_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            _remove(graph, node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output()):
            del graph.initializers[name]


def _fold_constants(graph: ir.Graph, feeds: Sequence[Feed]) -> None:
    """Replace a node with initializers if no input's value reaches it, and it gives the same at each batch size."""
    varying, candidates = set(graph.inputs), list[ir.Value]()
    for node in graph:
        needs = {value for inner in _with_nested(node) for value in inner.inputs}
        if node.op_type.startswith(_RANDOM) or (node.op_type not in _SHAPE_ONLY and needs & varying):
            varying.update(node.outputs)
        else:
            candidates += [value for value in node.outputs if value.name]
    constants = {
        value: first
        for value, first, *others in zip(candidates, *_evaluate(graph, candidates, feeds), strict=True)
        if isinstance(first, np.ndarray)
        and all(np.array_equal(first, other, equal_nan=True) for other in others)
    }
    for node in graph:
        named = [value for value in node.outputs if value.name]
        if constants.keys() >= set(named):
            folded = [ir.val(value.name, const_value=ir.tensor(constants[value])) for value in named]
            ir.convenience.replace_all_uses_with(named, folded, replace_graph_outputs=True)
            _remove(graph, node)
            for value in folded:
                graph.register_initializer(value)


def _inline_settled_branches(graph: ir.Graph) -> bool:
    """Replace each If whose condition is constant with the side that it takes. Return whether there was one.

    Exporters write such an If for `squeeze` where they don't know a size.
    """
    conditions = {node: node.inputs[0] for node in graph if node.op_type == "If"}
    settled = {node: value.const_value for node, value in conditions.items() if value and value.const_value}
    for node, condition in settled.items():
        taken = node.attributes["then_branch" if condition.numpy().all() else "else_branch"].as_graph()
        nodes, results, stored = list(taken), list(taken.outputs), list(taken.initializers.values())
        taken.outputs.clear()
        taken.initializers.clear()
        taken.remove(nodes)
        for value in stored:
            graph.register_initializer(value)
        copies = [
            ir.node("Identity", [value], outputs=[ir.val(old.name)])
            for value, old in zip(results, node.outputs, strict=True)
        ]
        graph.insert_before(node, [*nodes, *copies])
        ir.convenience.replace_all_uses_with(
            node.outputs, [copy.outputs[0] for copy in copies], replace_graph_outputs=True
        )
        _remove(graph, node)
    return bool(settled)


def _with_nested(node: ir.Node) -> list[ir.Node]:
    """Return a node and the nodes of its subgraphs."""
    subgraphs = (item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH)
    return [node, *(inner for subgraph in subgraphs for inner in subgraph.all_nodes())]


def _remove(graph: ir.Graph, node: ir.Node) -> None:
    for inner in _with_nested(node):
        inner.resize_inputs(0)  # Or its inputs would still count as used.
    graph.remove(node)


def _evaluate(graph: ir.Graph, values: list[ir.Value], feeds: Sequence[Feed]) -> list[list[Any]]:
    """Return these values for each feed."""
    if not values:
        return []
    outputs, graph.outputs[:] = list(graph.outputs), values
    model = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION))
    graph.outputs[:] = outputs
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return [
            session.run(None, {value.name: feed[str(value.name)] for value in graph.inputs}) for feed in feeds
        ]
    except Exception as error:  # Its exception classes share no base.
        raise does_not_run(error) from error


def does_not_run(error: Exception) -> Error:
    return Error(
        "unsupported",
        f"The traced graph does not run on ONNX Runtime: {brief(str(error), 400)}. If that is about a shape, "
        "take the batch size from x.shape[0] or use -1: a trace freezes what passes through len() or int().",
    )
