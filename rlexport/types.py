"""Names for the public functions' arguments whose classes belong to optional packages."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias


class Env(Protocol):
    """An environment of Gymnasium, Gym, PettingZoo's parallel API or RLlib."""

    def reset(self, *arguments: Any, **options: Any) -> Any: ...

    def step(self, action: Any, /) -> Any: ...


class Algorithm(Protocol):
    """A built algorithm of today's RLlib."""

    config: Any


class KerasModel(Protocol):
    @property
    def layers(self) -> Any: ...

    def __call__(self, *arguments: Any, **options: Any) -> Any: ...


# A Gymnasium id, "module:callable", "file.py:callable", a callable or an environment.
EnvSource: TypeAlias = str | Callable[..., Env] | Env
# A JSON file, {"observation": space, "action": space}, or that by policy id.
Spaces: TypeAlias = str | os.PathLike[str] | Mapping[Any, Any] | Sequence[Any]
# One observation or action, as the environment has it: a number or an array, or dicts and tuples of them.
Observation: TypeAlias = Any
Action: TypeAlias = Any
# A 1 or True for each allowed action. For a MultiDiscrete, one such list for each entry, or all of them joined.
ActionMask: TypeAlias = Any
# Text or an integer. It is not spelled out, since a Mapping's keys would then have to be declared as both.
AgentId: TypeAlias = Any
# A policy's or an agent's id. For several agents, one policy for all of them, or each one's.
PolicyChoice: TypeAlias = str | int | Mapping[AgentId, str | int] | None
