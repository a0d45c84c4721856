"""The config that a custom model is built from, as plain data that a child process can take."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from rlexport.exporter.describing.context import Context
from rlexport.exporter.reading.records import Record, class_name, kind_of
from rlexport.exporter.reading.spaces import read_space
from rlexport.exporter.tracing.scripts.configs import NAME, OBJECT, SPACE
from rlexport.formats.errors import Error

# What RLlib reads while it builds a model. SAC's sections were renamed, so each goes under both names.
_KEYS = (
    "model", "hiddens", "dueling", "num_atoms", "noisy", "sigma0", "v_min", "v_max", "exploration_config",
    "twin_q", "initial_alpha", "target_entropy", "use_state_preprocessor",
)  # fmt: skip
_SECTIONS = (("policy_model", "policy_model_config"), ("Q_model", "q_model_config"))
_CLASS_OPTIONS = ("custom_model", "custom_action_dist")


def model_config(context: Context) -> dict[str, Any]:
    """The stored options with --set over them. The child adds its RLlib's defaults."""
    stored = context.stored
    config = {key: _plain(stored.config[key], key) for key in _KEYS if key in stored.config}
    if stored.model_config is not None or not isinstance(config.get("model"), dict):
        config["model"] = _plain(stored.model_config or {}, "model")
    for names in _SECTIONS:
        sections = [stored.config[name] for name in names if isinstance(stored.config.get(name), dict)]
        config |= dict.fromkeys(names, _plain(sections[-1] if sections else {}, names[0]))
    for key, value in context.hints.settings.items():
        *parents, last = key.split(".")
        if key.partition(".")[0] in (*_KEYS, *config) and context.settings.is_given(key):
            place = config
            for parent in parents:
                if not isinstance(place.get(parent), dict) or place[parent].keys() & {NAME, OBJECT, SPACE}:
                    place[parent] = {}
                place = place[parent]
            place[last] = _plain(value, key)
    return config


def custom_classes(config: dict[str, Any]) -> dict[str, str]:
    """What the config calls each of the user's classes, by dotted key."""
    sections = ("model", *(name for names in _SECTIONS for name in names))
    options = {f"{name}.{option}": config[name].get(option) for name in sections for option in _CLASS_OPTIONS}
    return {
        key: str(value[NAME][0] if isinstance(value, dict) and NAME in value else value)
        for key, value in options.items()
        if value
    }


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        items = ((name, item) for name, item in value.items() if isinstance(name, str | int | float | None))
        return {name: _plain(item, f"{key}.{name}") for name, item in items}
    if isinstance(value, list | tuple):
        parts = [_plain(item, key) for item in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, str) and re.fullmatch(r"<class '.*'>", value):  # As JSON has it.
        return {NAME: (class_name(value), key)}
    if isinstance(value, Record) and value.origin is None:
        return {NAME: (value.name, key)}
    if isinstance(value, Record) and value.name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        try:
            return {SPACE: msgspec.to_builtins(read_space(value))}
        except Error:
            return {OBJECT: (kind_of(value), key)}
    if isinstance(value, str | bytes | int | float | np.number | np.bool_ | None):
        return value
    is_numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return value if is_numbers else {OBJECT: (kind_of(value), key)}
