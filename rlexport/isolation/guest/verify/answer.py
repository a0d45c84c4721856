"""The entry point: RLlib's answers to the request's episodes."""

from __future__ import annotations

import contextlib
import enum
import importlib
import json
from pathlib import Path
from typing import Any

import ray

from ..envs.making import CHECKPOINT, import_environment
from ..project import open_code
from ..spaces import to_gym
from .policy_files import tune_metadata
from .randomness import take_the_mode
from .release import stay_local
from .replay import Finished, Script
from .restoring import restore
from .unpickling import Loader
from .wrapping import wrapped


def main(request: dict[str, Any]) -> dict[str, Any]:
    """Return RLlib's answers to the request's episodes.

    A sampler adds to the result: the `policies` that RLlib restores, whether the checkpoint `has_own_config`,
    the entries `without_spaces` in it, and whether a preprocessor `flattens` the observation.
    """
    stay_local()
    if request["framework"] == "tf2":  # RLlib would do this too late: unpickling a variable makes a graph.
        importlib.import_module("tensorflow").compat.v1.enable_eager_execution()
    if request["code"]:
        open_code(request["code"])
    if request["take_the_mode"]:
        take_the_mode(request["algorithm"])
    request["spaces"] = {name: tuple(map(to_gym, pair)) for name, pair in request["spaces"].items()}
    script, loader = Script(request["episodes"]), Loader()
    if request["wrappers"]:
        module = _import_environment(request["wrappers"])
        script.wrap = lambda env, config: wrapped(
            env,
            request["wrappers"],
            {**_with_own_enums(config, module), CHECKPOINT: request["checkpoint"]},
            request["after_wrapper"],
        )
    loader.stand_in_for_rllibs_pickle()
    restored = restore(Path(request["checkpoint"]), loader)
    # Only the RLModule stack needs torch for certain.
    sampler = importlib.import_module(
        ".module_sampler" if restored.has_modules else ".policy_sampler", __package__
    )
    facts = {"ray_version": ray.__version__, "written_by": _written_by(restored.path, loader)}
    with contextlib.suppress(Finished):
        sampler.play(script, request, restored, loader, facts)
    return {**facts, "answers": script.answers, "absent": sorted(loader.absent)}


def _import_environment(source: str) -> Any:
    """Import the environment's module, since the config may name its classes. An id has none."""
    where = source.strip().rpartition(":")[0]
    return import_environment(where) if where else None


def _with_own_enums(value: Any, module: Any) -> Any:
    """Replace the enums of a training script, which unpickle as copies, by the module's own."""
    if type(value) in (list, tuple, set):
        return type(value)(_with_own_enums(item, module) for item in value)
    if type(value) is dict:
        return {_with_own_enums(key, module): _with_own_enums(item, module) for key, item in value.items()}
    is_copy = isinstance(value, enum.Enum) and type(value).__module__ == "__main__"
    return getattr(module, type(value).__name__, type(value))(value.value) if is_copy else value


def _written_by(checkpoint: Path, loader: Loader) -> Any:
    """Return the release that the checkpoint names, or None."""
    for name in ("rllib_checkpoint.json", "metadata.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return str(json.loads((checkpoint / name).read_bytes())["ray_version"])
    return tune_metadata(checkpoint, loader).get("ray_version")
