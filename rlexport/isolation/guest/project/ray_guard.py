"""Keeping the user's code from starting Ray or training, and answering RLlib's registry from that code."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import traceback
from typing import Any, Callable

from ..errors import Refusal

_CATEGORIES = {
    "rllib_model": "ModelV2",
    "rllib_action_dist": "ActionDistribution",
    "rllib_preprocessor": "Preprocessor",
}
_TRAINABLES = ("ray.tune.trainable", "ray.tune.trainable.trainable")


class RayGuard:
    """Changes Ray as soon as something imports it. Code that needs no Ray doesn't pay for it.

    Args:
        environment: Holds only while Ray's modules import, so the user's own `try_import_tf` still works.
        is_importing: Whether a top-level statement of the user's is running.
        find: Returns the class for a base and a name that nothing has registered.
    """

    def __init__(
        self, environment: dict[str, str], is_importing: Callable[[], bool], find: Callable[[str, str], Any]
    ) -> None:
        self._environment, self._is_importing, self._find = environment, is_importing, find
        self._plain_import = builtins.__import__
        self._changed: list[Any] = []

    def install(self) -> None:
        vars(builtins)["__import__"] = self._import
        self._disarm()

    def _import(self, name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] != "ray":
            return self._plain_import(name, *arguments, **options)
        added = {key: value for key, value in self._environment.items() if key not in os.environ}
        os.environ.update(added)
        try:
            return self._plain_import(name, *arguments, **options)
        finally:
            for key in added:
                os.environ.pop(key, None)
            self._disarm()

    def _disarm(self) -> None:
        for owner in ("ray", "ray.worker", "ray._private.worker"):
            if _member(owner, "init"):
                vars(sys.modules[owner])["init"] = _refuse
        for trainable in (_member(owner, "Trainable") for owner in _TRAINABLES):
            if trainable and trainable not in self._changed:
                self._changed.append(trainable)
                self._forbid_training(trainable)
        registry = _member("ray.tune.registry", "_global_registry")
        if registry and registry not in self._changed:
            self._changed.append(registry)
            self._answer_for(registry)

    def _forbid_training(self, trainable: Any) -> None:
        """An algorithm without workers trains with no cluster, so `ray.init` alone would not stop it."""
        construct = trainable.__init__

        @functools.wraps(construct)
        def guarded(*arguments: Any, **options: Any) -> None:
            if self._is_importing():
                _refuse()
            construct(*arguments, **options)

        trainable.__init__ = guarded

    def _answer_for(self, registry: Any) -> None:
        """Make each registration when it is asked for, so that only the files of those classes are imported."""
        get = registry.get

        def get_or_find(category: str, key: str) -> Any:
            if category in _CATEGORIES and not registry.contains(category, key):
                return self._find(_CATEGORIES[category], key)
            return get(category, key)

        registry.get = get_or_find


def registered_class(base: str, name: str) -> Any:
    """Return what the code that has run so far registered under a name, or None."""
    registry = _member("ray.tune.registry", "_global_registry")
    category = next((key for key, value in _CATEGORIES.items() if value == base), None)
    is_known = registry and category and registry.contains(category, name)
    return registry.get(category, name) if is_known else None


def _member(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _refuse(*_: Any, **__: Any) -> None:
    frames = traceback.extract_stack()[:-1]
    caller = [frame for frame in frames if frame.name == "<module>"][-1]
    raise Refusal(
        "code-failed",
        f"The code would start Ray, from {caller.filename}, line {caller.lineno}. "
        'Put training under `if __name__ == "__main__":`, or move the model to a file of its own.',
    )
