"""Read one checkpoint, in whichever layout it has."""

from collections import Counter
from pathlib import Path
from typing import Any

from rlexport.exporter.reading import module_layout, policy_layout
from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.exporter.reading.configs import fields_of
from rlexport.exporter.reading.connectors import CONSTRUCTOR_FILE
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, quoted
from rlexport.exporter.reading.files import load, load_dict, load_optional, state_file, subfolders
from rlexport.exporter.reading.recognize import is_checkpoint_folder, single_files, whole_checkpoint
from rlexport.exporter.reading.single_file_layout import is_single_file, read_single_file
from rlexport.formats.errors import Error


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint's own file or folder. `locate` finds that in a trial or an experiment."""
    with blaming(path):
        path, only = whole_checkpoint(path)
        if path.is_dir() and not is_checkpoint_folder(path) and len(files := single_files(path)) == 1:
            path = files[0]
        checkpoint = _read_folder(path, only) if path.is_dir() else _read_file(path)
    if not checkpoint.policies:
        raise Error("no-weights", f"{quoted(path)} holds no policy.")
    return checkpoint


def _read_file(file: Path) -> Checkpoint:
    ignored: Counter[str] = Counter()
    state = load(file, ignored)
    if isinstance(state, dict):
        if is_single_file(state):
            return read_single_file(file, state, ignored)
        if "policy_spec" in state:
            return policy_layout.read_lone_policy(file, state, ignored)
    raise Error("unsupported", f"{quoted(file)} is not an RLlib checkpoint.")


def _read_folder(folder: Path, only: str | None) -> Checkpoint:
    ignored: Counter[str] = Counter()
    algorithm_file = state_file(folder, "algorithm_state")
    if (folder / CONSTRUCTOR_FILE).is_file() and (algorithm_file or (folder / "learner_group").is_dir()):
        counters: dict[Any, Any] = load_optional(algorithm_file) if algorithm_file else {}
        return module_layout.read_algorithm(folder, counters, ignored, only)
    state = load_dict(algorithm_file, ignored) if algorithm_file else {}
    if is_single_file(state):
        return read_single_file(folder, state, ignored)
    if subfolders(folder / "policies") or "policy_ids" in fields_of(state.get("worker")):
        return policy_layout.read_algorithm(folder, state, ignored, only)
    if algorithm_file:
        return module_layout.read_algorithm(folder, state, ignored, only)
    if policy_file := state_file(folder, "policy_state"):
        return policy_layout.read_lone_policy(folder, load_dict(policy_file, ignored), ignored)
    if (folder / "rllib_checkpoint.json").is_file():
        raise Error("corrupt", f"{quoted(folder)} is incomplete: its state file is missing. {COPY_AGAIN}")
    return module_layout.read_modules(folder)
