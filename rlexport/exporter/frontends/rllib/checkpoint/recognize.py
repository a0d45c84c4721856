"""Telling a checkpoint by its files' names and first bytes, and naming what people take for one."""

import os
import re
from pathlib import Path

import numpy as np

from rlexport.errors import Error, listing
from rlexport.exporter.frontends.rllib.checkpoint.connectors import CONSTRUCTOR_FILE
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    COPY_AGAIN,
    LFS_POINTER,
    STATE_SUFFIXES,
    policy_folders,
    quoted,
    state_files,
)
from rlexport.exporter.frontends.rllib.checkpoint.modules import EARLY_MARKER, MODULE_PLACES, modules_folder
from rlexport.exporter.safe_load.stubs import kind_of

DICT_FILE = "dict_checkpoint.pkl"
_STEMS = ("algorithm_state", "policy_state", "module_state")
# A path to one of these stands for its folder.
_FOLDER_FILES = frozenset(
    {stem + suffix for stem in (*_STEMS, "state") for suffix in STATE_SUFFIXES}
    | {CONSTRUCTOR_FILE, EARLY_MARKER, "rllib_checkpoint.json", "metadata.json", "learner_state.json"}
)
_TUNE_FILES = (".is_checkpoint", ".tune_metadata")
_POLICY_PLACES = (("policies",), *MODULE_PLACES)
ALGORITHM_PARTS = (
    "policies", "learner", "learner_group", "env_runner", "eval_env_runner",
    "env_to_module_connector", "module_to_env_connector",
)  # fmt: skip
_RENAMED_SUFFIXES = ("", ".pkl", ".pickle", ".ckpt", ".bin", ".pt")
# The first key of a pickled state, with the length that precedes it.
_FIRST_KEYS = (b"\x06worker", b"\x06\0\0\0worker", b"\x07weights", b"\x07\0\0\0weights")


def is_checkpoint_folder(folder: Path) -> bool:
    """Return whether this is a checkpoint of Ray 2.1 or later, or the part of one that holds weights."""
    return (
        any(state_files(folder, stem) for stem in _STEMS)
        or any(
            (folder / name).is_file() for name in (CONSTRUCTOR_FILE, EARLY_MARKER, "rllib_checkpoint.json")
        )
        or any(state_files(item, "policy_state") for item in policy_folders(folder / "policies"))
        or _holds_modules(modules_folder(folder))
        or (number_in(folder.name) is not None and has_algorithm_parts(folder))  # It is being written.
    )


def has_algorithm_parts(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in ALGORITHM_PARTS)


def _holds_modules(folder: Path | None) -> bool:
    return folder is not None and any(
        state_files(item, "module_state") or (item / EARLY_MARKER).is_file()
        for item in policy_folders(folder)
    )


def single_files(folder: Path) -> list[Path]:
    """Return the files in a folder that are checkpoints by themselves, whatever they have been renamed to."""
    return sorted(item for item in folder.iterdir() if _is_single_file(item))


def _is_single_file(file: Path) -> bool:
    name = file.name.lower()
    is_named_so = name.startswith("checkpoint") and not file.suffix
    if name.startswith(".") or not (file.suffix in _RENAMED_SUFFIXES or "checkpoint" in name):
        return False
    if name.endswith(".tune_metadata") or not file.is_file():
        return False
    if name == DICT_FILE or re.fullmatch(r"checkpoint-\d+", name):
        return True
    try:
        with file.open("rb") as stream:
            head = stream.read(40)
    except OSError:
        return False
    if is_named_so:
        return not head or head.startswith((LFS_POINTER, b"\x80"))
    return head.startswith(b"\x80") and any(key in head for key in _FIRST_KEYS)


def number_in(name: str) -> int | None:
    """Return the number in a name such as `checkpoint_000012`. That in `seed_3` is no place in a series."""
    found = re.fullmatch(r"(?i)(?:checkpoint|ckpt|iter|iteration|step|epoch)[-_]?(\d{1,18})", name)
    return int(found[1]) if found else None


def named_checkpoint(path: Path) -> Path:
    """Return the checkpoint that a marker or a state file with a fixed name belongs to, or else the path itself."""
    if path.is_file():
        if path.name not in _FOLDER_FILES and path.name not in _TUNE_FILES:
            described = path.with_name(path.name.removesuffix(".tune_metadata"))
            return described if described.is_file() else path
        path = path.parent
    return path.parent if path.name == "module_state_dir" else path


