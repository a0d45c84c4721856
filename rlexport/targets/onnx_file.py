"""One self-contained .onnx file, with its manifest beside it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle
from rlexport.formats.graph_check import OPSET
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from rlexport.runtime.engines.program import read_tensor
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import replay_probes
from rlexport.storage.stores import Place
from rlexport.targets.files import staged_files
from rlexport.targets.manifest import encode_manifest, graph_entry
from rlexport.targets.opsets import OLDEST_OPSET, lower_opset


def export_onnx(
    bundle: Bundle, output: Place, *, graph: GraphName = "act", opset: int = OPSET, overwrite: bool = False
) -> Sequence[Place]:
    """Write a graph as one ONNX file beside its manifest, and return both paths.

    The graph has passed the probes in the form that it is written.
    """
    if not OLDEST_OPSET <= opset <= OPSET:
        raise Error("bad-argument", f"--opset must be from {OLDEST_OPSET} to {OPSET}, not {opset}.")
    if Path(output.name).suffix.lower() != ".onnx" or not output.parents:
        raise Error(
            "bad-argument", f"The output must be a file whose name ends in .onnx, not {brief(str(output))}."
        )
    paths, staged = staged_files(
        output.parents[0], [output.name, f"{Path(output.name).stem}.json"], overwrite
    )
    data = _self_contained(bundle, graph, opset)
    engine = OnnxRuntimeEngine(replace(bundle, graphs={graph: data}), EngineOptions(threads=1))
    replay_probes(bundle, engine, [graph])
    with staged as (model_file, manifest_file):
        model_file.write_bytes(data)
        manifest_file.write_bytes(encode_manifest(bundle, opset=opset, **graph_entry(bundle, graph)))
    return paths


def _self_contained(bundle: Bundle, graph: GraphName, opset: int) -> bytes:
    loaded = ir.from_proto(onnx.load_model_from_string(bundle.graph(graph)))
    _inline_weights(loaded.graph, bundle.weights, len(bundle.graphs[graph]))
    lower_opset(loaded, opset)
    loaded.metadata_props["artifact"] = bundle.spec.id
    model = ir.to_proto(loaded)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(
            "unsupported", f"This policy is not valid in opset {opset}: {brief(str(error), 300)}"
        ) from error
    return bytes(model.SerializeToString(deterministic=True))


def _inline_weights(graph: ir.Graph, weights: bytes, size: int) -> None:
    """Put each external tensor's data into the graph, whose own size is `size`."""

    def inlined(tensor: Any) -> Any:
        nonlocal size
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        size += tensor.nbytes
        if size > onnx.checker.MAXIMUM_PROTOBUF - 2**20:
            raise Error(
                "too-large",
                "One ONNX file holds at most 2 GB. Use the policy's folder in the artifact as it is.",
            )
        return ir.tensor(read_tensor(ir.to_proto(tensor), weights), name=tensor.name)

    for value in graph.initializers.values():
        value.const_value = inlined(value.const_value)
    for node in graph:
        for item in list(node.attributes.values()):
            if item.type == ir.AttributeType.TENSOR:
                node.attributes.add(ir.AttrTensor(item.name, inlined(item.value)))
