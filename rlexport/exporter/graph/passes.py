"""An exporter's ONNX as a flat graph of opset 18, with everything constant worked out."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from rlexport.errors import Error, brief, listing
from rlexport.formats.graph_check import IR_VERSION, OPERATORS, OPSET
from rlexport.formats.spaces import Array
from rlexport.runtime.engines.onnx_runtime import onnxruntime  # type: ignore[attr-defined]

_SHAPE_ONLY = ("Shape", "Size")
_BRANCHES = {"If", "Loop", "Scan", "Switch", "Merge", "StatelessIf", "While"}
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def simplify(data: bytes, feeds: Sequence[Mapping[str, Array]]) -> onnx.GraphProto:
    """`feeds` are inputs at several batch sizes, which show what doesn't depend on that size."""
    graph = _at_our_opset(onnx.load_model_from_string(data)).graph
    _rewrite_erfc(graph)
    while True:
        _prune(graph)
        _refuse_operators(graph, but={"If", *filter(onnx.defs.has, _operators(graph))})
        constants = _constants(graph, feeds)
        nodes = [node for node in graph.node if not set(filter(None, node.output)) <= constants.keys()]
        kept = {name for node in nodes for name in node.output}
        graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in constants.items() if name not in kept
        )
        known = {tensor.name: tensor for tensor in graph.initializer}
        settled = [node for node in nodes if node.op_type == "If" and node.input[0] in known]
        _replace_nodes(
            graph,
            [
                item
                for node in nodes
                for item in (_branch(graph, node, known[node.input[0]]) if node in settled else [node])
            ],
        )
        if not settled:
            _prune(graph)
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


def _operators(graph: onnx.GraphProto) -> set[str]:
    return {node.op_type for node in graph.node}


def _refuse_operators(graph: onnx.GraphProto, but: set[str] | frozenset[str]) -> None:
    found = _operators(graph) - but
    if found & _BRANCHES:
        raise Error(
            "unsupported",
            f"The model branches or loops on its data ({listing(sorted(found & _BRANCHES))}), and an artifact's graph "
            "can't. Compute both sides and choose with `where`.",
        )
    if found:
        raise Error(
            "unsupported",
            f"The model needs operators that an artifact may not hold: {listing(sorted(found))}.",
        )


def _rewrite_erfc(graph: onnx.GraphProto) -> None:
    """tf2onnx leaves GELU's Erfc in the graph, and ONNX has only Erf."""

    def rewritten(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        erf, one, typed = (f"{node.output[0]}/{part}" for part in ("erf", "one", "typed"))
        yield helper.make_node("Erf", node.input, [erf])
        yield helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.float32(1)))  # type: ignore[arg-type]
        yield helper.make_node("CastLike", [one, erf], [typed])
        yield helper.make_node("Sub", [typed, erf], node.output)

    _replace_nodes(
        graph,
        [item for node in graph.node for item in (rewritten(node) if node.op_type == "Erfc" else [node])],
    )


def _needs(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        inside = {name for item in graph.node for name in _needs(item)} | {item.name for item in graph.output}
        names |= inside - {name for item in graph.node for name in item.output}
    return names - {""}


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def _prune(graph: onnx.GraphProto) -> None:
    needed, nodes = {item.name for item in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed |= _needs(node)
            nodes.append(node)
    _replace_nodes(graph, nodes[::-1])
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


def _constants(graph: onnx.GraphProto, feeds: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """The tensors that the inputs' values never reach, and that come out the same at each batch size."""
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [item for item in graph.input if item.name not in stored]
    varying = {item.name for item in inputs}
    candidates: list[str] = []
    for node in graph.node:
        if node.op_type.startswith(_RANDOM) or (node.op_type not in _SHAPE_ONLY and _needs(node) & varying):
            varying.update(node.output)
        else:
            candidates += filter(None, node.output)
    if not candidates:
        return {}
    outputs = [onnx.ValueInfoProto(name=name) for name in candidates]
    model = helper.make_model(
        helper.make_graph(graph.node, "constants", inputs, outputs, graph.initializer),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        runs = [session.run(candidates, {item.name: feed[item.name] for item in inputs}) for feed in feeds]
    except Exception as error:  # Its exception classes share no base.
        raise does_not_run(error) from error
    return {
        name: first
        for name, first, *others in zip(candidates, *runs, strict=True)
        if isinstance(first, np.ndarray)
        and all(np.array_equal(first, other, equal_nan=True) for other in others)
    }


def does_not_run(error: Exception) -> Error:
    return Error(
        "unsupported",
        f"The traced graph does not run on ONNX Runtime: {brief(str(error), 400)}. If that is about a shape, "
        "take the batch size from x.shape[0] or use -1: a trace freezes what passes through len() or int().",
    )


def _branch(
    graph: onnx.GraphProto, node: onnx.NodeProto, condition: onnx.TensorProto
) -> list[onnx.NodeProto]:
    """The side that an If always takes. Exporters write one for `squeeze` where they don't know a size."""
    side = "then_branch" if numpy_helper.to_array(condition).all() else "else_branch"
    taken = next(attribute.g for attribute in node.attribute if attribute.name == side)
    graph.initializer.extend(taken.initializer)
    results = zip(taken.output, node.output, strict=True)
    return [*taken.node, *(helper.make_node("Identity", [inner.name], [outer]) for inner, outer in results)]
