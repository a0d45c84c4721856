"""What a rollout worker is restored from, in the single-file and the Policy layout."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .release import DEFAULT_ID, as_dict
from .restoring import Restored
from .unpickling import Loader


@dataclass
class Saved:
    config: dict[str, Any]
    states: dict[Any, Any]  # By policy id, as are the next two.
    filters: dict[Any, Any] = field(default_factory=dict)
    specs: dict[Any, Any] = field(default_factory=dict)
    algorithm: Any = None
    has_own_config: bool = True  # False if the config is missing, or not shown to be this run's.


def load(restored: Restored, entries: list[str], loader: Loader) -> Saved:
    """Load what a rollout worker is restored from.

    `entries` are the artifact's policies. Of those that have a folder, only these are read.
    """
    state = restored.state if isinstance(restored.state, dict) else {}
    if "policy_spec" in state:
        own_id = as_dict(state["policy_spec"]["config"]).get("__policy_id")
        return _from_policies({own_id or entries[0]: state}, {}, {})
    if "filter" in state:  # ES and ARS.
        config, is_own = _trial_config(restored.path, loader)
        return Saved(config, {DEFAULT_ID: state["weights"]}, {DEFAULT_ID: state["filter"]}, {}, None, is_own)
    worker = state.get("worker", state)
    if isinstance(worker, bytes):
        worker = loader.bytes(worker)
    if "state" in worker:
        own = worker.get("policy_config")
        config, is_own = (as_dict(own), True) if own else _trial_config(restored.path, loader)
        return Saved(config, worker["state"], worker["filters"], worker.get("policy_specs", {}), None, is_own)
    if not (restored.folders or "policy_states" in worker):
        raise Refusal(
            "unsupported",
            "RLlib can't restore a policy from this file by itself. Give --against the folder that it saves.",
        )
    found: dict[Any, Any] = {
        name: loader.file(folder / f"policy_state{restored.suffix}") if name in entries else {}
        for name, folder in restored.folders.items()
    }
    return _from_policies(worker.get("policy_states", found), state, worker)


def _from_policies(states: dict[Any, Any], algorithm: dict[str, Any], worker: dict[str, Any]) -> Saved:
    specs = {name: state["policy_spec"] for name, state in states.items() if "policy_spec" in (state or {})}
    config: Any = algorithm.get("config") or next((spec["config"] for spec in specs.values()), {})
    return Saved(
        as_dict(config), states, worker.get("filters") or {}, specs, algorithm.get("algorithm_class")
    )


def tune_metadata(checkpoint: Path, loader: Loader) -> dict[str, Any]:
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    for file in (Path(f"{checkpoint}.tune_metadata"), folder / ".tune_metadata"):
        with contextlib.suppress(Exception):  # It is optional, and unpickling may raise anything.
            return dict(loader.file(file))
    return {}


def _trial_config(checkpoint: Path, loader: Loader) -> tuple[dict[str, Any], bool]:
    """Return the config, and whether it was reported with these very weights.

    `rllib rollout` takes the params.pkl beside the checkpoint or above it, which keeps classes and spaces.
    It may be another run's, so the plain values that this run reported are laid over it.
    """
    metadata = tune_metadata(checkpoint, loader)
    reported = (metadata.get("last_result") or {}).get("config")
    if reported and "model" in reported:
        return as_dict(reported), True
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    for trial in (folder, folder.parent):
        params, rows = _params(trial, loader), _results(trial / "result.json")
        own = [row for row in rows if row.get("time_total_s") == metadata.get("time_total", "none")]
        if own and "model" in own[-1].get("config", {}):
            return _overlaid(params, own[-1]["config"]), True
        runs = {row.get("experiment_id") for row in rows}
        if params and (not runs or metadata.get("experiment_id") in (None, *runs)):
            return params, False
    return {}, False


def _params(trial: Path, loader: Loader) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # It is optional, and unpickling may raise anything.
        return as_dict(loader.file(trial / "params.pkl"))
    with contextlib.suppress(OSError, ValueError):
        return _overlaid({}, json.loads((trial / "params.json").read_bytes()))
    return {}


def _results(file: Path) -> list[dict[str, Any]]:
    rows = []
    for line in file.read_bytes().splitlines() if file.is_file() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def _overlaid(config: dict[str, Any], reported: dict[str, Any]) -> dict[str, Any]:
    """Lay a reported config over another.

    JSON keeps only a text, such as "<class 'X'>", of classes, functions and spaces. Those are left out.
    """
    merged = dict(config)
    for key, value in reported.items():
        if key == "multiagent" and key in config:
            continue
        if isinstance(value, dict):
            merged[key] = _overlaid(config[key] if isinstance(config.get(key), dict) else {}, value)
        elif not (isinstance(value, str) and (value.startswith("<") or value.endswith(")"))):
            merged[key] = value
    return merged
