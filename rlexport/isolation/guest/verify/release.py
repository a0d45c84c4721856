"""The installed RLlib: its names, wherever this release keeps them, and how it is kept from starting a cluster."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any
from unittest import mock

import ray
import ray.rllib

from ..errors import Refusal

RELEASE = tuple(int(part) for part in ray.__version__.split(".")[:2])
DEFAULT_ID = "default_policy"
gym: Any = importlib.import_module("gymnasium" if RELEASE >= (2, 3) else "gym")


def lookup(*places: str) -> Any:
    """Return the first `module:name` under ray.rllib that this release has, or None."""
    for place in places:
        module, _, name = place.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            found = importlib.import_module("ray.rllib." + module)
            return getattr(found, name) if name else found
    return None


def replace(owner: Any, name: str, value: Any) -> bool:
    """Replace an attribute for the rest of this process, if this release has it."""
    if owner is None or not hasattr(owner, name):
        return False
    mock.patch.object(owner, name, value).start()
    return True


def stay_local() -> None:
    """Keep RLlib from starting Ray.

    A sampler needs no cluster, and an old one would listen on every network interface.
    """

    def refuse(*_: Any, **__: Any) -> None:
        raise Refusal("unsupported", "This algorithm's sampler can't be built without starting Ray.")

    for name in ("ray", "ray.util", "ray.services", "ray._private.services"):
        with contextlib.suppress(ImportError):
            replace(importlib.import_module(name), "get_node_ip_address", lambda *_, **__: "127.0.0.1")
    replace(ray, "get_gpu_ids", list)
    replace(ray, "put", lambda value: value)  # The config, for remote workers, of which there are none.
    replace(ray, "init", refuse)


def algorithm_class(stored: Any, name: str) -> Any:
    """Return RLlib's own class behind the stored one, or else the one of that name."""
    for base in getattr(stored, "__mro__", ()):
        # Tune's subclass has the name of its base.
        is_own = getattr(sys.modules.get(base.__module__), base.__name__, None) is base
        if is_own and base.__module__.startswith("ray.rllib.") and base.__name__ != "Algorithm":
            return base
    known = lookup("algorithms.registry:ALGORITHMS", "agents.registry:ALGORITHMS")
    for key in filter(known.__contains__, (name, f"contrib/{name}")):
        found = known[key]()
        return found[0] if isinstance(found, tuple) else found
    raise Refusal(
        "unsupported",
        f"Ray {ray.__version__} has no algorithm {name}. Name the training environment with --python PATH.",
    )


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def defaults(algorithm: Any) -> dict[str, Any]:
    return as_dict(algorithm.get_default_config() if RELEASE >= (1, 9) else algorithm._default_config)


def with_settings(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Lay the user's dotted settings over a config, without changing what it shares with others."""
    config = dict(config)
    for key, value in settings.items():
        head, _, rest = key.partition(".")
        config[head] = with_settings(config.get(head) or {}, {rest: value}) if rest else value
    return config
