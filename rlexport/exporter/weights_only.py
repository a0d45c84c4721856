"""Getting the tensors out of any checkpoint, even one that can't be converted."""

import warnings
from pathlib import Path

import numpy as np
import safetensors

from rlexport.errors import Error
from rlexport.exporter.convert import require_outside
from rlexport.exporter.frontends.rllib.checkpoint.stored import StoredPolicy
from rlexport.exporter.frontends.rllib.frontend import read_chosen, require_policies
from rlexport.exporter.frontends.rllib.tune.trials import fetched
from rlexport.exporter.graph.writing import save_tensors
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.spaces import Array
from rlexport.storage.atomic import new_files

_MARK = {"written_by": "rlexport convert --weights-only"}


def write_weights(source: str, output: Path | None, options: ConvertOptions) -> tuple[Path, int]:
    """Write each tensor as POLICY/NAME. Return the file and the number of tensors."""
    with fetched(source) as root:
        checkpoint = read_chosen(root, options)
    for note in checkpoint.notes:
        warnings.warn(note, stacklevel=2)
    require_policies(checkpoint, "--policy", options.policies)
    chosen = {name: checkpoint.policies[name] for name in options.policies or checkpoint.policies}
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
    if target.exists() and not (options.overwrite and _is_ours(target)):
        advice = "Replace it with --overwrite, or choose" if _is_ours(target) else "Choose"
        raise Error("exists", f"{target} exists. {advice} another output with -o.")
    with new_files([target]) as (stage,):
        save_tensors(stage, tensors, _MARK)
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
