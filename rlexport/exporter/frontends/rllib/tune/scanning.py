"""Find the checkpoints below a folder, and tell the finished from those still being written."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    load_dict,
    quoted,
    state_file,
    subfolders,
)
from rlexport.exporter.frontends.rllib.checkpoint.markers import iteration_in_name, stored_iteration
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.checkpoint.recognize import (
    ALGORITHM_PARTS,
    has_algorithm_parts,
    is_algorithm,
    is_checkpoint_folder,
    number_in,
    single_files,
)
from rlexport.exporter.frontends.rllib.tune.trials import is_trial

MAX_SEARCH_DEPTH = 6  # Of folders below the given one.
MAX_FOLDERS = 100_000


Stamp = tuple[tuple[str, int, int], ...]
_NEVER_RUNS = ("__pycache__", "node_modules", "site-packages")


def folders_below(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each folder once, and whether it is a checkpoint. Inside one, only an algorithm's is another."""
    seen: set[str] = set()
    level, inside = [root], set()
    for _ in range(MAX_SEARCH_DEPTH + 1):
        below = []
        for folder in sorted(level, key=os.path.islink):  # A link called `latest` must not hide its target.
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            try:
                is_checkpoint = is_algorithm(folder) if folder in inside else is_checkpoint_folder(folder)
                children = list(filter(_may_hold_runs, subfolders(folder)))
                if is_checkpoint or folder in inside:
                    children = [child for child in children if child.name not in ALGORITHM_PARTS]
                    inside.update(children)
                below += children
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
    """Return every checkpoint, finished or not, oldest first, under the folder that it shares with its series."""
    if not root.is_dir():
        return {_series_of(root): [root]}
    found: list[Path] = []
    holders: dict[Path, Path] = {}  # The outermost checkpoint around each one that lies inside another.
    folders: set[Path] = set()
    for folder, is_checkpoint in folders_below(root):
        holder = next((parent for parent in reversed(folder.parents) if parent in folders), None)
        with suppress(OSError):  # Tune deletes old checkpoints as it goes.
            here = [folder] if is_checkpoint else single_files(folder)
            if holder:  # Its exported weights, for one, are no further checkpoint.
                here = [item for item in here if item == folder or iteration_in_name(item) is not None]
                holders |= dict.fromkeys(here, holder)
            found += here
        if is_checkpoint:
            folders.add(folder)
    trials: dict[Path, list[Path]] = {}
    for checkpoint in found:
        trials.setdefault(_series_of(holders.get(checkpoint, checkpoint)), []).append(checkpoint)
    return {
        trial: _oldest_first(series, stored_iteration if holders.keys() & series else rank)
        for trial, series in sorted(trials.items())
    }


def _oldest_first(series: list[Path], place: Callable[[Path], int | None]) -> list[Path]:
    return sorted(series, key=lambda path: (-1 if (number := place(path)) is None else number, path))


def _series_of(checkpoint: Path) -> Path:
    folder = checkpoint.parent
    has_own_folder = checkpoint.is_file() and number_in(folder.name) is not None and not is_trial(folder)
    return folder.parent if has_own_folder else folder


def rank(checkpoint: Path) -> int | None:
    """Return a checkpoint's place in its series. Tune has numbered by iteration, and later by count."""
    return number_in(checkpoint.relative_to(_series_of(checkpoint)).parts[0])


def stamp(checkpoint: Path, *, deep: bool) -> Stamp:
    """Return a value that changes when the checkpoint's files do."""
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
    """Return a series without the checkpoints that are still being written.

    A trial writes one checkpoint at a time, so only those at the end need a close look.
    """
    count = len(series)
    while count and not _is_whole(series[count - 1], stamp(series[count - 1], deep=True)):
        count -= 1
    return series[:count]


@lru_cache(maxsize=4096)
def _is_whole(checkpoint: Path, _stamp: Stamp) -> bool:
    return unfinished_because(checkpoint) is None


def unfinished_because(checkpoint: Path) -> Error | None:
    """Return why a checkpoint is incomplete, or None.

    Tune copies a checkpoint's files in no fixed order, so no one file marks the end: it has to be read.
    """
    try:
        policies = read_checkpoint(checkpoint).policies.values()
        if is_trial(checkpoint.parent) and has_algorithm_parts(checkpoint):
            # Reading can do without this file, but then it knows less.
            load_dict(state_file(checkpoint, "algorithm_state") or checkpoint / "algorithm_state.pkl")
        errors = [problem for policy in policies for problem in policy.problems]
    except Error as error:
        errors = [error]
    return next((error for error in errors if error.code in ("corrupt", "io", "not-found")), None)
