"""Writing a description into a folder, in two steps: the checkpoint's memory is free for the second."""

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
from rlexport.exporter.building.description import Description
from rlexport.exporter.building.graphs import collect_weights, plan_graphs, policy_spec
from rlexport.exporter.building.onnx_files import encode_graph
from rlexport.exporter.building.probing import record_probes
from rlexport.formats.errors import Error
from rlexport.formats.names import folder_name
from rlexport.formats.spaces import Array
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


@dataclass(frozen=True)
class Draft:
    source: Source
    policies: dict[str, PolicySpec]


def write_graphs(root: Path, description: Description) -> Draft:
    policies: dict[str, PolicySpec] = {}
    training: dict[str, Array] = {}
    for policy_id, policy in description.policies.items():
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
    return Draft(description.source, policies)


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
