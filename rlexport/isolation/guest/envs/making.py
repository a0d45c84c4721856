"""From what the user names to a live environment."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from contextlib import suppress
from functools import reduce
from typing import Any

from ..configs import ModuleCode, revive
from ..errors import Refusal
from ..importing import import_source

CHECKPOINT = "rlexport.checkpoint"  # In a config, it becomes the attribute `checkpoint` instead of a key.
_CONFIG_NAMES = ("config", "env_config", "env_context", "cfg", "context", "ctx", "_")
_FORMS = "Give a Gymnasium id, MODULE:CALLABLE or FILE.py:CALLABLE."


class EnvContext(dict):  # type: ignore[type-arg]
    """A config with the attributes of RLlib's. Only `vector_index` varies: no return may depend on the worker."""

    worker_index = num_workers = vector_index = 0
    remote = recreated_worker = False
    checkpoint: str | None = None  # The one that is being converted, for --wrappers.


def is_env(thing: Any) -> bool:
    return hasattr(thing, "step") and hasattr(thing, "reset") and not inspect.isclass(thing)


def make_env(source: Any, config: dict[str, Any], copy: int, *, config_is_optional: bool = False) -> Any:
    """Return a live environment. With `config_is_optional`, a callable gets only the keywords that it takes."""
    if is_env(source):
        return source
    if isinstance(source, str):
        source = _resolve(source)
    if CHECKPOINT in config:
        config = revive(config, ModuleCode(getattr(source, "__module__", None)))
    context = EnvContext(config)
    context.vector_index, context.checkpoint = copy, context.pop(CHECKPOINT, None)
    env = _from_id(source, context) if isinstance(source, str) else _call(source, context, config_is_optional)
    if not is_env(env):
        raise Refusal("bad-argument", f"The callable gave a {type(env).__name__}, which is no environment.")
    if hasattr(env, "agent_iter"):
        raise Refusal(
            "unsupported",
            "This environment has PettingZoo's AEC API. Name its `parallel_env`, or wrap it in RLlib's PettingZooEnv.",
        )
    if any(kind.__name__ in ("VectorEnv", "VecEnv") for kind in type(env).__mro__):
        raise Refusal(
            "unsupported", "This is a vector of environments. Give a single one: --envs N makes the copies."
        )
    return env


def registered_creator(name: Any) -> Any:
    """Return what `ray.tune.register_env` got for this name in this process, or else the name."""
    registry = sys.modules.get("ray.tune.registry")
    if registry and isinstance(name, str) and registry._global_registry.contains(registry.ENV_CREATOR, name):
        return registry._global_registry.get(registry.ENV_CREATOR, name)
    return name


def _resolve(text: str) -> Any:
    """Return the callable that a text names, or else an id, which may be registered by now."""
    where, _, name = text.strip().rpartition(":")
    if not where:
        return registered_creator(name)
    module = import_environment(where)
    with suppress(AttributeError):
        found = reduce(getattr, name.split("."), module)
        if callable(found):
            return found
    return registered_creator(name)


def import_environment(where: str) -> Any:
    is_file = where.endswith(".py")
    if not is_file and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = import_source(where)
    if module is None and is_file:
        raise Refusal("not-found", f"The environment's file {where!r} does not exist.")
    if module is None:
        raise Refusal("not-found", f"There is no module {where!r} in {os.getcwd()} or installed. {_FORMS}")
    return module


def _call(creator: Any, config: dict[str, Any], config_is_optional: bool) -> Any:
    """Call what makes the environment.

    RLlib's creators take the config whole. Gymnasium's and PettingZoo's take keywords.
    """
    try:
        parameters = dict(inspect.signature(creator).parameters)
    except ValueError:  # A class written in C.
        parameters = {}
    first = next(iter(parameters.values()), None)
    if first and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        required = first.default is first.empty and first.name not in config
        if required or first.name in _CONFIG_NAMES:
            return creator(config)
    if config_is_optional and not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        config = {key: value for key, value in config.items() if key in parameters}
    return creator(**config)


def _from_id(name: str, config: dict[str, Any]) -> Any:
    problems = []
    for package in ("gymnasium", "gym"):
        try:
            gym = importlib.import_module(package)
        except ImportError:
            continue
        if package == "gymnasium" and name not in gym.envs.registry:
            with suppress(ImportError):
                importlib.import_module("ale_py")  # It registers the Atari games.
        try:
            return gym.make(name, **config)
        except gym.error.Error as error:
            problems.append(f"{package}: {error}")
    if not problems:
        raise Refusal(
            "needs-extra",
            f"Making {name!r} needs gymnasium or gym, and {sys.executable} has neither. "
            "Install rlexport's `eval` extra: pip install '.[eval]' in its source folder.",
        )
    raise Refusal(
        "not-found", f"The environment {name[:200]!r} can't be made ({' '.join(problems)}) {_FORMS}"
    )
