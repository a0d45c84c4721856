"""Find the checkpoints below a folder, and tell the finished from those still being written."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rlexport.exporter.reading.faults import quoted
from rlexport.exporter.reading.files import load_dict, state_file, subfolders
from rlexport.exporter.reading.limits import MAX_FOLDERS, MAX_SEARCH_DEPTH
from rlexport.exporter.reading.read import read_checkpoint
from rlexport.exporter.reading.recognize import (
    has_algorithm_parts,
    is_checkpoint_folder,
    number_in,
    single_files,
)
from rlexport.exporter.reading.trials import is_trial
from rlexport.formats.errors import Error

Stamp = tuple[tuple[str, int, int], ...]
_NEVER_RUNS = ("__MACOSX", "__pycache__", "node_modules", "site-packages")


def folders_below(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each folder once, and whether it is a checkpoint. The inside of a checkpoint is not searched."""
    seen: set[str] = set()
    level = [root]
    for _ in range(MAX_SEARCH_DEPTH + 1):
        below = []
        for folder in sorted(level, key=os.path.islink):  # A link called `latest` must not hide its target.
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            try:
                is_checkpoint = is_checkpoint_folder(folder)
                below += [] if is_checkpoint else list(filter(_may_hold_runs, subfolders(folder)))
            except OSError:
                if folder == root:
                    raise
                continue
            if len(seen) + len(below) > MAX_FOLDERS:
                raise Error(
                    "too-large",
                    f"{quoted(root)} has more than {MAX_FOLDERS:,} folders. Name one experiment in it.",
                )
            yield folder, is_checkpoint
        level = below


def _may_hold_runs(folder: Path) -> bool:
    return folder.name not in _NEVER_RUNS and not folder.name.startswith("checkpoint_tmp")


def checkpoints_by_trial(root: Path) -> dict[Path, list[Path]]:
    """Every checkpoint, finished or not, oldest first, under the folder that it shares with its series."""
    if not root.is_dir():
        return {_series_of(root): [root]}
    trials: dict[Path, list[Path]] = {}
    for folder, is_checkpoint in folders_below(root):
        with suppress(OSError):  # Tune deletes old checkpoints as it goes.
            for checkpoint in [folder] if is_checkpoint else single_files(folder):
                trials.setdefault(_series_of(checkpoint), []).append(checkpoint)
    return {
        trial: sorted(found, key=lambda path: (-1 if (number := rank(path)) is None else number, path))
        for trial, found in sorted(trials.items())
    }


def _series_of(checkpoint: Path) -> Path:
    folder = checkpoint.parent
    has_own_folder = checkpoint.is_file() and number_in(folder.name) is not None and not is_trial(folder)
    return folder.parent if has_own_folder else folder


def rank(checkpoint: Path) -> int | None:
    """Its place in its series. Tune has numbered by iteration, and later by count."""
    return number_in(checkpoint.relative_to(_series_of(checkpoint)).parts[0])


def stamp(checkpoint: Path, *, deep: bool) -> Stamp:
    """Changes when the checkpoint's files do."""
    if not checkpoint.is_dir():
        files = [checkpoint, checkpoint.with_name(f"{checkpoint.name}.tune_metadata")]
    else:
        files = []
        with suppress(OSError):
            files = sorted(checkpoint.rglob("*") if deep else checkpoint.iterdir())
    stamps = []
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns))
    return tuple(stamps)


def finished(series: list[Path]) -> list[Path]:
    """A trial writes one checkpoint at a time, so only those at the end need a close look."""
    count = len(series)
    while count and not _is_whole(series[count - 1], stamp(series[count - 1], deep=True)):
        count -= 1
    return series[:count]


@lru_cache(maxsize=4096)
def _is_whole(checkpoint: Path, _stamp: Stamp) -> bool:
    return unfinished_because(checkpoint) is None


def unfinished_because(checkpoint: Path) -> Error | None:
    """Tune copies a checkpoint's files in no fixed order, so no one file marks the end: it has to be read."""
    try:
        policies = read_checkpoint(checkpoint).policies.values()
        if is_trial(checkpoint.parent) and has_algorithm_parts(checkpoint):
            # Reading can do without this file, but then it knows less.
            load_dict(state_file(checkpoint, "algorithm_state") or checkpoint / "algorithm_state.pkl")
        errors = [problem for policy in policies for problem in policy.problems]
    except Error as error:
        errors = [error]
    return next((error for error in errors if error.code in ("corrupt", "io", "not-found")), None)
