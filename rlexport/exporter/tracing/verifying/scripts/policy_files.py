"""What a rollout worker is restored from, in the single-file and the Policy layout."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...exchange import Refusal
from .release import DEFAULT_ID, as_dict
from .unpickling import Loader


@dataclass
class Saved:
    config: dict[str, Any]
    states: dict[Any, Any]  # By policy id, as are the next two.
    filters: dict[Any, Any] = field(default_factory=dict)
    specs: dict[Any, Any] = field(default_factory=dict)
    algorithm: Any = None


def load(request: dict[str, Any], loader: Loader) -> Saved:
    path = Path(request["checkpoint"])
    state = loader.file(path) if path.is_file() else loader.state(path, "algorithm_state")
    if state is None and not (path / "policies").is_dir():
        state = loader.state(path, "policy_state")
    state = state or {}
    if "fs_checkpoint" in state or "checkpoint_name" in state:
        raise Refusal(
            "unsupported", "This file holds a packed checkpoint. Give --against the folder that RLlib saves."
        )
    if "policy_spec" in state:
        return _from_policies({request["stored_ids"][0]: state}, {}, {})
    if "filter" in state:  # ES and ARS.
        return Saved(
            _trial_config(request, loader), {DEFAULT_ID: state["weights"]}, {DEFAULT_ID: state["filter"]}
        )
    worker = state.get("worker", state)
    if isinstance(worker, bytes):
        worker = loader.bytes(worker)
    if "state" in worker:
        config = worker.get("policy_config") or _trial_config(request, loader)
        return Saved(as_dict(config), worker["state"], worker["filters"], worker.get("policy_specs", {}))
    folders = sorted(path.glob("policies/*/")) if "policy_states" not in worker else []
    found = {folder.name: loader.state(folder, "policy_state") for folder in folders if folder.is_dir()}
    return _from_policies(worker.get("policy_states", found), state, worker)


def _from_policies(states: dict[Any, Any], algorithm: dict[str, Any], worker: dict[str, Any]) -> Saved:
    states = {name: state for name, state in states.items() if state}
    specs = {name: state["policy_spec"] for name, state in states.items() if "policy_spec" in state}
    config = algorithm.get("config") or next(iter(specs.values()))["config"]
    return Saved(
        as_dict(config), states, worker.get("filters") or {}, specs, algorithm.get("algorithm_class")
    )


def _trial_config(request: dict[str, Any], loader: Loader) -> dict[str, Any]:
    """A pickle where there is one, since JSON loses classes and spaces."""
    if request["config_file"] is None:
        return dict(request["config"])
    stored = loader.file(Path(request["config_file"]))
    return as_dict(stored["last_result"]["config"] if "last_result" in stored else stored)
