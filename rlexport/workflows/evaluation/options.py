"""The options of `rlexport eval` and `evaluate`, which `watch` shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlexport.errors import Error, brief
from rlexport.isolation.guest.envs.making import is_env, registered_creator
from rlexport.options import Options, option
from rlexport.runtime.options import EngineOptions
from rlexport.storage.paths import StrPath

Agents = Mapping[Any, str] | Callable[[str], str]
ENV_FORMS = "A Gymnasium id, MODULE:CALLABLE or FILE.py:CALLABLE."
_NEED_AN_ENV = ("env_config", "episodes", "seed", "max_steps", "explore", "envs", "workers", "ray")
_GROUPS, _MOST_ENVS = 16, 32


@dataclass(frozen=True)
class EvaluationOptions(Options):
    """What to play, and where.

    `env` is None only for a watcher that plays no episodes.
    """

    env: Any = option(None, f"{ENV_FORMS} Without it, Tune's metric decides.", "ENV")
    env_config: Mapping[str, Any] | None = option(
        None, "The environment's config: a JSON object, or a file with one.", "JSON"
    )
    episodes: int = option(10, "How many episodes to play.", "N", low=1, high=10**7)
    seed: int = option(0, "Episode i is reset with the seed S + i.", "S", low=0, high=2**63 - 10**7)
    max_steps: int = option(100_000, "Cut an episode off after this many steps.", "N", low=1, high=2**63)
    explore: bool = option(False, "Sample the actions, instead of taking the best.")
    policy: str | None = option(
        None, "The policy to play, or that of the agents that --agent leaves out.", "ID"
    )
    agents: Agents | None = option(
        None,
        "Which policy plays an agent. AGENT may hold a *. Repeatable.",
        "AGENT=POLICY",
        flag="--agent",
        repeatable=True,
    )
    envs: int | None = option(
        None,
        "Copies of the environment in one batch. By default, a 16th of the episodes, up to 32.",
        "N",
        low=1,
        high=4096,
    )
    workers: int = option(0, "How many processes play. With 0, this one does.", "N", low=0, high=4096)
    ray: str | None = option(None, "Run the workers on this Ray cluster, or on a new one.", "ADDRESS|local")
    python: StrPath | None = option(
        None, "Run the environment under this Python or virtual environment.", "PATH"
    )
    engine: EngineOptions = EngineOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.env_config, Mapping | None):
            raise Error("bad-argument", f"env_config must be a dict, not {brief(self.env_config)}.")
        if not (isinstance(self.agents, Mapping | None) or callable(self.agents)):
            raise Error("bad-argument", f"agents must be a dict or a function, not {brief(self.agents)}.")
        if self.env is not None:
            self.require_env()
            if self.python is None:
                self.set(env=registered_creator(self.env))
        elif any((getattr(self, name) or 0) != (getattr(type(self), name) or 0) for name in _NEED_AN_ENV):
            raise Error("bad-argument", "The options for playing episodes need an environment: give --env.")

    def require_env(self) -> None:
        named = isinstance(self.env, str)
        if not (self.env.strip() if named else callable(self.env) or is_env(self.env)):
            raise Error(
                "bad-argument",
                f"env must be an id, MODULE:CALLABLE, a callable or an environment, not {brief(self.env)}.",
            )
        if is_env(self.env) and (self.env_config or (self.envs or 1) > 1):
            raise Error(
                "bad-argument", "env_config and envs need an id or a callable, not a ready environment."
            )
        if self.python is not None:
            from rlexport.isolation.launcher import find_python

            find_python(self.python)
            if not named:
                raise Error("bad-argument", "With `python`, name the environment: an id or MODULE:CALLABLE.")

    def groups(self) -> list[range]:
        """Return the groups of episodes that are played side by side.

        A batch's size changes the last bits of its results, and an environment may share a global generator
        with its copies. So the groups never depend on the workers, and a worker always takes a whole one.
        """
        size = 1 if is_env(self.env) else self.envs or min(math.ceil(self.episodes / _GROUPS), _MOST_ENVS)
        return [range(at, min(at + size, self.episodes)) for at in range(0, self.episodes, size)]
