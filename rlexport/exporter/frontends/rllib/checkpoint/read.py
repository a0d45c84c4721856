"""Read one checkpoint, in whichever layout it has."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint import module_layout, policy_layout
from rlexport.exporter.frontends.rllib.checkpoint.bare_weights import read_bare_weights
from rlexport.exporter.frontends.rllib.checkpoint.configs import fields_of
from rlexport.exporter.frontends.rllib.checkpoint.connectors import CONSTRUCTOR_FILE
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    COPY_AGAIN,
    cannot_tell,
    decode,
    load_dict,
    load_optional,
    policy_folders,
    quoted,
    read_bytes,
    state_file,
    state_files,
    wrap_errors,
)
from rlexport.exporter.frontends.rllib.checkpoint.leftovers import damage_notes, existing, leftover_notes
from rlexport.exporter.frontends.rllib.checkpoint.modules import modules_folder, saved_last_by_module
from rlexport.exporter.frontends.rllib.checkpoint.recognize import (
    EXPECTED,
    foreign_bytes,
    foreign_state,
    is_checkpoint_folder,
    named_checkpoint,
    single_files,
    whole_checkpoint,
)
from rlexport.exporter.frontends.rllib.checkpoint.single_file_layout import is_single_file, read_single_file
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint
from rlexport.exporter.safe_load.constructors import as_buffer
from rlexport.storage.archives import place_below, unpack

_MARKER = "rllib_checkpoint.json"


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint's own file or folder. `locate` finds that in a trial or an experiment."""
    checkpoint = _read(path, may_be_packed=True)
    if not checkpoint.policies:
        raise Error("no-weights", f"{quoted(path)} holds no policy.")
    checkpoint.notes[:0] = leftover_notes(checkpoint)
    return checkpoint


def _read(path: Path, *, may_be_packed: bool) -> Checkpoint:
    with wrap_errors(path):
        if not path.exists():
            raise Error("not-found", f"There is no file or folder {quoted(path)}.")
        given = named_checkpoint(Path(os.path.abspath(path)))
        path, only = whole_checkpoint(path)
        if not path.is_dir():
            return _read_file(path, may_be_packed)
        if is_checkpoint_folder(path):
            checkpoint = _read_folder(path, only)
            if not any(given.resolve().is_relative_to(item.resolve()) for item in checkpoint.leftovers):
                return checkpoint
            alone = _read_folder(given, None)
            alone.notes.append(
                "This folder is left from an earlier save than the checkpoint around it, so that checkpoint's "
                "config, filters and connectors were not used."
            )
            return alone
        if len(files := single_files(path)) == 1:
            return _read_file(files[0], may_be_packed)
        raise Error("not-found", f"{quoted(path)} is not one checkpoint. {EXPECTED}")


def _read_file(file: Path, may_be_packed: bool) -> Checkpoint:
    ignored: Counter[str] = Counter()
    data = read_bytes(file)
    if error := foreign_bytes(file, data):
        raise error
    state = decode(file, data, ignored)
    with wrap_errors(file):
        if isinstance(state, dict):
            if is_single_file(state):
                return read_single_file(file, state, ignored)
            if "policy_spec" in state:
                return policy_layout.read_lone_policy(file, state, ignored)
            if isinstance(state.get("worker"), dict) and "policy_states" in state["worker"]:
                return policy_layout.read_algorithm(file, state, ignored, None)
            if may_be_packed and ("fs_checkpoint" in state or {"checkpoint_name", "data"} <= state.keys()):
                return _read_packed(file, state)
        if checkpoint := read_bare_weights(file, state):
            return checkpoint
        raise foreign_state(file, state)


def _read_packed(file: Path, state: dict[Any, Any]) -> Checkpoint:
    """Unpack a checkpoint that is stored inside one pickle, and read it.

    `save_to_object()` and AIR's dict checkpoints hold a checkpoint's files: by name, or as a tar.
    """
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
        return replace(_read(folder, may_be_packed=False), path=file, leftovers=[])


def _read_folder(folder: Path, only: str | None) -> Checkpoint:
    """Read what RLlib restores from a folder, which may hold the files of several kinds of save."""
    marker = load_optional(folder / _MARKER)
    checkpoint = _read_last_save(folder, marker, only)
    checkpoint.notes += damage_notes([folder / _MARKER])
    return checkpoint


def _read_last_save(folder: Path, marker: dict[str, Any], only: str | None) -> Checkpoint:
    ignored: Counter[str] = Counter()
    algorithm_file, policy_file = (state_file(folder, stem) for stem in ("algorithm_state", "policy_state"))
    if algorithm_file and policy_file and not marker:
        raise cannot_tell(folder, [algorithm_file.name, policy_file.name])
    if policy_file and (marker.get("type") == "Policy" or not (algorithm_file or modules_folder(folder))):
        checkpoint = policy_layout.read_lone_policy(folder, load_dict(policy_file, ignored), ignored)
        checkpoint.leftovers += existing(folder, "policies", *module_layout.PARTS)
        return checkpoint
    if (
        not algorithm_file
        and not (folder / "learner_group").is_dir()
        and not policy_folders(folder / "policies")
    ):
        if (folder / _MARKER).is_file() and not state_files(folder, "module_state"):
            raise Error("corrupt", f"{quoted(folder)} is incomplete: its state file is missing. {COPY_AGAIN}")
        return module_layout.read_modules(folder)

    if _has_components(folder, marker):
        if saved_last_by_module(folder):
            return module_layout.read_modules(folder)
        counters = load_optional(algorithm_file) if algorithm_file else {}
        checkpoint = module_layout.read_algorithm(folder, counters, ignored, only)
    else:
        state = load_dict(algorithm_file, ignored) if algorithm_file else {}
        has_worker = "policy_ids" in fields_of(None if is_single_file(state) else state.get("worker"))
        if is_single_file(state):
            checkpoint = read_single_file(folder, state, ignored)
        elif has_worker or (policy_folders(folder / "policies") and not (state and modules_folder(folder))):
            checkpoint = policy_layout.read_algorithm(folder, state, ignored, only)
        else:
            checkpoint = module_layout.read_algorithm(folder, state, ignored, only)
        checkpoint.leftovers += existing(folder, *module_layout.PARTS)
    checkpoint.leftovers += [*state_files(folder, "policy_state"), *state_files(folder, "module_state")]
    return checkpoint


def _has_components(folder: Path, marker: dict[str, Any]) -> bool:
    """Return whether the last algorithm to save here wrote a folder for each component, as from Ray 2.33.

    Every algorithm replaces the marker, where that form has version 2. Before it, the state held the config.
    """
    states = state_files(folder, "algorithm_state")
    if not ((folder / "learner_group").is_dir() or (states and (folder / CONSTRUCTOR_FILE).is_file())):
        return False
    if "checkpoint_version" in marker:
        return not str(marker["checkpoint_version"]).startswith(("0.", "1."))
    kinds = {bool(load_optional(file).keys() & {"config", "worker", "weights"}) for file in states}
    if len(kinds) > 1:
        raise cannot_tell(folder, [file.name for file in states])
    return True not in kinds
