"""Environments that deal the given episodes, and keep what the sampler sends back."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any, Callable

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import register_env

from ..errors import Refusal
from .release import RELEASE, gym

_GYMNASIUM = gym.__name__ == "gymnasium"


class Finished(BaseException):
    """Every episode has been answered. No Exception, since samplers restart an environment that raises one."""


class Script:
    """Plays each episode in turn: {"agent", "policy", "observations", "rewards", "orders"}."""

    current: Script

    def __init__(self, episodes: list[dict[str, Any]]) -> None:
        Script.current = self
        self.episodes = episodes
        self.wrap: Callable[[Any, dict[str, Any]], Any] | None = None  # Takes a replay and the env_config.
        self.env_config: dict[str, Any] = {}
        self.rewind()

    def rewind(self) -> None:
        """Start again from the first episode.

        Some releases try the environment out while they build the sampler, whatever the config says.
        """
        self.answers: list[list[dict[str, Any]]] = [[] for _ in self.episodes]
        self._at = 0
        self._outputs: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a reference to the one script, since RLlib pickles and copies what makes the environment."""
        return getattr, (Script, "current")

    @property
    def episode(self) -> dict[str, Any]:
        return self.episodes[self._at]

    def hear(self, **outputs: Any) -> None:
        """Keep what the network gave for the action that comes next."""
        self._outputs = {name: plain(value).ravel() for name, value in outputs.items() if value is not None}

    def reset(self) -> Any:
        """Return the next episode's first observation.

        A reset before the first step starts the same episode again.
        """
        if 0 < len(self.answers[self._at]) < len(self.episode["rewards"]):
            raise Refusal(
                "unsupported", "RLlib's sampler broke an episode off, so its answers can't be compared."
            )
        if self.answers[self._at]:
            self._at += 1
        return self._observation()

    def step(self, action: Any) -> tuple[Any, float, bool]:
        answers, rewards = self.answers[self._at], self.episode["rewards"]
        answers.append({**self._outputs, "action": plain(action)})
        self._outputs = {}
        done = len(answers) == len(rewards)
        if done and self._at == len(self.episodes) - 1:
            raise Finished
        return self._observation(), rewards[len(answers) - 1], done

    def _observation(self) -> Any:
        every = self.episode["observations"]
        observation = copy.deepcopy(every[len(self.answers[self._at]) % len(every)])
        return _ordered(observation, (), {tuple(path): keys for path, keys in self.episode["orders"]})


def plain(value: Any) -> Any:
    """Return a copy as arrays, nested as before."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(plain(item) for item in value)
    return np.array(value.detach().numpy() if hasattr(value, "detach") else value)


def _ordered(value: Any, path: tuple[Any, ...], orders: dict[tuple[Any, ...], list[str]]) -> Any:
    """Return the observation with an OrderedDict at each path that has an order, and plain dicts elsewhere."""
    if isinstance(value, dict):
        items = [(key, _ordered(value[key], (*path, key), orders)) for key in orders.get(path, value)]
        return OrderedDict(items) if path in orders else dict(items)
    if isinstance(value, tuple):
        return tuple(_ordered(item, (*path, at), orders) for at, item in enumerate(value))
    return value


def registered(kind: type, script: Script, spaces: Any) -> str:
    """Register such an environment, and return the name under which RLlib finds it."""
    if script.wrap and kind is not SingleAgentReplay:
        raise Refusal(
            "unsupported", "--against can't check wrappers in a multi-agent run. Use `rlexport eval`."
        )
    register_env("rlexport-replay", lambda _: _made(kind, script, spaces))
    return "rlexport-replay"


def _made(kind: type, script: Script, spaces: Any) -> Any:
    env = kind(script, spaces)
    return script.wrap(env, script.env_config) if script.wrap else env


class SingleAgentReplay(gym.Env):  # type: ignore[misc]
    def __init__(self, script: Script, spaces: tuple[Any, Any]) -> None:
        self._script = script
        self.observation_space, self.action_space = spaces

    def seed(self, seed: Any = None) -> None:
        """Do nothing. Early releases call this."""

    def reset(self, **_: Any) -> Any:
        return (self._script.reset(), {}) if _GYMNASIUM else self._script.reset()

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self._script.step(action)
        return (*result, False, {}) if _GYMNASIUM else (*result, {})


class MultiAgentReplay(MultiAgentEnv):  # type: ignore[misc]
    """One agent plays each episode alone, so that it is plain whose outputs are heard."""

    def __init__(self, script: Script, spaces: dict[Any, tuple[Any, Any]]) -> None:
        self._script, self._agent_ids = script, set(spaces)
        observed, acted = ({agent: pair[side] for agent, pair in spaces.items()} for side in (0, 1))
        if RELEASE >= (2, 38):
            self.agents, self.possible_agents = list(spaces), list(spaces)
            self.observation_spaces, self.action_spaces = observed, acted
        elif RELEASE >= (2, 10):
            self.observation_space, self.action_space = gym.spaces.Dict(observed), gym.spaces.Dict(acted)
            self._obs_space_in_preferred_format = self._action_space_in_preferred_format = True
        else:
            self.observation_space, self.action_space = next(iter(spaces.values()))
        super().__init__()

    def seed(self, seed: Any = None) -> None:
        """Do nothing. Early releases call this."""

    def reset(self, **_: Any) -> Any:
        observation = self._script.reset()
        self.agents = [self._script.episode["agent"]]
        first = {self.agents[0]: observation}
        return (first, {}) if _GYMNASIUM else first

    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        agent = self._script.episode["agent"]
        observation, reward, done = self._script.step(actions[agent])
        ends = [{agent: done, "__all__": done}]
        if _GYMNASIUM:
            ends.append({agent: False, "__all__": False})
        return ({agent: observation}, {agent: reward}, *ends, {})
