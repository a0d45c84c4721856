"""RLlib's config, from any of the forms that it is stored in, as a plain tree that is safe to walk."""

import posixpath
from typing import Any

import numpy as np

from rlexport.exporter.safe_load.limits import MAX_NESTING
from rlexport.exporter.safe_load.stubs import Stub, class_name, kind_of

MAX_CONFIG_VALUES = 1_000_000


# AlgorithmConfig's attributes that `to_dict()` renames.
_DICT_KEYS = {
    "callbacks_class": "callbacks",
    "create_env_on_local_worker": "create_env_on_driver",
    "custom_evaluation_function": "custom_eval_function",
    "framework_str": "framework",
    "input_": "input",
    "lambda_": "lambda",
    "num_cpus_for_local_worker": "num_cpus_for_driver",
    "num_rollout_workers": "num_workers",
}
_MODEL_CONFIG_CLASS = "ray.rllib.core.rl_module.default_model_config.DefaultModelConfig"


def fields_of(stored: object) -> dict[Any, Any]:
    """Return the entries of a dict or of a dict subclass, or the attributes of any other object."""
    if isinstance(stored, Stub):
        return stored.entries or stored.attributes
    if stored is not None and not isinstance(stored, dict):
        raise ValueError(f"a dict was expected, and {kind_of(stored)} is stored")
    return stored or {}


def read_config(stored: object) -> dict[str, Any]:
    """Read a config dict or an AlgorithmConfig, under the keys of `to_dict()`."""
    config = plain_dict(stored)
    for attribute, key in _DICT_KEYS.items():
        if attribute in config:
            config[key] = config.pop(attribute)
    return config


def plain_dict(stored: object) -> dict[str, Any]:
    """Copy a dict or an object's attributes. What is cyclic, too deep or too large becomes a Stub."""
    left = MAX_CONFIG_VALUES
    above: list[int] = []

    def copy(value: Any) -> Any:
        nonlocal left
        if isinstance(value, Stub) and (value.entries or _is_model_config(value)):
            value = fields_of(value)
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, dict | list | tuple | set | frozenset | str):
            return value
        size = len(value) // 256 if isinstance(value, str) else len(value)
        if id(value) in above or len(above) >= MAX_NESTING or size > left:
            return Stub("a value past the reader's limits")
        left -= size
        if isinstance(value, set | frozenset | str):
            return value
        above.append(id(value))
        if isinstance(value, dict):
            result: Any = {key: copy(item) for key, item in value.items()}
        else:
            result = type(value)(map(copy, value))
        above.pop()
        return result

    return {key: value for key, value in fields_of(copy(fields_of(stored))).items() if isinstance(key, str)}


def _is_model_config(stub: Stub) -> bool:
    return stub.origin is not None and _MODEL_CONFIG_CLASS in stub.lineage()


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge as RLlib merges a policy's own config into the algorithm's: dicts key by key."""
    merged = dict(config)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = overridden(config[key], value) if both else value
    return merged


def differences(ours: dict[str, Any], theirs: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return, by dotted key, each value of `theirs` that `ours` has otherwise or lacks."""
    found: dict[str, Any] = {}
    for key, value in theirs.items():
        if isinstance(value, dict) and isinstance(ours.get(key), dict):
            found |= differences(ours[key], value, f"{prefix}{key}.")
        elif key not in ours or _comparable(ours[key]) != _comparable(value):
            found[f"{prefix}{key}"] = value
    return found


def _comparable(value: Any) -> Any:
    """Return a value that `==` can compare. Of a class, a function or an object, only the name counts."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, set | frozenset):
        return len(value)
    return class_name(value) or (value if value == value else "nan")


def path_text(stored: object) -> str | None:
    """Return a path that is stored as text or as one of pathlib's."""
    if isinstance(stored, Stub) and stored.name.startswith("pathlib."):
        is_text = stored.args and all(isinstance(part, str) for part in stored.args)
        return posixpath.join(*stored.args) if is_text else None
    return stored if isinstance(stored, str) else None


def agent_id(stored: object) -> str:
    """Return an agent's id as text. It may be anything hashable: an enum's member goes by its value."""
    if isinstance(stored, Stub) and stored.args:
        stored = stored.args[-1]
    return str(stored)


def env_name(config: dict[str, Any]) -> str | None:
    return class_name(config.get("env"))


def class_lineage(stored: object) -> list[str]:
    """Return a class's name and those of its known bases, each once."""
    if isinstance(stored, Stub):
        return list(dict.fromkeys(stored.lineage()))
    return [stored] if isinstance(stored, str) else []
