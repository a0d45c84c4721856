"""Between live Gym or Gymnasium spaces and the spec's JSON form, in which they cross to rlexport."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections import OrderedDict
from typing import Any

import numpy as np


def from_gym(space: Any) -> dict[str, Any]:
    """Return a space's JSON form, with a Box's bounds as arrays. One that has no such form is of the type None.

    It goes by class names, so that it needs neither package and takes both.
    """
    kinds, parts = {kind.__name__ for kind in type(space).__mro__}, getattr(space, "spaces", None)
    form: dict[str, Any] = {"type": None, "text": repr(space)[:200]}
    if "Box" in kinds:
        form.update(
            type="Box", shape=space.shape, dtype=str(np.dtype(space.dtype)), low=space.low, high=space.high
        )
    elif "Discrete" in kinds:
        form.update(type="Discrete", n=int(space.n), start=int(getattr(space, "start", 0)))
    elif "MultiDiscrete" in kinds and np.ndim(space.nvec) == 1 and not np.any(getattr(space, "start", 0)):
        form.update(type="MultiDiscrete", nvec=np.asarray(space.nvec).tolist())
    elif "MultiBinary" in kinds:
        form.update(type="MultiBinary", shape=[int(size) for size in space.shape])
    elif "Tuple" in kinds and parts:
        form.update(type="Tuple", spaces=[from_gym(item) for item in parts])
    elif "Dict" in kinds and parts:
        form.update(type="Dict", spaces={key: from_gym(item) for key, item in parts.items()})
    return form


def to_gym(space: dict[str, Any], spaces: Any = None) -> Any:
    """Make a live space from the module `spaces`, by default the one that this environment's RLlib uses."""
    spaces, kind = spaces or _spaces_module(), space["type"]
    if kind == "Dict":
        return spaces.Dict(OrderedDict((key, to_gym(item, spaces)) for key, item in space["spaces"].items()))
    if kind == "Tuple":
        return spaces.Tuple([to_gym(item, spaces) for item in space["spaces"]])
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
    """Return the `spaces` module of Gym or Gymnasium.

    RLlib checks classes, so with both installed it must be the one that RLlib imported.
    """
    preprocessors = sys.modules.get("ray.rllib.models.preprocessors")
    if preprocessors:
        return preprocessors.gym.spaces
    has_only_gym = importlib.util.find_spec("gym") and not importlib.util.find_spec("gymnasium")
    return importlib.import_module("gym.spaces" if has_only_gym else "gymnasium.spaces")
