"""Stored config values as the guest takes them. Its `configs.revive` makes the marked ones real again."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from rlexport.errors import Error, shell_word
from rlexport.exporter.frontends.rllib.checkpoint.configs import path_text, plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.spaces import read_space
from rlexport.exporter.safe_load.stubs import Stub, class_name, kind_of
from rlexport.isolation.guest.configs import CLASS, NAME, OBJECT, PAIRS, PARTS, SPACE

_SCALARS = str | bytes | int | float | np.number | np.bool_ | None
# Objects may hold each other in a circle, so only this many are taken apart, and only this deep.
_MOST_OBJECTS, _MOST_LEVELS = 1000, 3


def plain_value(value: Any, key: str) -> Any:
    """Return a stored value with markers for what is not plain data. `key` is where it lies in the config."""
    objects_left = _MOST_OBJECTS

    def convert(value: Any, key: str, level: int) -> Any:
        nonlocal objects_left
        if isinstance(value, Mapping):
            items = [(name, convert(item, f"{key}.{_part(name)}", level)) for name, item in value.items()]
            if all(map(_is_plain_key, value)):
                return dict(items)
            pairs = [(convert(name, key, level), item) for name, item in items]
            return {OBJECT: ("a dict with objects for keys", key), PAIRS: pairs}
        if isinstance(value, list | tuple):
            parts = [convert(item, key, level) for item in value]
            return parts if isinstance(value, list) else tuple(parts)
        if isinstance(value, set | frozenset) and all(map(_is_plain_key, value)):
            return value
        marked = _marked(value, key)
        is_object = isinstance(value, Stub) and OBJECT in marked and isinstance(value.state, dict | None)
        if is_object and not value.elements and objects_left and level < _MOST_LEVELS:
            objects_left -= 1
            held = plain_dict({"arguments": value.args, "attributes": value.attributes})
            marked[PARTS] = [convert(held[name], key, level + 1) for name in ("arguments", "attributes")]
        return marked

    return convert(value, key, 0)


def _marked(value: Any, key: str) -> Any:
    if isinstance(value, str) and re.fullmatch(r"<class '.*'>", value):  # As JSON has it.
        return {NAME: (class_name(value), key)}
    if isinstance(value, _SCALARS) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        return value
    if isinstance(value, Stub) and value.origin is None:
        return {NAME: (value.name, key)}
    if isinstance(value, Stub) and value.name.startswith(("gym.spaces.", "gymnasium.spaces.")):
        try:
            return {SPACE: msgspec.to_builtins(read_space(value))}
        except Error:
            return {OBJECT: (kind_of(value), key)}
    if folder := path_text(value):  # The code may unpickle what is there, so the user must name it.
        return {OBJECT: (kind_of(value), key, shell_word(folder))}
    marked: dict[str, Any] = {OBJECT: (kind_of(value), key)}
    return {**marked, CLASS: value.name} if isinstance(value, Stub) else marked


def _is_plain_key(key: Any, levels: int = _MOST_LEVELS) -> bool:
    if isinstance(key, tuple | frozenset):
        return bool(levels) and all(_is_plain_key(part, levels - 1) for part in key)
    return isinstance(key, _SCALARS)


def _part(name: Any) -> str:
    return str(name) if isinstance(name, _SCALARS) else "KEY"
