"""The small files beside a checkpoint's state. Any of them may be missing."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load_optional, state_file

_VERSIONED = ("rllib_checkpoint.json", "metadata.json", "rl_module_metadata.json", ".tune_metadata")


def tune_metadata(checkpoint: Path) -> dict[Any, Any]:
    """Return what Tune wrote with a checkpoint's file or folder, up to Ray 2.6."""
    if checkpoint.is_dir():
        return load_optional(checkpoint / ".tune_metadata")
    own = checkpoint.with_name(f"{checkpoint.name}.tune_metadata")
    if own.is_file():
        return load_optional(own)
    shared = load_optional(checkpoint.with_name(".tune_metadata"))
    described = shared.get("relative_checkpoint_path")
    if isinstance(described, str) and described != checkpoint.name and _is_beside(checkpoint, described):
        return {}
    return shared


def _is_beside(file: Path, name: str) -> bool:
    return any(other.name == name for other in file.parent.iterdir())


def as_version(stored: object) -> str | None:
    return stored if isinstance(stored, str) and re.fullmatch(r"\d{1,3}\.\d[\w.+-]{0,30}", stored) else None


def ray_version(*folders: Path) -> str | None:
    """Return the first Ray version that a marker file in these folders records."""
    stored = (load_optional(folder / name).get("ray_version") for folder in folders for name in _VERSIONED)
    return next(filter(None, map(as_version, stored)), None)


def as_count(stored: object) -> int | None:
    return int(stored) if isinstance(stored, int | np.integer) and 0 <= stored < 2**63 else None


def iteration_of(folder: Path, state: dict[Any, Any]) -> int | None:
    """Return the training iteration of a checkpoint folder whose algorithm state this is."""
    iteration = as_count(state.get("training_iteration"))
    return as_count(tune_metadata(folder).get("iteration")) if iteration is None else iteration


def iteration_in_name(file: Path) -> int | None:
    """Return the iteration in a name such as checkpoint-12, or None."""
    found = re.fullmatch(r"checkpoint-(\d{1,18})", file.name)
    return int(found[1]) if found else None


def stored_iteration(checkpoint: Path) -> int | None:
    """Return the iteration that a checkpoint's own state or name gives."""
    with suppress(Error):
        if file := state_file(checkpoint, "algorithm_state"):
            return iteration_of(checkpoint, load_optional(file))
    return iteration_in_name(checkpoint)
