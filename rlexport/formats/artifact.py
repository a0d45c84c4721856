"""An artifact's folder: opening it, so that each file is read once and checked, and putting it in place."""

import hashlib
import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.numpy

from rlexport.errors import Error, listing, shell_word
from rlexport.formats.graph_check import check_graph
from rlexport.formats.spaces import Array
from rlexport.formats.spec import (
    FORMAT,
    PROBES_FILE,
    SPEC_FILE,
    TRAINING_FILE,
    WEIGHTS_FILE,
    GraphName,
    PolicySpec,
    Spec,
    decode_spec,
    encode_spec,
    spec_to_json,
)
from rlexport.storage.atomic import new_folder
from rlexport.storage.paths import StrPath, aside_path
from rlexport.storage.stores import Location, Place, as_source, files_below, place_of, read_start

MAX_SPEC_BYTES = 2**28


class Artifact(os.PathLike[str]):
    """A converted checkpoint, on disk or at a URL. It can stand wherever its path or its URL can."""

    def __init__(self, path: StrPath) -> None:
        place = place_of(path, "An Artifact")
        self._path = place.absolute() if isinstance(place, Path) else place
        self._spec = read_spec(self._path)

    @property
    def path(self) -> Path:
        """Its folder. One in a store has none, and `os.fspath` gives its URL."""
        if isinstance(self._path, Location):
            raise Error(
                "bad-argument",
                f"The artifact at {self._path!r} has no local path. Pass the Artifact itself, or its URL, which "
                "os.fspath gives.",
            )
        return self._path

    @property
    def id(self) -> str:
        """A hash of everything that can change an answer."""
        return self._spec.id

    @property
    def spec(self) -> dict[str, Any]:
        """The content of spec.json."""
        return spec_to_json(self._spec)

    def __fspath__(self) -> str:
        return os.fspath(as_source(self._path))

    def __str__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"Artifact({str(self._path)!r})"


@dataclass(frozen=True, repr=False)
class Bundle:
    """The checked files of one policy."""

    spec: Spec
    policy_id: str
    weights: bytes
    graphs: dict[GraphName, bytes]
    probes: bytes

    @property
    def policy(self) -> PolicySpec:
        return self.spec.policies[self.policy_id]

    def graph(self, name: GraphName) -> bytes:
        if name not in self.graphs:
            raise Error("not-found", f"This policy has no {name} graph, only {listing(self.graphs)}.")
        return self.graphs[name]


def is_artifact(folder: Place) -> bool:
    """Return whether the folder says that it is one, damaged or not."""
    try:
        return f'"{FORMAT}"'.encode() in (read_start(folder / SPEC_FILE, MAX_SPEC_BYTES) or b"")
    except OSError:
        return False


def read_spec(folder: Place) -> Spec:
    if isinstance(folder, Location):
        if (data := read_start(folder / SPEC_FILE, MAX_SPEC_BYTES)) is None:
            raise Error("not-found", f"There is no artifact at {folder!r}: it has no {SPEC_FILE}.")
        return decode_spec(data, str(folder / SPEC_FILE))
    path = folder / SPEC_FILE
    try:
        if not path.is_file():
            raise _not_an_artifact(folder)
        if path.stat().st_size > MAX_SPEC_BYTES:
            raise Error("too-large", f"{path} is past the limit of {MAX_SPEC_BYTES >> 20} MiB.")
        return decode_spec(path.read_bytes(), str(path))
    except OSError as error:
        raise Error("io", f"{path} can't be read: {error.strerror}.") from error


def read_bundle(folder: Path, policy_id: str | int | None, spec: Spec | None = None) -> Bundle:
    spec = spec or read_spec(folder)
    policy_id = spec.choose_policy(policy_id)
    policy = spec.policies[policy_id]
    weights = read_file(folder, spec, f"{policy.folder}/{WEIGHTS_FILE}")
    graphs = {}
    for graph in policy.graphs:
        name = f"{policy.folder}/{graph}.onnx"
        graphs[graph] = read_file(folder, spec, name)
        check_graph(graphs[graph], len(weights), name)
    return Bundle(spec, policy_id, weights, graphs, read_file(folder, spec, f"{policy.folder}/{PROBES_FILE}"))


