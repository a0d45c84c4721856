"""rlexport's side of a trace: asking for it, checking it against the live model, and embedding it."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from rlexport.errors import Error, listing
from rlexport.exporter.graph.lowering import in_order
from rlexport.exporter.graph.nodes import Node, apply, graph_input, literal, weight
from rlexport.exporter.graph.passes import simplify
from rlexport.exporter.graph.recurrent import memory
from rlexport.exporter.tracing.checking import check_trace, draw_samples
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Space
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.guest.tracing.messages import (
    SAMPLER,
    SAMPLER_COLUMNS,
    ExportedGraph,
    TraceRequest,
    TraceResult,
)
from rlexport.isolation.guest.tracing.nests import Path
from rlexport.isolation.launcher import call_guest
from rlexport.storage.paths import StrPath

Tracer = Callable[[TraceRequest], TraceResult]


def in_worker(module: str, python: StrPath | None) -> Tracer:
    """Return a tracer that runs a module of `guest/tracing` in a worker."""

    def tracer(request: TraceRequest) -> TraceResult:
        request.has_tf2onnx = python is None and find_spec("tf2onnx") is not None
        result: TraceResult = call_guest(
            f".tracing.{module}:main", request, python=python, purpose="Tracing the model"
        )
        return result

    return tracer


def sampler_inputs() -> dict[str, Node]:
    """Return inputs for the columns that only RLlib's sampler has. `trace` lets no output depend on them."""
    return {key: graph_input(f"{SAMPLER}.{key}", (), dtype) for key, dtype in SAMPLER_COLUMNS.items()}


def trace(
    tracer: Tracer, request: TraceRequest, inputs: dict[str, Any], spaces: tuple[Space, Space]
) -> tuple[dict[Path, Node], TraceResult]:
    """Trace a model, check the trace, and return its outputs as nodes, with the tracer's result.

    `inputs` is a nest of nodes, with a `reward` among them. The tracer gets samples in that form. Each output is
    flat for each row, and the model's own state is wired up already.
    """
    nodes = nests.flatten(inputs)
    samples = draw_samples(nodes, *spaces)
    request.samples = nests.fill(inputs, samples)
    result = tracer(request)
    try:
        return _outputs(request, result, nodes, samples), result
    except Error as error:
        if not result.is_narrow:
            raise
        raise Error(
            error.code,
            f"The model computes with its observation in {listing(sorted(set(request.narrow_dtypes.values())))}, "
            "where the arithmetic wraps around or rounds, and its trace can't do the same. Cast the observation "
            f"to float32 or int64 first, and write out any wrapping that training had.\n{error.message}",
        ) from error


def _outputs(
    request: TraceRequest, result: TraceResult, nodes: dict[Path, Node], samples: dict[Path, Array]
) -> dict[Path, Node]:
    exported, episodes, initial_state = result.graph, result.episodes, result.initial_state

    def feed(rows: list[int]) -> dict[Path, Array]:
        fresh = {path: np.stack([array] * len(rows)) for path, array in initial_state.items()}
        return {path: array[rows] for path, array in samples.items()} | fresh

    by_size = {len(steps[0].rows): feed(steps[0].rows) for steps in episodes}
    feeds = [{name: given[path] for name, path in exported.inputs.items()} for given in by_size.values()]
    graph = simplify(exported.onnx or _from_tensorflow(exported), feeds)
    weights = request.weights if isinstance(request.weights, dict) else {}

    def outputs_for(given: Mapping[Path, Node]) -> dict[Path, Node]:
        found = embed(graph, {name: given[path] for name, path in exported.inputs.items()}, weights)
        example = episodes[0][0].outputs
        return {
            path: _typed(found[name], initial_state.get(path, example[path].ravel()))
            for name, path in exported.outputs.items()
        }

    free = {
        path: graph_input(f"input.{at}", array.shape[1:], array.dtype.name)
        for at, (path, array) in enumerate(by_size[1].items())
    }
    checked = _without_sampler(outputs_for(free), free)
    check_trace(checked, free, result, feed, graph)
    state = {path: memory(tensor_name("model", path[1:]), array) for path, array in initial_state.items()}
    outputs = {path: node for path, node in outputs_for(nodes | state).items() if path in checked}
    for path, node in state.items():
        node.next = outputs.pop(path)
    return outputs


def _without_sampler(outputs: dict[Path, Node], inputs: Mapping[Path, Node]) -> dict[Path, Node]:
    """Return the outputs without a value that needs one of the sampler's columns, and refuse any other that does."""

    def needed(nodes: list[Node]) -> list[str]:
        used = set(in_order(nodes, {}))
        return [path[1] for path, node in inputs.items() if path[0] == SAMPLER and node in used]

    acting = {path: node for path, node in outputs.items() if path != ("value",)}
    if keys := needed(list(acting.values())):
        raise Error(
            "unsupported",
            f"The model's answer depends on {listing(keys)} in its input_dict, which RLlib's sampler gives and an "
            "artifact does not have. Compute that in the model: keep a step count in its state, take the reward from "
            "'prev_rewards', or fix an agent's index. The weights still fit.",
        )
    return acting if needed(list(outputs.values())) else outputs


def _from_tensorflow(exported: ExportedGraph) -> bytes:
    """Convert a frozen TensorFlow graph under our own Python, so that the user's needs no tf2onnx."""
    if not find_spec("tf2onnx"):
        raise Error(
            "needs-extra",
            "Converting a TensorFlow graph needs tf2onnx beside rlexport, with --python too. "
            "Install rlexport's `tensorflow` extra: pip install '.[tensorflow]' in its source folder.",
        )
    data: bytes = call_guest(
        ".tracing.tf_to_onnx:main", exported, python=None, purpose="Converting the TensorFlow graph"
    )
    return data


def _typed(node: Node, row: Array) -> Node:
    to = onnx.helper.np_dtype_to_tensor_dtype(row.dtype)
    cast = Node("Cast", (node,), (), row.dtype.name, {"to": to})
    return apply("Reshape", cast, literal([-1, *row.shape]), shape=row.shape)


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
