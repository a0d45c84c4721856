"""Spaces as gym, Gymnasium and RLlib have stored them: pickled objects, or RLlib's own dicts."""

from typing import Any

import numpy as np

from rlexport.errors import Error, brief
from rlexport.exporter.safe_load.constructors import as_array, as_shape, numeric_dtype
from rlexport.exporter.safe_load.limits import Budget, PastLimit
from rlexport.exporter.safe_load.stubs import Stub, kind_of
from rlexport.formats.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, box

_SERIALIZED_KINDS = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "multi-binary": "MultiBinary",
    "multi-discrete": "MultiDiscrete",
    "repeated": "Repeated",
    "simplex": "Simplex",
    "text": "Text",
    "tuple": "Tuple",
}
_OWN_FIELDS = {
    "Box": {"low", "high", "bounded_below", "bounded_above"},
    "Discrete": {"n", "start"},
    "MultiDiscrete": {"nvec"},
}
_FLEX_DICT = "ray.rllib.utils.spaces.flexdict.FlexDict"


def is_space(stored: object) -> bool:
    """Return whether this is a stored space. None is not, nor the text that JSON makes of one."""
    return isinstance(stored, Stub) or (isinstance(stored, dict) and "space" in stored)


def read_space(stored: Any) -> Space:
    return _space(stored, Budget("a space"), 0)


def before_preprocessing(stored: Any) -> Any:
    """Return the stored space that a preprocessor flattened into this one, or else this one."""
    budget, depth = Budget("a space"), 0
    while True:
        budget.visit(depth := depth + 1)
        original = (stored.attributes if isinstance(stored, Stub) else stored).get("original_space")
        if original is None:
            return stored
        stored = original


def dict_members(stored: Any) -> dict[Any, Any] | None:
    """Return the members of a Dict, as they are stored and whatever their keys, or None for another space."""
    kind, fields = _kind_and_fields(stored)
    return dict(fields["spaces"]) if kind == "Dict" else None


def _kind_and_fields(stored: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(stored, Stub):
        if stored.name == _FLEX_DICT:
            return "Dict", stored.attributes
        if stored.name.startswith(("gym.spaces.", "gymnasium.spaces.")):
            return stored.short_name, stored.attributes
        return _base_kind(stored.attributes) or f"{stored.name} (a class of its own)", stored.attributes
    if not isinstance(stored, dict):
        raise ValueError(f"a space is stored as {kind_of(stored)}")
    fields = stored["space"] if isinstance(stored["space"], dict) else stored
    if not isinstance(kind := fields["space"], str):
        raise ValueError(f"a space's kind is stored as {kind_of(kind)}")
    return _SERIALIZED_KINDS.get(kind, kind), fields


def _base_kind(fields: dict[Any, Any]) -> str | None:
    """Return the standard space that a subclass derives from, by the fields that its constructor sets."""
    if isinstance(members := fields.get("spaces"), dict | tuple):
        return "Dict" if isinstance(members, dict) else "Tuple"
    return next((kind for kind, own in _OWN_FIELDS.items() if own <= fields.keys()), None)


def _space(stored: Any, budget: Budget, depth: int) -> Space:
    budget.visit(depth)
    kind, fields = _kind_and_fields(stored)
    match kind:
        case "Box":
            low, high = as_array(fields["low"]), as_array(fields["high"])
            if low.shape != high.shape:
                raise ValueError(f"a Box has bounds of the shapes {low.shape} and {high.shape}")
            budget.count(low.size)
            if not low.size and not depth:
                raise _unsupported("A Box with no elements")
            dtype = numeric_dtype(fields.get("dtype"))
            return box(low, high, low.shape, low.dtype if dtype is None else dtype)
        case "Discrete":
            (count,), start = _sizes(fields["n"]), int(fields.get("start", 0))
            if abs(start) > 2**31:
                raise _unsupported("A Discrete that starts beyond 2**31")
            return Discrete(count, start)
        case "MultiDiscrete":
            if as_array(fields["nvec"]).ndim != 1:
                raise _unsupported("A MultiDiscrete whose nvec is not a flat list")
            if fields.get("start") is not None and as_array(fields["start"]).any():
                raise _unsupported("A MultiDiscrete with a start other than 0")
            budget.count(len(nvec := _sizes(fields["nvec"])))
            return MultiDiscrete(nvec)
        case "MultiBinary":
            return MultiBinary(as_shape(_sizes(fields["n"])))
        case "Tuple" | "Dict" if not len(fields["spaces"]):
            raise _unsupported(f"An empty {kind}")
        case "Tuple":
            return Tuple(tuple(_space(item, budget, depth + 1) for item in fields["spaces"]))
        case "Dict":
            for key in fields["spaces"]:
                if not isinstance(key, str):
                    raise _unsupported(f"A Dict with a key of type {kind_of(key)} and not str")
            return Dict({key: _space(item, budget, depth + 1) for key, item in fields["spaces"].items()})
    raise _unsupported(f"The space {brief(kind, 160)}")


def _sizes(stored: Any) -> tuple[int, ...]:
    sizes = as_array(stored).ravel()
    if sizes.size > 2**20:
        raise PastLimit("a discrete space has more than 1,048,576 entries")
    if not sizes.size or not np.all((sizes >= 1) & (sizes.astype(np.float64) <= 2**31)):
        raise _unsupported("A discrete space whose size is not from 1 to 2**31")
    return tuple(int(size) for size in sizes)


def _unsupported(what: str) -> Error:
    return Error(
        "unsupported",
        f"{what} is not supported. Supported are Box, Discrete, MultiDiscrete, MultiBinary, and Tuples and "
        "Dicts of them.",
    )
