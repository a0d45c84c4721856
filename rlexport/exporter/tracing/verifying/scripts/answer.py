"""The entry point: RLlib's answers to the request's episodes."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import ray

from ...scripts.gym_spaces import to_gym
from ...scripts.user_code import import_code
from .randomness import take_the_mode
from .release import stay_local
from .replay import Finished, Script
from .unpickling import Loader


def main(request: dict[str, Any]) -> dict[str, Any]:
    stay_local()
    if request["is_eager"]:  # RLlib would do this too late: unpickling a variable makes a graph.
        importlib.import_module("tensorflow").compat.v1.enable_eager_execution()
    if request["code"]:
        import_code(request["code"])
    if request["take_the_mode"]:
        take_the_mode(request["algorithms"][-1])
    request["spaces"] = {name: tuple(map(to_gym, pair)) for name, pair in request["spaces"].items()}
    script, loader = Script(request["episodes"]), Loader()
    # Only the RLModule stack needs torch for certain.
    sampler = importlib.import_module(
        ".module_sampler" if request["modules"] else ".policy_sampler", __package__
    )
    with contextlib.suppress(Finished):
        sampler.play(script, request, loader)
    return {"ray_version": ray.__version__, "answers": script.answers, "absent": sorted(loader.absent)}
