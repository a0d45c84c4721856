"""Tune's experiment_state-*.json, which names each trial's algorithm and, from Ray 2.7, its checkpoints."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load_optional, load_pickle, wrap_errors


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
