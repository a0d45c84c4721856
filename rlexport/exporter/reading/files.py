"""Open one file of a checkpoint, and decode it by what its first bytes say."""

import json
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

from rlexport.exporter.reading import tensors
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, quoted
from rlexport.exporter.reading.limits import MAX_FILE_BYTES, PastLimit
from rlexport.exporter.reading.msgpacks import load_msgpack
from rlexport.exporter.reading.pickles import load_pickle
from rlexport.formats.errors import Error, listing

STATE_SUFFIXES = (".pkl", ".msgpack", ".msgpck", ".pt")
LFS_POINTER = b"version https://git-lfs"


def state_files(folder: Path, stem: str) -> list[Path]:
    """Return the state files of this name, in every format."""
    return [file for suffix in STATE_SUFFIXES if (file := folder / (stem + suffix)).is_file()]


def state_file(folder: Path, stem: str) -> Path | None:
    """Return the state file that RLlib restores. Saves in different formats leave several side by side.

    A release that names the file in its marker reads that one, except that the Policy stack prefers any
    pickle to its `.msgpck`. Later releases name it without a suffix, and prefer `.msgpack`. Only the name
    counts: the path in a marker is never followed.
    """
    found = {file.suffix: file for file in state_files(folder, stem)}
    if len(found) < 2:
        return next(iter(found.values()), None)
    marker = "rllib_checkpoint.json" if stem in ("algorithm_state", "policy_state") else "metadata.json"
    named = PureWindowsPath(str(load_optional(folder / marker).get("state_file")))
    if named.stem == stem:
        preferred = {"": [".msgpack", ".pkl"], ".msgpck": [".pkl", ".msgpck"]}.get(
            named.suffix, [named.suffix]
        )
    else:
        preferred = [] if ".pt" in found else [".msgpack", ".pkl"]
    if file := next((found[suffix] for suffix in preferred if suffix in found), None):
        return file
    raise cannot_tell(folder, [file.name for file in found.values()])


def cannot_tell(folder: Path, names: list[str]) -> Error:
    return Error(
        "corrupt",
        f"{quoted(folder)} was saved to more than once, and no marker file tells which of {listing(names)} is "
        "of the last save. Convert a copy that has only one of them.",
    )


def subfolders(folder: Path) -> list[Path]:
    """Those that are not hidden, by name."""
    try:
        return sorted(item for item in folder.iterdir() if item.is_dir() and not item.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(file: Path) -> bytes:
    with blaming(file):
        if not file.is_file():  # Reading a pipe or a device could last for ever.
            raise Error(
                "corrupt", f"{quoted(file)} is missing, so the checkpoint is incomplete. {COPY_AGAIN}"
            )
        if file.stat().st_size > MAX_FILE_BYTES:
            raise PastLimit(f"it is larger than {MAX_FILE_BYTES // 2**30} GiB")
        data = file.read_bytes()
    if not data:
        raise Error("corrupt", f"{quoted(file)} is empty: its writing or copying was cut short. {COPY_AGAIN}")
    if data.startswith(LFS_POINTER):
        raise Error(
            "corrupt",
            f"{quoted(file)} is a Git LFS pointer, not the file that it stands for. "
            "Run `git lfs install && git lfs pull` in its repository.",
        )
    return data


def decode(data: bytes, ignored: Counter[str] | None = None) -> Any:
    """Decode a pickle, a msgpack map or a file of `torch.save`, whatever its name."""
    if data.startswith(b"PK\x03\x04"):
        return tensors.load_zip(data)
    if data.startswith(tensors.LEGACY_MAGIC, 2):
        return tensors.load_legacy(memoryview(data))
    if data == b"\x80" or 0x80 < data[0] <= 0x8F or data[0] in (0xDE, 0xDF):
        return load_msgpack(data)
    return load_pickle(data, ignored)


def load(file: Path, ignored: Counter[str] | None = None) -> Any:
    with blaming(file):
        return decode(read_bytes(file), ignored)


def load_dict(file: Path, ignored: Counter[str] | None = None) -> dict[Any, Any]:
    with blaming(file):
        if not isinstance(stored := load(file, ignored), dict):
            raise ValueError("it holds no dict")
        return stored


def load_json(file: Path) -> dict[str, Any]:
    with blaming(file):
        if not isinstance(stored := json.loads(read_bytes(file)), dict):
            raise ValueError("it holds no JSON object")
        return stored


def is_damaged(file: Path) -> bool:
    """Whether the file can't be decoded. Tune writes a config object to params.json as its `repr`."""
    try:
        with blaming(file):
            (json.loads if file.suffix == ".json" else decode)(read_bytes(file))
    except Error:
        return True
    return False


def load_optional(file: Path) -> dict[Any, Any]:
    """Read a file that only adds to a checkpoint. One that is missing or damaged gives nothing."""
    try:
        return load_json(file) if file.suffix == ".json" else load_dict(file)
    except Error:
        return {}
