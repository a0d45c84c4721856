"""Name the things that people take for an RLlib checkpoint."""

from pathlib import Path

import numpy as np

from rlexport.errors import Error, listing
from rlexport.exporter.frontends.rllib.checkpoint.files import COPY_AGAIN, quoted
from rlexport.exporter.safe_load.stubs import kind_of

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
