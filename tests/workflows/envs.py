"""Environments with every API that evaluation takes. Most have CartPole's spaces."""

import logging
import os
import random
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from tests.cases import Case, assert_same

log = logging.getLogger("simulator")


class Walk(gymnasium.Env):
    """Its reward is made of the action's very bits, and of both global generators."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(2)

    def __init__(self, config):
        self.config = config
        self.observation_space = Box(-np.inf, np.inf, (config.get("size", 4),))
        self.action_space = config.get("actions", self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.episode = 0, seed
        self.length = self.config.get("length") or self.np_random.integers(3, 12)
        return self.observe(), {}

    def observe(self):
        return self.np_random.normal(size=self.observation_space.shape).astype(np.float32)

    def step(self, action):
        self.steps += 1
        noise = np.random.rand() + random.random() if self.config.get("global_noise") else 0
        info = {"steps": self.steps, "deep": {"won": True}, "name": "text", "lost": float("nan")}
        return self.observe(), float(np.sum(action)) + noise, self.steps >= self.length, False, info


class Troubled(Walk):
    def step(self, action):
        trouble = self.config["trouble"]
        if trouble == "talks":
            print("printed by Python")
            os.write(1, b"printed by C\n")
            log.debug("a detail")
            log.info("100% of episode %s \x1b[2J".replace("% ", "%% "), self.episode)
        elif trouble == "dies":
            os._exit(7)
        elif trouble == "raises" and self.episode == 3:
            raise ZeroDivisionError("the simulator broke")
        observation, reward, *rest = super().step(action)
        return (
            observation * np.nan if trouble == "nan-observation" else observation,
            np.nan if trouble == "nan-reward" else reward,
            *rest,
        )


class Counted(Walk):
    """Notes each episode in a file, which shows what a watcher has played."""

    def reset(self, *, seed=None, options=None):
        with open(self.config["file"], "a") as file:
            print(seed, file=file)
        return super().reset(seed=seed)


class OldCartPole:
    """gym before 0.22."""

    def __init__(self):
        self.inner = gymnasium.make("CartPole-v1")
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        return self.inner.reset(seed=self.next_seed)[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.inner.step(action)
        return observation, reward, terminated or truncated, info


class Script:
    """Gives one of RLlib's recorded episodes, and fails on any action but RLlib's."""

    def __init__(self, case, policy, seed):
        episodes = Case(case).episodes(policy)
        self.steps, self.at = episodes[seed % len(episodes)], 0

    def observation(self):
        return self.steps[min(self.at, len(self.steps) - 1)]["obs"]

    def step(self, action):
        assert_same(action, self.steps[self.at]["action"])
        self.at += 1
        done = self.at == len(self.steps)
        return self.observation(), 0.0 if done else self.steps[self.at]["reward"], done


class Replay:
    def __init__(self, case, spaces):
        self.case, (self.observation_space, self.action_space) = case, spaces

    def reset(self, *, seed=None):
        self.script = Script(self.case, "default_policy", seed)
        return self.script.observation(), {}

    def step(self, action):
        return *self.script.step(action), False, {}


class MultiAgentEnv:
    """Evaluation knows RLlib's class by its name."""


class TakingTurns(MultiAgentEnv):
    """Old RLlib. Two agents alternate, and each reward comes in two halves, one of them out of turn."""

    def __init__(self, config):
        self.case = config["case"]

    def reset(self):
        self.scripts, self.mover, self.owed = [Script(self.case, "default_policy", 0) for _ in "ab"], 0, 0.0
        return {0: self.scripts[0].observation()}

    def step(self, actions):
        mover, other = self.mover, 1 - self.mover
        assert list(actions) == [mover]
        _, reward, done = self.scripts[mover].step(actions[mover])
        rewards = {mover: reward / 2, other: self.owed}
        self.mover, self.owed = other, reward / 2
        return {other: self.scripts[other].observation()}, rewards, {"__all__": done and mover == 1}, {}


class Crossing:
    """PettingZoo's parallel API. Each agent earns its own pay for each step, and the signal leaves early."""

    possible_agents: ClassVar = ["car_0", "car_1", "light"]
    pay: ClassVar = {"car_0": 1, "car_1": 3, "light": 10}

    def __init__(self, **_):
        self.car = Box(-9, 9, (5,)), Box(np.float32([-1, 0, -5]), np.float32([3, 0.5, -2]))

    def observation_space(self, agent):
        return Box(-9, 9, (3,)) if agent == "light" else self.car[0]

    def action_space(self, agent):
        return Discrete(4) if agent == "light" else self.car[1]

    def observe(self):
        return {agent: np.full(self.observation_space(agent).shape, self.steps) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.steps += 1
        observations, pay = self.observe(), {agent: self.pay[agent] for agent in actions}
        ended = {agent: self.steps == (2 if agent == "light" else 5) for agent in actions}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return (
            observations,
            pay,
            ended,
            dict.fromkeys(actions, False),
            {key: {"pay": pay[key]} for key in pay},
        )


class Nested(Walk):
    def __init__(self, config):
        self.observation_space = Dict({"position": Box(-1, 1, (4,))})
