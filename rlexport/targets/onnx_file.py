"""One self-contained .onnx file, with its guide beside it."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from rlexport.errors import Error, brief, listing
from rlexport.formats.artifact import Bundle
from rlexport.formats.graph_check import OPSET
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from rlexport.runtime.engines.program import read_tensor
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import replay_probes
from rlexport.targets.manifest import describe_graph, encode_manifest
from rlexport.targets.opsets import OLDEST_OPSET, lower_opset


def export_onnx(
    bundle: Bundle, output: Path, *, graph: GraphName = "act", opset: int = OPSET, overwrite: bool = False
) -> list[Path]:
    """Gives the two files that it wrote. The graph has passed the probes in the form that it is written."""
    if not OLDEST_OPSET <= opset <= OPSET:
        raise Error("bad-argument", f"--opset must be from {OLDEST_OPSET} to {OPSET}, not {opset}.")
    if graph not in bundle.graphs:
        raise Error("not-found", f"This policy has no {graph} graph, only {listing(bundle.graphs)}.")
    if output.suffix.lower() != ".onnx":
        raise Error(
            "bad-argument", f"The output must be a file whose name ends in .onnx, not {brief(str(output))}."
        )
    paths = [output, output.with_suffix(".json")]
    _check_free(paths, overwrite)
    data = _self_contained(bundle, graph, opset)
    engine = OnnxRuntimeEngine(replace(bundle, graphs={graph: data}), EngineOptions(threads=1))
    replay_probes(bundle, engine, [graph])
    _write(paths, [data, encode_manifest(bundle, opset=opset, **describe_graph(bundle, graph))])
    return paths


def _self_contained(bundle: Bundle, graph: GraphName, opset: int) -> bytes:
    model = onnx.load_model_from_string(bundle.graphs[graph])
    attached = (item.t for node in model.graph.node for item in node.attribute if item.HasField("t"))
    external = [tensor for tensor in (*model.graph.initializer, *attached) if tensor.external_data]
    arrays = [read_tensor(tensor, bundle.weights) for tensor in external]
    if model.ByteSize() + sum(array.nbytes for array in arrays) > onnx.checker.MAXIMUM_PROTOBUF - 2**20:
        raise Error(
            "too-large", "One ONNX file holds at most 2 GB. Use the policy's folder in the artifact as it is."
        )
    for tensor, array in zip(external, arrays, strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    lower_opset(model, opset)
    onnx.helper.set_model_props(model, {"artifact": bundle.spec.id})
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(
            "unsupported", f"This policy is not valid in opset {opset}: {brief(str(error), 300)}"
        ) from error
    return bytes(model.SerializeToString(deterministic=True))


def _check_free(paths: Sequence[Path], overwrite: bool) -> None:
    for path in paths:
        if os.path.isdir(path):
            raise Error("exists", f"{path} is a folder. Choose another output with -o.")
        if os.path.lexists(path) and not overwrite:
            raise Error(
                "exists", f"{path} exists. Replace it with --overwrite, or choose another output with -o."
            )


def _write(paths: Sequence[Path], contents: Sequence[bytes]) -> None:
    """Both are whole on disk before either takes its name."""
    stages = [path.with_name(f".rlexport-new-{secrets.token_hex(4)}") for path in paths]
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        try:
            for stage, content in zip(stages, contents, strict=True):
                stage.write_bytes(content)
            for stage, path in zip(stages, paths, strict=True):
                stage.replace(path)
        finally:
            for stage in stages:
                stage.unlink(missing_ok=True)
    except OSError as error:
        raise Error("io", f"{paths[0]} can't be written: {error.strerror or error}.") from error
