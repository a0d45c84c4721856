"""One episode of an environment, whichever API that has, and its score.

A turn maps each agent that must act to its observation and the reward since its last action. That reward is
None where the agent starts with an empty memory. The only agent of a plain environment is called SINGLE_AGENT.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

SINGLE_AGENT = ""


class SingleAgentAdapter:
    def __init__(self, env: Any) -> None:
        self.env, self.length, self.over = env, 0, False
        self.returns: dict[str, float] = {}
        self.info: dict[str, dict[str, list[float]]] = {}  # By agent and field: sum, count and last value.

    def start(self, seed: int) -> dict[str, Any]:
        self.returns[SINGLE_AGENT] = 0.0
        return {SINGLE_AGENT: (reset(self.env, seed), None)}

    def step(self, actions: dict[str, Any]) -> dict[str, Any]:
        return {SINGLE_AGENT: self._advance(actions[SINGLE_AGENT])}

    def _advance(self, action: Any) -> tuple[Any, float]:
        result = self.env.step(action)
        if len(result) not in (4, 5):
            raise ValueError(f"step() must give 5 values, or 4 as in old gym, and gave {len(result)}")
        reward = _reward(result[1])
        self.returns[SINGLE_AGENT] += reward
        self.over = bool(result[2] or (len(result) == 5 and result[3]))
        if result[-1]:
            self._note(SINGLE_AGENT, result[-1])
        return result[0], reward

    def _note(self, agent: str, info: Any, prefix: str = "") -> None:
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, (int, float, np.integer, np.floating, np.bool_)):
                if math.isfinite(value):
                    tally = self.info.setdefault(agent, {}).setdefault(f"{prefix}{key}", [0.0, 0, 0.0])
                    tally[:] = tally[0] + float(value), tally[1] + 1, float(value)
            elif prefix.count("/") < 4:
                self._note(agent, value, f"{prefix}{key}/")


class MultiAgentAdapter(SingleAgentAdapter):
    """RLlib's MultiAgentEnv of any age, or PettingZoo's parallel API. Agents may take turns, join and leave."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._ids: dict[str, Any] = {}
        self._owed: dict[str, float] = {}
        self._gone: set[Any] = set()

    def start(self, seed: int) -> dict[str, Any]:
        return self._turn(reset(self.env, seed))

    def step(self, actions: dict[str, Any]) -> dict[str, Any]:
        observations, rewards, *endings, infos = self.env.step(
            {self._ids[name]: action for name, action in actions.items()}
        )
        for agent, value in rewards.items():
            name, reward = str(agent), _reward(value)
            self.returns[name] = self.returns.get(name, 0.0) + reward
            if name in self._owed:
                self._owed[name] += reward
        for agent, info in (infos or {}).items():
            self._note(str(agent), info)
        self._gone.update(agent for ending in endings for agent, ended in ending.items() if ended)
        if any("__all__" in ending for ending in endings):
            self.over = "__all__" in self._gone
        else:
            self.over = all(agent in self._gone for agent in getattr(self.env, "agents", self._ids.values()))
        return self._turn(observations)

    def _turn(self, observations: Mapping[Any, Any]) -> dict[str, Any]:
        if not isinstance(observations, Mapping):
            raise TypeError("with several agents, observations come in a dict by agent. Is --agent meant?")
        turn = {}
        for agent in sorted(observations, key=str):  # A set's order would differ from process to process.
            if agent not in self._gone:
                name = str(agent)
                turn[name] = observations[agent], self._owed.get(name)
                self._ids[name], self._owed[name] = agent, 0.0
                self.returns.setdefault(name, 0.0)
        return turn


def has_agents(env: Any) -> bool:
    core = getattr(env, "unwrapped", env)
    kinds = {kind.__name__ for kind in type(core).__mro__}
    signs = ("possible_agents", "get_agent_ids", "observation_spaces")
    return bool(kinds & {"MultiAgentEnv", "ParallelEnv"}) or any(hasattr(core, sign) for sign in signs)


def reset(env: Any, seed: int) -> Any:
    """Reset the environment by any signature that gym and Gymnasium have had, and return the first observation."""
    if _takes_seed(env) and _takes_seed(getattr(env, "unwrapped", env)):
        result = env.reset(seed=seed)
    else:
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset()
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        parts = getattr(getattr(env, "observation_space", None), "spaces", None)
        second = getattr(parts[1], "spaces", None) if isinstance(parts, (tuple, list)) and parts[1:] else None
        is_own_dict = isinstance(second, Mapping) and set(second) == set(result[1])  # A Tuple's, not info.
        if not is_own_dict:
            return result[0]
    return result


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(item.name == "seed" or item.kind is item.VAR_KEYWORD for item in parameters)


def _reward(value: Any) -> float:
    reward = float(value.item() if isinstance(value, np.ndarray) else value)
    if not math.isfinite(reward):
        raise ValueError(f"step() gave the reward {reward}")
    return reward
