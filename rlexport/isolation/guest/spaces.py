"""Spaces from the spec's form, in whichever of Gym and Gymnasium this environment uses."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections import OrderedDict
from typing import Any

import numpy as np


def to_gym(space: dict[str, Any]) -> Any:
    spaces, kind = _spaces_module(), space["type"]
    if kind == "Dict":
        return spaces.Dict(OrderedDict((key, to_gym(item)) for key, item in space["spaces"].items()))
    if kind == "Tuple":
        return spaces.Tuple([to_gym(item) for item in space["spaces"]])
    if kind == "Discrete":
        return spaces.Discrete(space["n"], **({"start": space["start"]} if space["start"] else {}))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(list(space["nvec"]))
    shape = tuple(space["shape"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    low, high = (_bound(space[side], shape, np.dtype(space["dtype"])) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=np.dtype(space["dtype"]).type)


def _bound(bound: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    values = np.broadcast_to(np.array(bound, np.float64), int(np.prod(shape))).reshape(shape)
    if dtype.kind in "iu":  # The largest int64 is no float64, and would wrap.
        values = np.clip(values, np.iinfo(dtype).min, np.floor(np.nextafter(np.iinfo(dtype).max + 1.0, 0)))
    return np.array(values, dtype)


def _spaces_module() -> Any:
    """RLlib checks classes, so with both installed it must be the one that RLlib imported."""
    preprocessors = sys.modules.get("ray.rllib.models.preprocessors")
    if preprocessors:
        return preprocessors.gym.spaces
    has_only_gym = importlib.util.find_spec("gym") and not importlib.util.find_spec("gymnasium")
    return importlib.import_module("gym.spaces" if has_only_gym else "gymnasium.spaces")
