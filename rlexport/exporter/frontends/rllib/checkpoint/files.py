"""Opening one file of a checkpoint, with errors that name it."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from rlexport.errors import Error, brief, listing
from rlexport.exporter.safe_load import decoding
from rlexport.exporter.safe_load.limits import PastLimit

MAX_FILE_BYTES = 8 * 2**30
_HIDDEN = (".", "__MACOSX", "@eaDir")


COPY_AGAIN = "Copy the checkpoint again from where it was written, or use an earlier one."
NAME_BACK = f"If you renamed it, give it that name again. {COPY_AGAIN}"
# Stored data can have any shape, so code that walks it fails in these ways.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def quoted(path: Path) -> str:
    """Return a path for a message. Its end tells the most."""
    text = str(path)
    return repr(text if len(text) <= 300 else "..." + text[-300:])


@contextmanager
def wrap_errors(place: Path | str) -> Iterator[None]:
    name = quoted(place) if isinstance(place, Path) else place
    try:
        yield
    except EOFError as error:
        raise Error(
            "corrupt", f"{name} is truncated: it ends in the middle of its data. {COPY_AGAIN}"
        ) from error
    except PastLimit as error:
        raise Error("too-large", f"{name} is past a limit of the reader: {error}.") from error
    except MemoryError as error:
        raise Error("too-large", f"{name} does not fit in this machine's free memory.") from error
    except OSError as error:
        failed = quoted(Path(error.filename)) if isinstance(error.filename, str) else name
        raise Error("io", f"Cannot read {failed}: {error.strerror or error}.") from error
    except _MALFORMED as error:
        cause = brief(str(error), 160)[1:].rstrip("'\"")
        if isinstance(error, KeyError):
            cause = f"it lacks the entry {cause}"
        raise Error(
            "corrupt", f"{name} is damaged, or not what RLlib writes ({cause}). {COPY_AGAIN}"
        ) from error


@contextmanager
def collect_errors(problems: list[Error], place: Path | str) -> Iterator[None]:
    """Keep a failure as one policy's problem, so that the other policies can still be converted."""
    try:
        with wrap_errors(place):
            yield
    except Error as error:
        problems.append(Error(error.code, error.message))  # A traceback would keep the file's bytes alive.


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
    """Return the folders in a folder by name, without hidden ones and those that macOS or a NAS adds."""
    return [item for item in _folders(folder) if not item.name.startswith(_HIDDEN)]


def policy_folders(folder: Path) -> list[Path]:
    """Return the folders in a folder of policies or modules. One with a hidden name counts if it has weights.

    Each is named after its id, which may begin with a dot.
    """
    return [item for item in _folders(folder) if not item.name.startswith(_HIDDEN) or _has_weights(item)]


def _has_weights(folder: Path) -> bool:
    with suppress(PermissionError):  # A system's folder may be closed to the user.
        return any(state_files(folder, stem) for stem in ("policy_state", "module_state"))
    return False


def _folders(folder: Path) -> list[Path]:
    try:
        return sorted(item for item in folder.iterdir() if item.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(file: Path) -> bytes:
    with wrap_errors(file):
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


def load(file: Path, ignored: Counter[str] | None = None) -> Any:
    return decode(file, read_bytes(file), ignored)


def decode(file: Path, data: bytes, ignored: Counter[str] | None = None) -> Any:
    """Decode a checkpoint's file, whatever its name. `ignored` is as for `load_pickle`."""
    try:
        with wrap_errors(file):
            return load_pickle(data, ignored) if decoding.is_pickle(data) else decoding.load_other(data)
    except Error as error:
        if data.count(b"\n") == data.count(b"\r\n") > 0 and b"\0" in data:
            raise Error(
                "corrupt",
                f"{quoted(file)} is damaged: its line endings were converted to CRLF, as if it were text. Copy it "
                "again as binary. In Git, give its kind the attribute `binary` and check it out again.",
            ) from error
        raise


def load_dict(file: Path, ignored: Counter[str] | None = None) -> dict[Any, Any]:
    with wrap_errors(file):
        if not isinstance(stored := load(file, ignored), dict):
            raise ValueError("it holds no dict")
        return stored


def load_json(file: Path) -> dict[str, Any]:
    with wrap_errors(file):
        if not isinstance(stored := json.loads(read_bytes(file)), dict):
            raise ValueError("it holds no JSON object")
        return stored


def is_damaged(file: Path) -> bool:
    """Return whether the file can't be decoded. Tune writes a config object to params.json as its `repr`."""
    try:
        with wrap_errors(file):
            json.loads(read_bytes(file)) if file.suffix == ".json" else load(file)
    except Error:
        return True
    return False


def load_optional(file: Path) -> dict[Any, Any]:
    """Read a file that only adds to a checkpoint. One that is missing or damaged gives nothing."""
    try:
        return load_json(file) if file.suffix == ".json" else load_dict(file)
    except Error:
        return {}


# It can be far larger than the policies, and RLlib stores only counters after it.
_REPLAY_BUFFER = "local_replay_buffer"
# What ties a pickle to the cluster that wrote it, by the function that would restore it.
_CLUSTER_OBJECTS = {
    "_actor_handle_deserializer": "actor handle",
    "actor_handle_deserializer": "actor handle",
    "_object_ref_deserializer": "object reference",
    "object_ref_deserializer": "object reference",
}


def load_pickle(data: object, ignored: Counter[str] | None = None) -> Any:
    """Return plain containers, read-only arrays that view `data`, and a Stub for all else.

    `ignored` is raised to this pickle's count of actor handles, since each file repeats the same config.
    """
    value, calls = decoding.load_pickle(data, stop_at=_REPLAY_BUFFER)
    if ignored is not None:
        found: Counter[str] = Counter()
        for name, count in calls.items():
            if name.startswith("ray.") and (label := _CLUSTER_OBJECTS.get(name.rpartition(".")[2])):
                found[label] += count
        ignored |= found
    return value
