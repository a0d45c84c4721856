"""The checkpoint's config, with what was a class, a space or an object in it made real again."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import inspect
import sys
from typing import Any

import numpy as np

from .errors import Refusal
from .project import Code, Unavailable
from .spaces import to_gym

# The keys that mark such a value. Under NAME and OBJECT are what it was, and its place in the config,
# and perhaps a plain value to suggest.
NAME, SPACE, OBJECT = "rlexport.name", "rlexport.space", "rlexport.object"
# What may stand beside OBJECT: its class's dotted name, its arguments and attributes, or a dict's items.
CLASS, PARTS, PAIRS = "rlexport.class", "rlexport.parts", "rlexport.pairs"
_LAYERS = ("torch.nn.modules.activation", "torch.nn.functional")
_HELD_BY_A_LAYER = ("_modules", "_parameters", "_buffers")


class ModuleCode:
    """Stands for `Code` where the user named one module, as for an environment. It imports nothing."""

    def __init__(self, module: str | None) -> None:
        self._names = vars(sys.modules[module]) if module in sys.modules else {}

    def find(self, recorded: str) -> Any:
        place, _, name = recorded.rpartition(".")
        for item in self._names.values():
            is_definition = inspect.isclass(item) or inspect.isfunction(item)
            if is_definition and item.__name__ == name and place in ("__main__", item.__module__):
                return item
        return None


def revive(value: Any, code: Code | ModuleCode) -> Any:
    """Put classes, spaces and objects that only hold data back into a config.

    A name is looked up among torch's activations, NumPy's types and ufuncs, or in the user's code.
    No other module is imported for it.
    """
    if type(value) in (list, tuple):
        return type(value)(revive(item, code) for item in value)
    if type(value) is not dict:
        return value
    if SPACE in value:
        return to_gym(value[SPACE])
    if NAME in value:
        try:
            found = _harmless(value[NAME][0]) or code.find(value[NAME][0])
        except Unavailable as failure:
            return _Placeholder(*value[NAME], failure=failure)
        if callable(found):
            return found
        return _Placeholder(*value[NAME], advice=_advice(code))
    if OBJECT in value:
        return _object(value, code)
    return {key: revive(item, code) for key, item in value.items()}


def _object(marked: dict[str, Any], code: Code | ModuleCode) -> Any:
    """Return an enum's member, a named tuple, a dataclass or the like, or else a placeholder."""
    recorded = marked.get(CLASS, "")
    kind: Any = _imported(recorded)
    with contextlib.suppress(Refusal, ValueError, TypeError):  # It may have changed, or hold a placeholder.
        if PAIRS in marked:
            return dict(revive(marked[PAIRS], code))
        own = kind if kind in (argparse.Namespace, range) else code.find(recorded)
        kind = own or kind
        if PARTS in marked and isinstance(kind, type):
            arguments, attributes = revive(marked[PARTS], code)
            if issubclass(kind, enum.Enum):
                return kind(*arguments[:1])
            if own is range or (own and issubclass(own, tuple) and hasattr(own, "_fields")):
                return own(*arguments)
            holds_data = dataclasses.is_dataclass(own) or own is argparse.Namespace
            if holds_data and not hasattr(own, "__setstate__"):
                made = object.__new__(own)
                vars(made).update(attributes)
                return made
    if isinstance(kind, type) or len(marked[OBJECT]) > 2 or not recorded:
        return _Placeholder(*marked[OBJECT], kind=kind if isinstance(kind, type) else None)
    return _Placeholder(*marked[OBJECT], advice=_advice(code))


def _advice(code: Code | ModuleCode) -> str:
    if isinstance(code, ModuleCode):
        return "Import its definition by name in the environment's file, or give"
    return "Give the one file that defines it with --code, or give"


def _harmless(recorded: str) -> Any:
    found = _imported(recorded)
    is_numpys = isinstance(found, np.ufunc) or (isinstance(found, type) and issubclass(found, np.generic))
    return found if is_numpys or recorded.rpartition(".")[0] in _LAYERS else None


def _imported(recorded: str) -> Any:
    place, _, name = recorded.rpartition(".")
    return getattr(sys.modules.get(place), "__dict__", {}).get(name)


def merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


class _Placeholder:
    """An object that only unpickling would give. It may be passed around, but not used."""

    def __init__(
        self,
        name: str,
        key: str,
        example: str = "VALUE",
        *,
        advice: str = "Give",
        failure: Refusal | None = None,
        kind: type | None = None,
    ) -> None:
        self._failure, self._kind = failure, kind
        self._message = (
            f"The code uses {key}, which is {name} in the checkpoint. It can't be rebuilt without unpickling. "
            f"{advice} a plain value with --set {key}={example}"
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real object's, so that `isinstance` takes the branch that it took in training."""
        return self._kind or _Placeholder

    def __deepcopy__(self, _: Any) -> _Placeholder:
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise self._failure or Refusal("needs-settings", self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in _HELD_BY_A_LAYER:
            raise AttributeError(name)
        return self._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __int__ = __float__ = __index__ = _refuse
    __eq__ = __hash__ = __fspath__ = _refuse
