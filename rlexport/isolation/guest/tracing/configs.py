"""The checkpoint's config, with what was a class or a space in it made real again."""

from __future__ import annotations

import sys
from typing import Any

from ..errors import Refusal
from ..project import Code, Unavailable
from ..spaces import to_gym

# The keys that mark such a value. Under NAME and OBJECT are what it was, and its place in the config,
# and perhaps a plain value to suggest.
NAME, SPACE, OBJECT = "rlexport.name", "rlexport.space", "rlexport.object"
_LAYERS = ("torch.nn.modules.activation", "torch.nn.functional")


def revive(value: Any, code: Code) -> Any:
    """Put classes and spaces back into a config.

    A name is looked up among torch's activations or in the user's code. No other module is imported for it.
    """
    if isinstance(value, (list, tuple)):
        return type(value)(revive(item, code) for item in value)
    if not isinstance(value, dict):
        return value
    if SPACE in value:
        return to_gym(value[SPACE])
    if NAME in value:
        place, _, name = value[NAME][0].rpartition(".")
        found = getattr(sys.modules.get(place), name, None) if place in _LAYERS else None
        try:
            found = found or code.find(value[NAME][0])
        except Unavailable as failure:
            return _Placeholder(*value[NAME], failure=failure)
        if callable(found):
            return found
        return _Placeholder(*value[NAME], advice="Give the one file that defines it with --code, or give")
    if OBJECT in value:
        return _Placeholder(*value[OBJECT])
    return {key: revive(item, code) for key, item in value.items()}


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
    ) -> None:
        self._failure = failure
        self._message = (
            f"The model uses {key}, which is {name} in the checkpoint, and pickled objects are never rebuilt. "
            f"{advice} a plain value with --set {key}={example}"
        )

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise self._failure or Refusal("needs-settings", self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __int__ = __float__ = __index__ = __eq__ = (
        _refuse
    )
    __hash__ = object.__hash__
