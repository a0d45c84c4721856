"""What RLlib's own restore finds at a path: which API stack, which policies and which files.

Nothing here comes from the converter. A folder that was saved to twice holds files that RLlib never reads,
and this is what shows whether the converter took one of those.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .release import DEFAULT_ID, as_dict, lookup
from .unpickling import Loader

CONSTRUCTOR = "class_and_ctor_args.pkl"
_MODULES = ("learner_group", "learner", "rl_module")


@dataclass
class Restored:
    path: Path
    has_modules: bool
    folders: dict[Any, Path] = field(default_factory=dict)  # By policy id, where each has a folder.
    state: dict[str, Any] = field(default_factory=dict)  # The algorithm's, or a single file's.
    config: dict[str, Any] | None = None  # For modules: the algorithm's, if they were saved by one.
    algorithm: Any = None
    suffix: str = ".pkl"  # Of a Policy's state file.


def restore(path: Path, loader: Loader) -> Restored:
    """Return what RLlib restores from a path.

    A policy's folder stands for the algorithm around it, if that algorithm restores it.
    """
    for parent in list(path.parents)[:4] if path.is_dir() else []:
        if _info(parent).get("type") == "Algorithm":
            whole = _restore(parent, loader)
            if path in whole.folders.values():
                return whole
    return _restore(path, loader)


def _info(folder: Path) -> dict[str, Any]:
    describe = lookup("utils.checkpoints:get_checkpoint_info")
    with contextlib.suppress(ValueError):  # It is no algorithm's and no Policy's.
        return dict(describe(str(folder))) if describe else {}
    return {}


def _restore(path: Path, loader: Loader) -> Restored:
    if path.is_file():
        return Restored(path, False, state=loader.file(path))
    info = _info(path)
    if not info and (path / "policies").is_dir():
        return Restored(path, False, {folder.name: folder for folder in sorted(path.glob("policies/*"))})
    if not info:
        return _modules_alone(path, loader)
    file = path / Path(info["state_file"]).name
    if info["type"] == "Policy":
        return Restored(path, False, state=loader.file(file))
    state = {} if str(info["checkpoint_version"]).startswith("2") else loader.file(file)
    worker = state.get("worker")
    if isinstance(worker, dict) and "policy_ids" in worker:
        written = info.get("policy_ids") or ()
        folders = {name: path / "policies" / name for name in worker["policy_ids"] if name in written}
        return Restored(path, False, folders, state, suffix=file.suffix)
    if "config" in state and (path / "learner").is_dir():
        config, parent = as_dict(state["config"]), path / "learner"
        parent = next(
            filter(Path.is_dir, (parent / "module_state", parent / "learner" / "rl_module")), parent
        )
        return Restored(path, True, _by_config(config, parent), state, config, state["algorithm_class"])
    if worker is not None or "filter" in state:
        return Restored(path, False, state=state)
    made = loader.file(path / CONSTRUCTOR)
    if hasattr(made["class"], "forward_inference"):  # A module was saved over the algorithm.
        return _modules_alone(path, loader)
    args, kwargs = made["ctor_args_and_kwargs"]
    config = as_dict(args[0] if args else kwargs["config"])
    return Restored(path, True, _by_config(config, path.joinpath(*_MODULES)), {}, config, made["class"])


def _by_config(config: dict[str, Any], parent: Path) -> dict[Any, Path]:
    """Return the folder of each module.

    An algorithm builds the modules that its config names, and restores each from its folder.
    """
    return {name: parent / name for name in config.get("policies") or [DEFAULT_ID]}


def _modules_alone(path: Path, loader: Loader) -> Restored:
    """Read a module's, a MultiRLModule's, a learner's or a learner group's folder."""
    if not (path / CONSTRUCTOR).is_file():
        if not (path / "rl_module_metadata.json").is_file():
            raise Refusal(
                "unsupported",
                "This RLlib can't restore that folder. Name the training environment with --python PATH.",
            )
        members = [file.parent for file in sorted(path.glob("*/rl_module_metadata.json"))]
        return Restored(path, True, {item.name: item for item in members} or {DEFAULT_ID: path})
    made = loader.file(path / CONSTRUCTOR)
    inner = [path / name for name in _MODULES if (path / name).is_dir()]
    if inner and not hasattr(made["class"], "forward_inference"):
        return _modules_alone(inner[0], loader)
    args, kwargs = made["ctor_args_and_kwargs"]
    names = kwargs.get("rl_module_specs") or getattr(args[0] if args else None, "modules", None)
    return Restored(path, True, {name: path / name for name in names} if names else {DEFAULT_ID: path})


def require_restored(entries: list[str], restored: list[Any], agents: list[Any]) -> None:
    """Refuse an artifact with an entry that is neither a policy that RLlib restores nor an agent."""
    unknown = [entry for entry in entries if entry not in map(str, [*restored, *agents])]
    if unknown:
        raise Refusal(
            "mismatch",
            f"The artifact has {unknown[:8]}, and RLlib restores only {list(restored)[:8]} from this checkpoint.",
        )
