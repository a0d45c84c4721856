"""Putting the user's live wrappers around the replayed episodes, for an artifact that holds them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..envs.adapters import reset
from ..envs.vector_env import checked_env
from ..envs.wrapping import is_gyms, running_statistics, wrappers_of
from ..errors import Refusal
from .release import gym

# They would cut the script's episodes short, or need a screen.
_LEFT_OFF = (
    "AutoResetWrapper",
    "Autoreset",
    "HumanRendering",
    "Monitor",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)


def wrapped(replay: Any, source: str, config: dict[str, Any], after: str | None) -> Any:
    """Return the environment that `source` names, with the replay in place of all inside its outer wrappers."""
    chain = wrappers_of(checked_env(source, config, 0, config_is_optional=True))
    # A number counts that class's wrappers from the innermost.
    name, _, number = (after or "").partition(":")
    places = [at for at, wrapper in enumerate(chain) if type(wrapper).__name__ == name]
    if len(places) >= int(number or 1):
        chain = chain[: places[-int(number or 0)]]
    if not chain:
        raise Refusal("mismatch", f"--wrappers {source} has none of the wrappers that the artifact holds.")
    env: Any = _Replaced(chain[-1].env, replay)
    for wrapper in reversed(chain):
        if not (is_gyms(type(wrapper)) and type(wrapper).__name__ in _LEFT_OFF):
            for statistics in running_statistics(wrapper):
                statistics.update = lambda *_: None
            wrapper.env, env = env, wrapper
    return env


class _Replaced(gym.Wrapper):  # type: ignore[misc]
    """Gives the replay's observations and rewards. The simulator runs along, for wrappers that read its `info`."""

    def __init__(self, simulator: Any, replay: Any) -> None:
        super().__init__(simulator)
        self._replay = replay

    def reset(self, **_: Any) -> Any:
        with suppress(Exception):  # A stand-in for the simulator may have nothing but spaces.
            reset(self.env, 0)
        return self._replay.reset()

    def step(self, action: Any) -> Any:
        *result, info = self._replay.step(action)
        with suppress(Exception):
            _, _, *endings, info = self.env.step(action)
            if any(endings):
                reset(self.env, 0)
        return (*result, info)
