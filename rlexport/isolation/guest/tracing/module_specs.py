"""The spec of one RLModule, with its classes from RLlib or from the user's code."""

from __future__ import annotations

import importlib
import inspect
import re
from typing import Any

from ..configs import revive
from ..errors import Refusal
from ..project import Code, descends_from
from ..spaces import to_gym
from .messages import Member

# The only names that are imported on a checkpoint's word.
_STOCK = re.compile(r"(ray\.rllib\.algorithms\.\w+(?:\.torch)?\.\w+_(?:module|catalog))\.(\w+)")


def module_spec(member: Member, code: Code, inference_only: bool, is_only: bool | None) -> Any:
    """Return a module's RLModuleSpec. `is_only` is as `Code.find_class` takes it."""
    from ray.rllib.core.rl_module import rl_module

    module_class = _class(code, "RLModule", member.module_class, is_only)
    catalog_class = _class(code, "Catalog", member.catalog_class, is_only) if member.catalog_class else None
    spec_class = getattr(rl_module, "RLModuleSpec", None) or rl_module.SingleAgentRLModuleSpec
    accepted = inspect.signature(spec_class).parameters
    config_key = "model_config" if "model_config" in accepted else "model_config_dict"
    options = {
        "module_class": module_class,
        "observation_space": to_gym(member.observation_space) if member.observation_space else None,
        "action_space": to_gym(member.action_space) if member.action_space else None,
        "catalog_class": catalog_class,
        config_key: revive(member.model_config, code),
    }
    if "inference_only" in accepted:
        options["inference_only"] = inference_only
    elif inference_only:
        options["model_config_dict"]["_inference_only"] = True
    return spec_class(**options)


def _class(code: Code, base: str, recorded: str, is_only: bool | None) -> Any:
    stock = _STOCK.fullmatch(recorded)
    if not stock:
        return code.find_class(base, recorded, is_only=is_only)
    try:
        found = getattr(importlib.import_module(stock[1]), stock[2], None)
    except ModuleNotFoundError:
        found = None
    if not descends_from(found, base):
        raise Refusal(
            "needs-code",
            f"This environment's Ray has no {recorded}. Name the training environment with --python PATH.",
        )
    return found
