"""Read one checkpoint, in whichever layout it has."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlexport.exporter.reading import module_layout, policy_layout
from rlexport.exporter.reading.arrays import as_buffer
from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.exporter.reading.configs import fields_of
from rlexport.exporter.reading.connectors import CONSTRUCTOR_FILE
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, quoted
from rlexport.exporter.reading.files import (
    decode,
    load_dict,
    load_optional,
    read_bytes,
    state_file,
    subfolders,
)
from rlexport.exporter.reading.foreign import EXPECTED, foreign_bytes, foreign_state
from rlexport.exporter.reading.recognize import is_checkpoint_folder, single_files, whole_checkpoint
from rlexport.exporter.reading.single_file_layout import is_single_file, read_single_file
from rlexport.formats.archives import place_below, unpack
from rlexport.formats.errors import Error


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint's own file or folder. `locate` finds that in a trial or an experiment."""
    checkpoint = _read(path, may_be_packed=True)
    if not checkpoint.policies:
        raise Error("no-weights", f"{quoted(path)} holds no policy.")
    return checkpoint


def _read(path: Path, *, may_be_packed: bool) -> Checkpoint:
    with blaming(path):
        if not path.exists():
            raise Error("not-found", f"There is no file or folder {quoted(path)}.")
        path, only = whole_checkpoint(path)
        if not path.is_dir():
            return _read_file(path, may_be_packed)
        if is_checkpoint_folder(path):
            return _read_folder(path, only)
        if len(files := single_files(path)) == 1:
            return _read_file(files[0], may_be_packed)
        raise Error("not-found", f"{quoted(path)} is not one checkpoint. {EXPECTED}")


def _read_file(file: Path, may_be_packed: bool) -> Checkpoint:
    ignored: Counter[str] = Counter()
    data = read_bytes(file)
    if error := foreign_bytes(file, data):
        raise error
    with blaming(file):
        state = decode(data, ignored)
        if isinstance(state, dict):
            if is_single_file(state):
                return read_single_file(file, state, ignored)
            if "policy_spec" in state:
                return policy_layout.read_lone_policy(file, state, ignored)
            if isinstance(state.get("worker"), dict) and "policy_states" in state["worker"]:
                return policy_layout.read_algorithm(file, state, ignored, None)
            if may_be_packed and ("fs_checkpoint" in state or {"checkpoint_name", "data"} <= state.keys()):
                return _read_packed(file, state)
        raise foreign_state(file, state)


def _read_packed(file: Path, state: dict[Any, Any]) -> Checkpoint:
    """`save_to_object()` and AIR's dict checkpoints hold a checkpoint's files: by name, or as a tar."""
    with TemporaryDirectory(prefix="rlexport-") as scratch:
        folder, archive = Path(scratch, "packed"), Path(scratch, "packed.tar")
        if "fs_checkpoint" in state:
            archive.write_bytes(as_buffer(state["fs_checkpoint"]))
            unpack(archive, folder, str(file))
        else:
            contents = {place_below(folder, name): as_buffer(data) for name, data in state["data"].items()}
            if sum(map(len, contents.values())) > file.stat().st_size:
                raise ValueError("its files are larger than itself")
            for target, content in contents.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
            folder = place_below(folder, state["checkpoint_name"])
        return replace(_read(folder, may_be_packed=False), path=file)


def _read_folder(folder: Path, only: str | None) -> Checkpoint:
    ignored: Counter[str] = Counter()
    algorithm_file = state_file(folder, "algorithm_state")
    if (folder / "learner_group").is_dir() or (algorithm_file and (folder / CONSTRUCTOR_FILE).is_file()):
        counters = load_optional(algorithm_file) if algorithm_file else {}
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
    if (folder / "rllib_checkpoint.json").is_file() and not state_file(folder, "module_state"):
        raise Error("corrupt", f"{quoted(folder)} is incomplete: its state file is missing. {COPY_AGAIN}")
    return module_layout.read_modules(folder)
