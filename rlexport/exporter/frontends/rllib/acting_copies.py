"""Which RLModules an EnvRunner builds with `inference_only`, by which a user's module may act otherwise."""

from typing import Any

from rlexport.exporter.frontends.rllib.checkpoint.configs import fields_of
from rlexport.exporter.frontends.rllib.checkpoint.specs import DEFAULT_ID
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.safe_load.stubs import Stub


def acting_copies(context: Context) -> tuple[list[str], bool]:
    """Return the ids of the policy's modules that get the flag, and whether that is a guess.

    All do, except that in a multi-agent run a module that a MultiRLModuleSpec lists keeps its own.
    """
    config, container = context.stored.config, context.stored.container
    names = list(container.modules) if container else [context.policy_id]
    policies, spec = config.get("policies"), config.get("_rl_module_spec", "")
    is_single_agent = isinstance(policies, dict | list | tuple | set) and list(policies) == [DEFAULT_ID]
    listed = _fields(_fields(spec).get("rl_module_specs") or _fields(spec).get("module_specs"))
    flags = {str(name): _fields(item).get("inference_only") for name, item in listed.items()}
    if is_single_agent:
        flags = {}
    elif container and not flags:  # Only such a spec names a container.
        flags = dict.fromkeys(names, False)
    if context.settings.is_given("inference_only"):
        flags[context.policy_id] = context.settings.flag("inference_only", True)
    is_guess = isinstance(spec, str) and not (flags or is_single_agent)
    return [name for name in names if flags.get(name, True)], is_guess


def _fields(stored: object) -> dict[Any, Any]:
    """Return an object's fields. JSON keeps only its text, which has none."""
    return fields_of(stored) if isinstance(stored, Stub | dict) else {}
