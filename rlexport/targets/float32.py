"""A policy without float64, for runtimes and processors that lack it."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
import safetensors.numpy

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.spaces import Array
from rlexport.formats.spec import PROBES_FILE, Graph, Tensor
from rlexport.runtime.engines.editing import Editor
from rlexport.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from rlexport.runtime.engines.program import read_tensor
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import TOLERANCE, probe_differences

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def as_float32(bundle: Bundle) -> tuple[Bundle, float]:
    """Return the bundle with float32 for each float64, and how far that moves the probes. Refuse past the tolerance."""
    policy, probes = bundle.policy, decode_tensors(bundle.probes, PROBES_FILE)
    graphs = {
        name: Graph(_narrowed(graph.inputs), _narrowed(graph.outputs))
        for name, graph in policy.graphs.items()
    }
    policies = {**bundle.spec.policies, bundle.policy_id: msgspec.structs.replace(policy, graphs=graphs)}
    narrow = replace(
        bundle,
        spec=msgspec.structs.replace(bundle.spec, policies=policies),
        graphs={name: _narrowed_graph(data, bundle.weights) for name, data in bundle.graphs.items()},
        probes=safetensors.numpy.save({key: _narrowed_array(array) for key, array in probes.items()}),
    )
    differences = probe_differences(narrow, OnnxRuntimeEngine(narrow, EngineOptions(threads=1)))
    output, worst = max(differences.items(), key=lambda item: item[1])
    if worst > TOLERANCE:
        moved = "changes" if worst == np.inf else f"moves by {worst:.2g}"
        raise _refusal(f"the probes' {output} {moved}")
    return narrow, worst


def _refusal(cause: str) -> Error:
    return Error(
        "mismatch",
        f"In float32 {cause}, and {TOLERANCE} is allowed. This policy needs float64: leave --float32 off.",
    )


def _narrowed(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(
        msgspec.structs.replace(item, dtype="float32") if item.dtype == "float64" else item
        for item in tensors
    )


def _narrowed_array(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype == np.float64 else array


def _narrowed_graph(data: bytes, weights: bytes) -> bytes:
    editor = Editor.decoded(data, weights)
    graph, exact = editor.graph, dict[ir.Value | None, Array]()

    def narrowed(tensor: Any, value: ir.Value | None) -> Any:
        if tensor.dtype != _DOUBLE:
            return tensor
        array = read_tensor(ir.to_proto(tensor), weights)
        if value is not None:
            exact[value] = array
        return ir.tensor(_narrowed_array(array), name=tensor.name)

    for value in graph.initializers.values():
        value.const_value = narrowed(value.const_value, value)
    wide = {value for value in graph.inputs if value.dtype == _DOUBLE}  # These hold more than float32 can.
    for node in graph:
        if wide.intersection(node.inputs) and node.attributes.get_int("to", _DOUBLE) == _DOUBLE:
            wide.update(node.outputs)
        for item in list(node.attributes.values()):
            if item.type == ir.AttributeType.TENSOR:
                holder = node.outputs[0] if node.op_type == "Constant" else None
                node.attributes.add(ir.AttrTensor(item.name, narrowed(item.value, holder)))
            elif item.name == "to" and item.value == _DOUBLE:
                node.attributes.add(ir.AttrInt64("to", _FLOAT))
    for value in (
        *graph.inputs,
        *graph.initializers.values(),
        *(out for node in graph for out in node.outputs),
    ):
        if value.dtype == _DOUBLE:
            value.dtype = _FLOAT
    for node in list(graph):
        if node.op_type == "Sub" and node.inputs[1] in exact:
            mean = exact[node.inputs[1]]
            scales = [
                exact.get(user.inputs[1]) for user in node.outputs[0].consumers() if user.op_type == "Div"
            ]
            if node.inputs[0] in wide:
                _require_resolution(mean, next((scale for scale in scales if scale is not None), np.ones(())))
            _subtract_the_rest(editor, node, mean)
    return editor.encoded()


def _require_resolution(mean: Array, scale: Array) -> None:
    """Refuse where rounding a float64 observation near its mean matters. The probes lie elsewhere."""
    with np.errstate(all="ignore"):
        moved = float(np.nanmax(np.abs(np.spacing(_narrowed_array(mean)) / 2 / scale), initial=0))
    if moved > TOLERANCE:
        raise _refusal(
            f"an observation that varies little around a large mean moves by {moved:.2g} once normalized"
        )


def _subtract_the_rest(editor: Editor, node: ir.Node, mean: Array) -> None:
    """Subtract a mean in two parts: its float32, and then what rounding took from it.

    Near the mean the first difference is exact, so a float32 observation keeps its small deviation.
    """
    rounded = _narrowed_array(mean)
    if np.isfinite(rounded).all() and (rest := _narrowed_array(np.asarray(mean - rounded))).any():
        node.replace_input_with(0, editor.before(node).add("Sub", *node.inputs))
        node.replace_input_with(1, editor.constant(rest))
