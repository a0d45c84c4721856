"""A folder of models: their versions and their pins. Nothing here loads an artifact."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from rlexport.errors import Error, brief, listing
from rlexport.formats.spec import SPEC_FILE
from rlexport.storage.paths import aside_path
from rlexport.storage.stores import Location, Place, read_start

PIN_FILE = "pin"
_MAX_PIN_BYTES = 2**12
_VERSION = re.compile(r"v?[0-9]{1,30}(\.[0-9]{1,30})*")
_WEIGHT = re.compile(r"[0-9]{1,30}(\.[0-9]*)?|\.[0-9]+")

Pin = dict[str, float]  # Each version's share of the new episodes, the largest first.
Stamp = tuple[tuple[int, ...], ...]
Folder = TypeVar("Folder", Path, Location, Place)


def holds_models(path: Path) -> bool:
    """Return whether a path is a model, or a folder with at least one."""
    return bool(find_versions(path)) or any(map(find_versions, _children(path)))


def model_name(folder: Path) -> str:
    """Return a folder's name as text that a request can hold. A byte that is not UTF-8 becomes U+FFFD."""
    return os.fsencode(folder.name).decode(errors="replace")


def misplaced(model: Path) -> list[Path]:
    """Return the folders in a model's that hold artifacts, and are no versions."""
    others = (path for path in subfolders(model) if not (_VERSION.fullmatch(path.name) and _has_spec(path)))
    return [path for path in others if find_versions(path)]


def find_versions(model: Folder) -> dict[str | None, Folder]:
    """Return each version's folder, newest first. An artifact that is itself the model has no version name."""
    if isinstance(model, Location):
        return {**_listed_versions(model, listed_artifacts(model.files()))}
    if _has_spec(model):
        return {None: model}
    found = [child for child in _children(model) if _VERSION.fullmatch(child.name) and _has_spec(child)]
    return {child.name: child for child in sorted(found, key=lambda child: version_number(child.name))[::-1]}


def find_models(folder: Place) -> dict[str, Mapping[str | None, Place]]:
    """Return the versions of each model in a folder of models."""
    models: dict[str, Mapping[str | None, Place]]
    if isinstance(folder, Location):
        inside: dict[str, list[str]] = {}
        for model, _, rest in (name.partition("/") for name in listed_artifacts(folder.files()) if name):
            inside.setdefault(model, []).append(rest)
        models = {model: _listed_versions(folder / model, names) for model, names in inside.items()}
    else:
        models = {child.name: find_versions(child) for child in _children(folder)}
    return {name: versions for name, versions in models.items() if versions}


def listed_artifacts(files: Iterable[str]) -> list[str]:
    """Return the artifacts among a folder's files, as far down as a server looks. The folder itself is ""."""
    found = {folder for folder, _, name in (file.rpartition("/") for file in files) if name == SPEC_FILE}
    if "" in found:
        return [""]
    visible = (name for name in found if re.fullmatch(r"[^./][^/]*(/[^./][^/]*)?", name))
    return sorted(name for name in visible if name.rpartition("/")[0] not in found)


def _listed_versions(model: Location, artifacts: list[str]) -> dict[str | None, Location]:
    if "" in artifacts:
        return {None: model}
    labels = sorted(filter(_VERSION.fullmatch, artifacts), key=version_number)
    return {label: model / label for label in reversed(labels)}


def version_number(label: str) -> tuple[int, ...]:
    return tuple(map(int, label.removeprefix("v").split("."))) if _VERSION.fullmatch(label) else ()


def match_version(wanted: str, labels: list[str]) -> str | None:
    """Return the label itself, or else the one with its number, so that 7 finds 000007."""
    if wanted in labels:
        return wanted
    number = version_number(wanted)
    return next((label for label in labels if number and version_number(label) == number), None)


def read_pin(model: Place, labels: list[str]) -> Pin:
    """Return the model's pin, which is empty if it has none."""
    path = model / PIN_FILE
    try:
        data = read_start(path, _MAX_PIN_BYTES)
    except OSError as error:
        raise Error("io", f"{path} can't be read: {error.strerror}.") from error
    return {} if data is None else decode_pin(data, labels, path)


def decode_pin(data: bytes, labels: list[str], path: Place) -> Pin:
    text = data.decode(json.detect_encoding(data), "replace").strip()
    # A line for each version, as in "7 90" or "7: 90%". Pairs may also stand on one line, or be a JSON object.
    words = re.findall(r"""[^\s,;:=%{}"']+""", text)
    pairs = [(words[0], "1")] if len(words) == 1 else list(zip(words[::2], words[1::2], strict=False))
    weights = {match_version(name.rstrip("/"), labels): weight for name, weight in pairs}
    if len(words) == 1 and None in weights:
        raise Error(
            "not-found", f"{path} must hold one of the versions {listing(labels)}, not {brief(text)}."
        )
    is_whole = len(words) == 1 or (len(words) == 2 * len(weights) == 4 and None not in weights)
    are_numbers = all(map(_WEIGHT.fullmatch, weights.values()))
    total = sum(map(float, weights.values())) if is_whole and are_numbers else 0
    if not total:
        raise Error(
            "not-found" if None in weights else "bad-argument",
            f"{path} must hold one of the versions {listing(labels)}, or two lines that each have one and its "
            f'weight, such as "7 90" and "8 10". It holds {brief(text)}.',
        )
    shares = {str(label): float(weight) / total for label, weight in weights.items() if float(weight)}
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def is_empty(path: Path) -> bool:
    """Return whether this is a folder that may yet get its first model."""
    for _, folders, files in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(not name.startswith(".") for name in files):
            return False
    return path.is_dir()


def spec_stamp(folder: Path) -> Stamp:
    """Return a value that changes when the artifact does, since its spec holds every file's hash."""
    return _stamp([folder / SPEC_FILE])


def files_stamp(folder: Path) -> Stamp:
    """Return a value that changes while an artifact is being copied or repaired."""
    return _stamp(sorted([*folder.glob("*"), *folder.glob("*/*")]))


def _stamp(paths: list[Path]) -> Stamp:
    stamps = []
    for path in paths:
        try:
            found = path.stat()
        except OSError:
            continue
        stamps.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return tuple(stamps)


def _has_spec(folder: Path) -> bool:
    """Return whether the folder holds an artifact, or is having one replaced.

    Between the two renames of a replacement, only the old artifact is there, under another name.
    """
    return any(os.path.isfile(place / SPEC_FILE) for place in (folder, aside_path(folder), folder))


def subfolders(folder: Path) -> list[Path]:
    """Return the folders and links in a folder, but for hidden ones. It touches none of them, since one may hang."""
    with os.scandir(folder) as entries:
        names = {entry.name for entry in entries if not entry.is_file(follow_symlinks=False)}
    aside = (name[1:].rpartition(".")[0] for name in names if name.startswith("."))
    replaced = {name for name in aside if name and aside_path(folder / name).name in names}
    return [folder / name for name in sorted(names | replaced) if name[0] != "."]


def _children(folder: Path) -> list[Path]:
    try:
        return subfolders(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
