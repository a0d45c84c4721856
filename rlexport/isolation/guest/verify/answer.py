"""The entry point: RLlib's answers to the request's episodes."""

from __future__ import annotations

import contextlib
import importlib
import json
from pathlib import Path
from typing import Any

import ray

from ..envs.making import CHECKPOINT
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
        script.wrap = lambda env, config: wrapped(
            env, request["wrappers"], {**config, CHECKPOINT: request["checkpoint"]}, request["after_wrapper"]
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


def _written_by(checkpoint: Path, loader: Loader) -> Any:
    """Return the release that the checkpoint names, or None."""
    for name in ("rllib_checkpoint.json", "metadata.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return str(json.loads((checkpoint / name).read_bytes())["ray_version"])
    return tune_metadata(checkpoint, loader).get("ray_version")
