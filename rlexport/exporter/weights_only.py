"""Getting the tensors out of any checkpoint, even one that can't be converted."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from rlexport.exporter.building.writing import save_tensors
from rlexport.exporter.convert import require_outside
from rlexport.exporter.describing.describe import require_policies
from rlexport.exporter.reading.checkpoint import StoredPolicy
from rlexport.exporter.reading.locate import locate, passed_over_notes
from rlexport.exporter.reading.read import read_checkpoint
from rlexport.exporter.reading.source import fetched
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Array

_MARK = {"written_by": "rlexport convert --weights-only"}


def write_weights(
    source: str,
    output: Path | None,
    *,
    policies: Sequence[str] | None,
    best: str | None,
    mode: str,
    overwrite: bool,
) -> tuple[Path, int]:
    """Write POLICY/NAME for each tensor. Gives the file and the number of tensors."""
    with fetched(source) as root:
        checkpoint = read_checkpoint(path := locate(root, best=best, mode=mode))
        for note in (*checkpoint.notes, *passed_over_notes(root, path, best)):
            warnings.warn(note, stacklevel=2)
    require_policies(checkpoint, "--policy", policies or [])
    chosen = {name: checkpoint.policies[name] for name in policies or checkpoint.policies}
    tensors = {
        f"{policy}/{name}": array
        for policy, stored in chosen.items()
        for name, array in _tensors(stored).items()
    }
    if not tensors:
        raise Error("no-weights", "The checkpoint holds no tensors.")
    target = output or Path("weights.safetensors")
    target = target / "weights.safetensors" if target.is_dir() else target
    require_outside(checkpoint.path, target)
    if target.exists() and not (overwrite and _is_ours(target)):
        advice = "Replace it with --overwrite, or choose" if _is_ours(target) else "Choose"
        raise Error("exists", f"{target} exists. {advice} another output with -o.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rlexport-", dir=target.parent) as scratch:
            save_tensors(Path(scratch, target.name), tensors, _MARK)
            os.replace(Path(scratch, target.name), target)
    except OSError as error:
        raise Error("io", f"{target} can't be written: {error.strerror}.") from error
    return target, len(tensors)


def _tensors(stored: StoredPolicy) -> dict[str, Array]:
    weights = stored.weights
    if isinstance(weights, list):
        tensors = {f"{at:04}": array for at, array in enumerate(weights)}
    else:
        tensors = {"flat": weights} if isinstance(weights, np.ndarray) else dict(weights or {})
    filters = {
        agent: item
        for connector in stored.observation_connectors or []
        for agent, item in connector.filters.items()
    }
    for agent, item in (filters or ({None: stored.filter} if stored.filter else {})).items():
        name = "filter" if agent is None else f"filter/{agent}"
        tensors[f"{name}/count"] = np.array(item.count)
        for at, (mean, squares) in enumerate(zip(item.means, item.sums_of_squares, strict=True)):
            tensors |= {f"{name}/{at}/mean": mean, f"{name}/{at}/sum_of_squares": squares}
    return {name: array for name, array in tensors.items() if array.dtype.kind in "fiub"}


def _is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return bool(file.metadata() == _MARK)
    except (OSError, safetensors.SafetensorError):
        return False
