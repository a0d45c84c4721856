"""Stand-ins for RLlib's episodes, through which a traced connector reads and writes observations."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from ..spaces import from_gym
from ..tracing import nests
from .arrays import map_leaves, real
from .graph import callers, escape, is_framework
from .tracer import Tracer

MAX_LOOKBACK = 64


def rllib(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(f"ray.rllib.{module}"), name)


def is_users_call() -> bool:
    """Return whether the code that is running is the user's, and not RLlib's own plumbing."""
    return any(not is_framework(frame.f_code.co_filename) for frame in callers()[:1])


class Episode:
    """One agent's episode at a step that is any but the last.

    What happened `n` steps ago is the input ("observations", n), ("actions", n) or ("rewards", n).

    Args:
        observation: None where the connector may not use observations.
        spaces: Live spaces by column. The observations' is that of the earlier ones, as the episode keeps them.
    """

    id_ = multi_agent_episode_id = "episode"
    is_numpy = is_finalized = is_done = is_terminated = is_truncated = False

    def __init__(
        self, tracer: Tracer, observation: Any, spaces: dict[str, Any], agent: Any, module: Any
    ) -> None:
        self._tracer, self._spaces, self._agent, self.module_id = tracer, spaces, agent, module
        self.observation_space, self.action_space = spaces["observations"], spaces["actions"]
        self.current, self.is_edited, self.shows_agent = observation, False, False
        for column in ("observations", "actions", "rewards"):
            setattr(self, f"get_{column}", partial(self._get, column))
            setattr(self, column, _Column(self, column))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return rllib("env.single_agent_episode:SingleAgentEpisode")

    @property
    def agent_id(self) -> Any:
        self.shows_agent |= is_users_call()
        return self._agent

    @property
    def t(self) -> Any:
        return self._tracer.steps()

    def traced_length(self) -> Any:
        return self.t

    env_steps = agent_steps = traced_length

    def __bool__(self) -> bool:
        return bool(self.t > 0)  # RLlib's episodes have a length and no truth value of their own.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        escape(f"uses the episode's `{name}`, which an artifact does not have")

    def set_observations(self, *, new_data: Any, at_indices: Any = None) -> None:
        if self.current is None or at_indices != -1:
            escape("writes another observation than the latest, or one that no longer reaches the module")
        self.current, self.is_edited = new_data, True

    def _get(self, column: str, indices: Any = None, **options: Any) -> Any:
        """Answer as RLlib's own buffer does, with one path for each length that the episode may have."""
        indices = map_leaves(real, indices)
        count = _lookback(indices)
        if count > MAX_LOOKBACK or options.get("neg_index_as_lookback"):
            escape(f"reads {column} by their time since the start, or over {MAX_LOOKBACK} steps back")
        if column == "observations":
            if self.current is None:
                escape("reads the episode's observations, which other connectors have changed")
            count -= 1
        count = next((number for number in range(count) if self.t <= number), count)
        data = [self._earlier(column, ago) for ago in range(count, 0, -1)]
        data += [self.current] if column == "observations" else []
        buffer = rllib("env.utils.infinite_lookback_buffer:InfiniteLookbackBuffer")
        return buffer(data, space=self._spaces.get(column)).get(indices, **options)

    def _earlier(self, column: str, ago: int) -> Any:
        if column == "rewards":
            return self._tracer.number((column, ago), float)
        value = self._tracer.input((column, ago), from_gym(self._spaces[column]))
        for leaf in nests.flatten(value).values():
            leaf.addresses.flags.writeable = False
        return value


def _lookback(indices: Any) -> int:
    """Return how many of the latest items the indices reach, or more than the limit if they count from the start."""
    if isinstance(indices, slice):
        indices = [indices.start, -1 if indices.stop is None else indices.stop]
    indices = indices if isinstance(indices, list) else [indices]
    is_recent = all(type(index) is int and index < 0 for index in indices)
    return -min(indices) if is_recent and indices else MAX_LOOKBACK + 1


class _Column:
    """`episode.observations` and its like."""

    def __init__(self, episode: Episode, name: str) -> None:
        self._episode, self._name = episode, name
        self.get = getattr(episode, f"get_{name}")

    def __getitem__(self, indices: Any) -> Any:
        return self.get(indices)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._name != "observations":
            escape(f"writes the episode's {self._name}")
        self._episode.set_observations(new_data=value, at_indices=index)

    def traced_length(self) -> Any:
        return self._episode.t + (self._name == "observations")

    def __bool__(self) -> bool:
        return bool(self.traced_length() > 0)

    def __iter__(self) -> Any:
        escape(f"reads all of the episode's {self._name}")


class TeamEpisode:
    """A multi-agent episode that only RLlib's own iterator may open, since an artifact sees one agent at a time."""

    def __init__(self, episodes: dict[Any, Any]) -> None:
        self._members = {
            "agent_episodes": episodes,
            "agent_ids": set(episodes),
            "get_agents_that_stepped": lambda: set(episodes),
        }

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return rllib("env.multi_agent_episode:MultiAgentEpisode")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self._members or is_users_call():
            escape("looks at all agents at once, and an artifact acts for one at a time")
        return self._members[name]
