"""What to play and where, checked once for `evaluate` and `watch`."""

import logging
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlexport.errors import Error, brief
from rlexport.isolation.guest.envs.making import is_env
from rlexport.isolation.launcher import find_python
from rlexport.runtime.engines.base import EngineOptions

Agents = Mapping[Any, str] | Callable[[str], str]
EPISODES = 10
MAX_STEPS = 100_000
_LIMITS = {
    "episodes": (1, 10**7),
    "seed": (0, 2**63 - 10**7),
    "max_steps": (1, 2**63),
    "envs": (1, 4096),
    "workers": (0, 4096),
}
_GROUPS, _MOST_ENVS = 16, 32


@dataclass(frozen=True)
class Options:
    env: Any
    env_config: Mapping[str, Any] | None = None
    episodes: int = EPISODES
    seed: int = 0
    max_steps: int = MAX_STEPS
    explore: bool = False
    policy: str | None = None
    agents: Agents | None = None
    envs: int | None = None
    workers: int = 0
    ray: str | None = None
    python: str | os.PathLike[str] | None = None
    engine: EngineOptions = field(default_factory=EngineOptions)
    log_level: int = field(default_factory=logging.root.getEffectiveLevel)

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            if name != "envs" or self.envs is not None:
                require_count(name, getattr(self, name), low, high)
        named = isinstance(self.env, str)
        if not (self.env.strip() if named else callable(self.env) or is_env(self.env)):
            raise Error(
                "bad-argument",
                f"env must be an id, MODULE:CALLABLE, a callable or an environment, not {brief(self.env)}.",
            )
        if not isinstance(self.env_config, Mapping | None):
            raise Error("bad-argument", f"env_config must be a dict, not {brief(self.env_config)}.")
        if not (isinstance(self.agents, Mapping | None) or callable(self.agents)):
            raise Error("bad-argument", f"agents must be a dict or a function, not {brief(self.agents)}.")
        if is_env(self.env) and (self.env_config or (self.envs or 1) > 1):
            raise Error(
                "bad-argument", "env_config and envs need an id or a callable, not a ready environment."
            )
        if self.python is not None:
            find_python(self.python)
            if not named:
                raise Error("bad-argument", "With `python`, name the environment: an id or MODULE:CALLABLE.")

    def groups(self) -> list[range]:
        """The episodes that are played side by side.

        A batch's size changes the last bits of its results, and an environment may share a global generator
        with its copies. So the groups never depend on the workers, and a worker always takes a whole one.
        """
        size = 1 if is_env(self.env) else self.envs or min(math.ceil(self.episodes / _GROUPS), _MOST_ENVS)
        return [range(at, min(at + size, self.episodes)) for at in range(0, self.episodes, size)]


def require_count(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        raise Error(
            "bad-argument", f"{name} must be a whole number from {low} to {high:,}, not {brief(value)}."
        )
