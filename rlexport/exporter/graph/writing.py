"""Writing the IR into an artifact's folder, with its probes and its spec.

It takes two steps, so that the checkpoint's memory is free for the second.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

import rlexport
from rlexport.errors import Error
from rlexport.exporter.graph.ir import ArtifactIR
from rlexport.exporter.graph.lowering import collect_weights, encode_graph, plan_graphs, policy_spec
from rlexport.formats.graph_check import check_graph
from rlexport.formats.names import folder_name, tensor_name
from rlexport.formats.spaces import Array, leaves
from rlexport.formats.spaces.sampling import half_small
from rlexport.formats.spec import (
    FORMAT_VERSION,
    PROBES_FILE,
    SPEC_FILE,
    TRAINING_FILE,
    WEIGHTS_FILE,
    File,
    PolicySpec,
    Source,
    Spec,
    artifact_id,
    encode_spec,
)
from rlexport.runtime.engines.onnx_runtime import Session
from rlexport.runtime.probes import TOLERANCE, row_differences


@dataclass(frozen=True)
class Draft:
    source: Source
    policies: dict[str, PolicySpec]


def write_graphs(root: Path, ir: ArtifactIR) -> Draft:
    policies: dict[str, PolicySpec] = {}
    training: dict[str, Array] = {}
    for policy_id, policy in ir.policies.items():
        folder = root / folder_name(policy_id)
        folder.mkdir()
        plans = plan_graphs(policy)
        save_tensors(folder / WEIGHTS_FILE, collect_weights(plans.values()))
        offsets = _offsets(folder / WEIGHTS_FILE)
        for name, plan in plans.items():
            (folder / f"{name}.onnx").write_bytes(encode_graph(name, plan, offsets))
        policies[policy_id] = policy_spec(policy, plans, folder.name)
        training |= {f"{folder.name}/{name}": array for name, array in policy.training.items()}
    if training:
        save_tensors(root / TRAINING_FILE, training)
    return Draft(ir.source, policies)


def seal(root: Path, draft: Draft) -> None:
    """Add the probes, and last of all the spec, without which the folder is no artifact."""
    for policy in draft.policies.values():
        save_tensors(root / policy.folder / PROBES_FILE, record_probes(root / policy.folder, policy))
    paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    files = {name: _measure(paths[name]) for name in sorted(paths)}
    spec = Spec(
        format="rlexport",
        format_version=FORMAT_VERSION,
        id=artifact_id(files, json.loads(msgspec.json.encode(draft.policies))),
        written_by=f"rlexport {rlexport.__version__}",
        source=draft.source,
        policies=draft.policies,
        files=files,
        checksum="",
    )
    (root / SPEC_FILE).write_bytes(encode_spec(spec))


def save_tensors(path: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    # The library writes through a private temporary file, which a server under another user couldn't read.
    path.touch()
    mode = path.stat().st_mode
    try:
        contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        safetensors.numpy.save_file(contiguous, path, metadata)
    except safetensors.SafetensorError as error:
        raise Error("io", f"{path.name} can't be written: {error}.") from error
    path.chmod(mode)


def _offsets(path: Path) -> dict[str, int]:
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def _measure(path: Path) -> File:
    with open(path, "rb") as file:
        return File(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


_CANDIDATES = 12
_KEPT = 3
_NUDGE = 2.0**-21


def record_probes(folder: Path, policy: PolicySpec) -> dict[str, Array]:
    """Keep rows that a few roundings don't move: a near tie would fail on another processor for nothing."""
    random = np.random.default_rng(0)
    inputs = _draw_inputs(policy, random)
    nudges = {name: random.choice([-_NUDGE, _NUDGE], array.shape) for name, array in inputs.items()}
    variants = [
        inputs,
        *({name: _nudged(inputs[name], sign * nudges[name]) for name in inputs} for sign in (1, -1)),
    ]
    probes = {f"input/{name}": array for name, array in inputs.items()}
    unsteadiness = np.full(_CANDIDATES, TOLERANCE / 10)
    weights = (folder / WEIGHTS_FILE).read_bytes()
    for name, graph in policy.graphs.items():
        model = (folder / f"{name}.onnx").read_bytes()
        check_graph(model, len(weights), f"The {name} graph")
        session = Session(model, weights, graph, threads=1, tuned=False)
        exact, *nudged = (
            session.run([variant[tensor.name] for tensor in graph.inputs]) for variant in variants
        )
        del session  # One copy of the weights at a time.
        for at, tensor in enumerate(graph.outputs):
            probes[f"{name}/{tensor.name}"] = exact[at]
            for outputs in nudged:
                unsteadiness = np.maximum(unsteadiness, row_differences(outputs[at], exact[at]))
    if np.isnan(probes["act/dist_inputs"]).any(axis=1).all():
        raise Error(
            "not-finite", "The network gives NaN for every observation tried. Convert an earlier checkpoint."
        )
    kept = np.argsort(unsteadiness, kind="stable")[:_KEPT]
    return {name: array[kept] for name, array in probes.items()}


def _draw_inputs(policy: PolicySpec, random: np.random.Generator) -> dict[str, Array]:
    spaces = {tensor_name("observation", path): leaf for path, leaf in leaves(policy.observation_space)}
    tensors = {tensor.name: tensor for graph in policy.graphs.values() for tensor in graph.inputs}
    inputs = {}
    for name, tensor in tensors.items():
        if name in spaces:
            drawn = half_small(spaces[name], random, _CANDIDATES)
        else:
            low, high = (0.01, 0.99) if name == "noise" else (-0.5, 0.5)
            drawn = random.uniform(low, high, (_CANDIDATES, *tensor.shape)).astype(tensor.dtype)
        inputs[name] = drawn
    return inputs


def _nudged(array: Array, nudge: Array) -> Array:
    return (array * (1 + nudge)).astype(array.dtype) if array.dtype.kind == "f" else array