def check_files(folder: Path, *, training: bool = True) -> Spec:
    """Check every file of every policy, and the training weights unless they were left behind."""
    spec = read_spec(folder)
    for policy_id in spec.policies:
        read_bundle(folder, policy_id, spec)
    if training and (folder / TRAINING_FILE).exists():
        read_file(folder, spec, TRAINING_FILE)
    return spec


def read_file(folder: Path, spec: Spec, name: str) -> bytes:
    path, again = folder / name, "Copy the artifact again, or convert again."
    if name not in spec.files:
        raise Error("corrupt", f"{folder / SPEC_FILE} does not list {name}. {again}")
    expected = spec.files[name]
    try:
        if not path.is_file():
            raise Error("corrupt", f"{path} is missing. {again}")
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size if size == expected.size else 64)
    except OSError as error:
        raise Error("io", f"{path} can't be read: {error.strerror}.") from error
    if data.startswith(b"version https://git-lfs"):
        raise Error("corrupt", f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if size != expected.size:
        cause = "is truncated" if size < expected.size else "was changed"
        raise Error("corrupt", f"{path} {cause}: it has {size} bytes, not {expected.size}. {again}")
    if hashlib.sha256(data).hexdigest() != expected.sha256:
        raise Error("corrupt", f"{path} was changed: its SHA-256 is not the one in {SPEC_FILE}. {again}")
    return data


def decode_tensors(data: bytes, name: str) -> dict[str, Array]:
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise Error("corrupt", f"{name} is no valid safetensors file: {error}.") from error


def _not_an_artifact(folder: Path) -> Error:
    if not folder.exists() and aside_path(folder).exists():
        return Error(
            "not-found",
            f"{folder} was being replaced when its conversion stopped. The old artifact is whole in "
            f"{aside_path(folder)}: rename it back, or convert again.",
        )
    if not folder.exists():
        return Error("not-found", f"{folder} does not exist.")
    if is_artifact(folder.parent):
        return Error(
            "not-found", f"{folder} is a part of an artifact. Give the whole folder: {folder.parent}"
        )
    return Error(
        "not-found",
        f"{folder} is not an artifact: it has no {SPEC_FILE}. If it is a checkpoint, convert it first: "
        f"rlexport convert {shell_word(str(folder))}",
    )


_OWN_FILES = {SPEC_FILE, WEIGHTS_FILE, PROBES_FILE, TRAINING_FILE, "act.onnx", "explore.onnx", "value.onnx"}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def staged(target: Place, *, overwrite: bool) -> AbstractContextManager[Path]:
    """Yield an empty folder for an artifact, which takes the place of `target` if the block succeeds.

    To a store the spec goes last, so that no reader takes half an artifact for one.
    """

    def check(folder: Place) -> None:
        _check_target(folder, overwrite)

    if isinstance(target, Path):
        return new_folder(target, check)
    from rlexport.storage.uploading import uploaded_folder

    return uploaded_folder(target, check, first=PROBES_FILE, last=SPEC_FILE)


def amend_source(folder: Path, **facts: Any) -> None:
    """Add to the source of an artifact that nobody reads yet. Its id stays."""
    spec = read_spec(folder)
    source = msgspec.structs.replace(spec.source, **facts)
    (folder / SPEC_FILE).write_bytes(encode_spec(msgspec.structs.replace(spec, source=source)))


def is_unfinished_upload(files: Collection[str]) -> bool:
    """Return whether a folder's files are what an upload left that stopped: its first, and no spec."""
    names = {file.rpartition("/")[2] for file in files}
    in_place = all(file.count("/") == (file != TRAINING_FILE) for file in files)
    return PROBES_FILE in names and names <= _OWN_FILES - {SPEC_FILE} and in_place


def _is_free(target: Place) -> bool:
    if isinstance(target, Location):
        return not (files := target.files()) or is_unfinished_upload(files)
    return not target.exists() or (target.is_dir() and not any(target.iterdir()))


def _check_target(target: Place, overwrite: bool) -> None:
    if _is_free(target):
        return
    if not is_artifact(target):
        raise Error(
            "exists",
            f"{target} exists and is not an artifact, so it is never replaced. Choose another output.",
        )
    if not overwrite:
        raise Error(
            "exists", f"{target} exists. Replace it with --overwrite, or choose another output with -o."
        )
    foreign = [name for name in files_below(target) if name.rpartition("/")[2] not in _OWN_FILES | _LITTER]
    if foreign:
        raise Error(
            "exists",
            f"{target} also holds {listing(foreign)}, which replacing would delete. Move that first.",
        )
