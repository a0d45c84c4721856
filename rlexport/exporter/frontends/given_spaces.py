"""The `spaces` argument and the --spaces file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.exporter.safe_load.limits import MAX_NESTING
from rlexport.formats.spaces import Space, SpacePair
from rlexport.formats.spaces.gym import from_gym
from rlexport.storage.paths import local_path

_MAX_FILE_BYTES = 2**26
_TYPES = {kind.__name__.lower(): kind.__name__ for kind in get_args(Space)}
_FORM = '{"observation": SPACE, "action": SPACE}, or that under each policy\'s id'


def read_spaces(given: Any) -> dict[str | None, SpacePair]:
    """Return the given spaces by policy id. The key None stands for every policy."""
    if isinstance(given, str | os.PathLike):
        given = _read_file(local_path(given, "--spaces"))
    if (
        isinstance(given, Mapping)
        and isinstance(given.get("spaces"), Mapping)
        and not _is_pair(given["spaces"])
    ):
        given = given["spaces"]
    if _is_pair(given):
        return {None: _pair(given, "spaces")}
    if not isinstance(given, Mapping) or not given or not all(map(_is_pair, given.values())):
        found = f"the keys {listing(given)}" if isinstance(given, Mapping) else brief(given)
        raise Error("bad-argument", f"The spaces must be {_FORM}. Found {found}.")
    return {str(name): _pair(pair, f"spaces[{brief(name)}]") for name, pair in given.items()}


def _read_file(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise Error(
                "too-large", f"{path} is past the limit of {_MAX_FILE_BYTES >> 20} MiB for a spaces file."
            )
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise Error("not-found", f"The spaces file {path} can't be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise Error("bad-argument", f"The spaces file {path} is not valid JSON: {error}.") from error


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in items]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {brief(max(keys, key=keys.count))} is there twice")
    return dict(items)


def _sides(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value.get(side, value.get(f"{side}_space")) for side in ("observation", "action")]
    return list(value) if isinstance(value, list | tuple) else []


def _is_pair(value: Any) -> bool:
    sides = _sides(value)
    return len(sides) == 2 and all(side is not None and not _is_pair(side) for side in sides)


def _pair(value: Any, where: str) -> SpacePair:
    observation, action = _sides(value)
    return _space(observation, f"{where}: the observation space"), _space(
        action, f"{where}: the action space"
    )


def _space(value: Any, where: str) -> Space:
    if hasattr(value, "sample"):
        return from_gym(value)
    try:
        space: Space = msgspec.convert(_tidy(value), Space)
    except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
        raise Error("bad-argument", f"{where} is not valid: {error}.") from error
    return space


def _tidy(value: Any, depth: int = 0) -> Any:
    """Take bounds as people write them: nested lists, arrays, and any spelling of infinity."""
    if not isinstance(value, Mapping):
        return value
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    tidy = dict(value)
    for key in ("low", "high"):
        if key in tidy:
            flat = np.array(tidy[key], np.float64).ravel()
            if np.isnan(flat).any():
                raise ValueError(f'`{key}` must hold numbers, "inf" or "-inf"')
            bound = [item if np.isfinite(item) else str(item) for item in flat.tolist()]
            tidy[key] = bound[0] if len(bound) == 1 else bound or 0
            if np.ndim(value[key]) and "shape" not in tidy:
                tidy["shape"] = list(np.shape(value[key]))
    tidy["type"] = _TYPES.get(str(tidy.get("type")).strip().lower(), tidy.get("type"))
    if tidy["type"] not in _TYPES.values():
        raise ValueError(f"`type` is {brief(tidy['type'])}, and must be one of {', '.join(_TYPES.values())}")
    if isinstance(tidy.get("shape"), int):
        tidy["shape"] = [tidy["shape"]]
    inner = tidy.get("spaces")
    if isinstance(inner, Mapping):
        tidy["spaces"] = {key: _tidy(item, depth + 1) for key, item in inner.items()}
    elif isinstance(inner, list | tuple):
        tidy["spaces"] = [_tidy(item, depth + 1) for item in inner]
    return tidy