def whole_checkpoint(path: Path) -> tuple[Path, str | None]:
    """Return the checkpoint that a path is part of, and the policy that the path picks, if it picks one.

    A policy's or a module's folder lacks what the algorithm keeps for it, such as filters and connectors.
    """
    path = named_checkpoint(Path(os.path.abspath(path)))
    for place in (path, path.resolve()):  # A link may lead into a checkpoint.
        for depth, root in enumerate(place.parents[:4], 1):
            inside = place.parts[-depth:]
            if place.is_dir() and is_algorithm(root):
                if inside[:-1] in _POLICY_PLACES:
                    return root, place.name
                if any(inside == known[:depth] for known in (*_POLICY_PLACES, ("env_runner",))):
                    return root, None
    return path, None


def is_algorithm(folder: Path) -> bool:
    has_modules = (folder / "learner_group").is_dir() and (folder / CONSTRUCTOR_FILE).is_file()
    return has_modules or bool(state_files(folder, "algorithm_state"))


EXPECTED = (
    "Give the checkpoint that RLlib's `save()` or Tune wrote, or the folder of its trial or experiment."
)
_BY_MEMBER = {
    "_stable_baselines3_version": "a Stable-Baselines3 model",
    "policy.pth": "a Stable-Baselines3 model",
    "parameter_list": "a Stable-Baselines model",
    "saved_model.pb": "a TensorFlow SavedModel",
    "spec.json": "an artifact that is converted already",
}
_BY_START = {
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "a gzip file (an archive's name must end in .tar.gz or .tgz)",
    b"model_checkpoint_path": "the index of a TensorFlow checkpoint",
    b"<!doctype": "a web page, perhaps from a download that failed",
    b"<!DOCTYPE": "a web page, perhaps from a download that failed",
    b"<html": "a web page, perhaps from a download that failed",
    b"{": "JSON text",
}
_BY_SUFFIX = {".onnx": "an ONNX model", ".safetensors": "a safetensors file", ".pb": "a TensorFlow graph"}


def _other_thing(path: Path, what: str) -> Error:
    return Error("unsupported", f"{quoted(path)} is not an RLlib checkpoint, but {what}. {EXPECTED}")


def foreign_folder(folder: Path, names: list[str]) -> Error | None:
    return next((_other_thing(folder, what) for name, what in _BY_MEMBER.items() if name in names), None)


def foreign_bytes(file: Path, data: bytes) -> Error | None:
    """Return the error for a file whose first bytes show that it is no checkpoint, or None."""
    if not any(data[:64]):
        return Error("corrupt", f"{quoted(file)} starts with zeros: it was never fully written. {COPY_AGAIN}")
    if data.startswith(b"PK\x03\x04"):
        directory = data[-(2**20) :]
        if b"/data.pkl" in data[:1024]:
            return None
        what = next((what for name, what in _BY_MEMBER.items() if name.encode() in directory), None)
        return _other_thing(file, what or "a zip file (an archive's name must end in .zip)")
    if data[0] >= 0x80 and not data.startswith(tuple(_BY_START)):
        return None
    if data.startswith((b"(d", b"}")):  # A dict in pickle protocol 0 or 1.
        return None
    what = next((what for start, what in _BY_START.items() if data[:64].lstrip().startswith(start)), None)
    return _other_thing(file, what or _BY_SUFFIX.get(file.suffix, "some other kind of file"))


def foreign_state(file: Path, stored: object) -> Error:
    """Return the error for a file that decoded to something other than a checkpoint."""
    if not isinstance(stored, dict):
        return _other_thing(file, f"a saved {kind_of(stored)}")
    if stored and all(isinstance(value, np.ndarray) for value in stored.values()):
        return _other_thing(file, "bare weights, with no word of the network or the spaces that they are for")
    if stored.keys() & {"train_exec_impl", "trainer_state", "counters"}:
        return Error("no-weights", f"{quoted(file)} holds only counters: RLlib saved no weights in it.")
    return _other_thing(
        file, f"a dict with the keys {listing(key for key in stored if isinstance(key, str))}"
    )
