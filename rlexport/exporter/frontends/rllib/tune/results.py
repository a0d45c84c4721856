"""Tune's own records: a trial's result.json, perhaps still growing, and the experiment_state-*.json."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load_optional, load_pickle, wrap_errors

MAX_RESULT_LINE_BYTES = 2**26


# Most of a line is config and histograms, so lines are picked by these fields before any is parsed.
_KEY_FIELDS = re.compile(
    rb'"(training_iteration|time_total_s|experiment_id|checkpoint_dir_name)": ?"?([\w.+-]{1,100})'
)


@dataclass(frozen=True)
class Results:
    file: Path
    offsets: dict[tuple[str, str], list[int]]  # Of the lines that have this field with this text.

    def values(self, field: str) -> set[str]:
        return {text for name, text in self.offsets if name == field}

    def where(self, field: str, value: str | float, *, last: int = 100) -> list[dict[str, Any]]:
        """Return the lines whose key field has this value, oldest first."""
        offsets = self.offsets.get((field, str(value)), [])[-last:]
        return [row for row in map(self._row, offsets) if row.get(field) == value]

    def latest(self) -> dict[str, Any]:
        offsets = sorted({offset for group in self.offsets.values() for offset in group})
        return next(filter(None, map(self._row, offsets[:-10:-1])), {})

    def is_damaged(self) -> bool:
        """Return whether the file is there, and has a line that does not parse.

        A running trial's last line may not.
        """
        if not self.file.is_file():  # Reading a pipe could last for ever.
            return os.path.lexists(self.file)
        try:
            with self.file.open("rb") as stream:
                while (line := stream.readline(MAX_RESULT_LINE_BYTES)).endswith(b"\n"):
                    if line.strip():
                        json.loads(line)
        except (OSError, ValueError, RecursionError):
            return True
        return bool(line.strip()) and not line.startswith(b"{")

    def _row(self, offset: int) -> dict[str, Any]:
        try:
            with self.file.open("rb") as stream:
                stream.seek(offset)
                row = json.loads(stream.readline(MAX_RESULT_LINE_BYTES))
        except (OSError, ValueError, RecursionError):  # The last line may be half-written.
            return {}
        return row if isinstance(row, dict) else {}


def results_of(trial: Path) -> Results:
    """Return the index of a trial's result.json, which is empty where that is missing or unreadable."""
    file = trial / "result.json"
    try:
        status = file.stat()
        return _index(file, status.st_size, status.st_mtime_ns) if file.is_file() else Results(file, {})
    except OSError:
        return Results(file, {})


@lru_cache(maxsize=64)
def _index(file: Path, *_stamp: int) -> Results:
    offsets: dict[tuple[str, str], list[int]] = {}
    offset = 0
    with file.open("rb") as stream:
        while line := stream.readline(MAX_RESULT_LINE_BYTES):
            for key, text in set(_KEY_FIELDS.findall(line)):
                offsets.setdefault((key.decode(), text.decode()), []).append(offset)
            offset += len(line)
    return Results(file, offsets)


@dataclass(frozen=True)
class TrialEntry:
    trainable_name: str | None = None
    manager: str | None = field(default=None, repr=False)  # The checkpoint manager: a pickle, in hex.


def trial_entry(trial: Path) -> TrialEntry:
    """Return what the newest state file that lists this trial says.

    Tune rewrites it now and then, so it may lag.
    """
    for file in sorted(trial.parent.glob("experiment_state*.json"), reverse=True):
        with suppress(OSError):
            status = file.stat()
            if entry := _entries(file, status.st_size, status.st_mtime_ns).get(trial.name):
                return entry
    return TrialEntry()


@lru_cache(maxsize=4)
def _entries(file: Path, *_stamp: int) -> dict[str, TrialEntry]:
    state, entries = load_optional(file), {}
    with suppress(Error), wrap_errors(file):
        for item in state.get("trial_data") or state.get("checkpoints") or ():
            fields: dict[str, Any] = {}
            for part in item if isinstance(item, list) else [item]:
                fields |= json.loads(part) if isinstance(part, str) else part
            name, manager = fields.get("trainable_name"), fields.get("checkpoint_manager")
            entries[_last_parts(fields.get("relative_logdir") or fields.get("logdir") or "")[-1]] = (
                TrialEntry(
                    name if isinstance(name, str) else None,
                    manager.get("value") if isinstance(manager, dict) else None,
                )
            )
    return entries


def registered_results(trial: Path) -> dict[str, dict[str, Any]]:
    """Return the result that Tune registered with each of the trial's checkpoint folders, by the folder's name."""
    manager = trial_entry(trial).manager
    return _registered(trial.name, manager) if isinstance(manager, str) else {}


@lru_cache(maxsize=1)
def _registered(trial: str, manager: str) -> dict[str, dict[str, Any]]:
    results = {}
    with suppress(Error), wrap_errors(trial):
        for result in load_pickle(bytes.fromhex(manager)).attributes.get("_checkpoint_results", ()):
            owner, name = _last_parts(result.attributes["checkpoint"].attributes["path"])
            if owner == trial and isinstance(metrics := result.attributes["metrics"], dict):
                results[name] = metrics
    return results


def _last_parts(stored_path: str) -> list[str]:
    """Return the last two names in a stored path.

    A stored path is that of another machine, perhaps Windows: only its last names mean anything here.
    """
    return re.split(r"[\\/]+", stored_path.rstrip("\\/"))[-2:]
