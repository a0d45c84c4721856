"""Code that iterates over a dict, and environments whose dicts are not in their space's order."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2

PAIR, STEPS = Box(-3, 3, (2,)), 6
SENT = []  # Each observation, with the action that came for it.


class Walker(gym.Env):
    observation_space, action_space = Dict({"pos": PAIR, "goal": PAIR}), PAIR  # Gymnasium sorts these keys.

    def reset(self, **_):
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.seen = {key: self.np_random.uniform(-1, 1, 2).astype("f") for key in ("pos", "goal")}
        return dict(self.seen)

    def step(self, action):
        SENT.append((self.seen, np.array(action)))
        self.steps += 1
        return self.observe(), 0.0, self.steps == STEPS, False, {}


class Team(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.walker, self.agents, self.possible_agents = Walker(), ["one"], ["one"]
        self.observation_spaces, self.action_spaces = {"one": Walker.observation_space}, {"one": PAIR}

    def reset(self, **_):
        return {"one": self.walker.reset()[0]}, {}

    def step(self, actions):
        observation, reward, done, _, _ = self.walker.step(actions["one"])
        return {"one": observation}, {"one": reward}, {"__all__": done}, {"__all__": False}, {}


class Pedals(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = Dict([("throttle", Box(0, 1, (1,))), ("steer", Box(-1, 1, (1,)))])

    def action(self, action):
        return np.concatenate(list(action.values()))


def pedals(config):
    return Pedals(gym.wrappers.FlattenObservation(Walker()))


class Joining(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.head = torch.nn.Linear(4, 4)

    def _forward(self, batch, **_):
        return {"action_dist_inputs": self.head(torch.cat(list(batch["obs"].values()), -1))}

    def compute_values(self, batch, embeddings=None):
        return batch["obs"]["pos"].sum(-1)


class JoiningV2(TorchModelV2, torch.nn.Module):
    def __init__(self, *arguments):
        TorchModelV2.__init__(self, *arguments)
        torch.nn.Module.__init__(self)
        self.head = torch.nn.Linear(4, 4)

    def forward(self, batch, state, lengths):
        self.logits = self.head(torch.cat(list(batch["obs"].values()), -1))
        return self.logits, state

    def value_function(self):
        return self.logits[:, 0]


class Editing(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(new_data=self.edit(episode.get_observations(-1)), at_indices=-1)
        return batch


class Halved(Editing):
    """Hands the environment's order on."""

    def edit(self, observation):
        return {key: item / 2 for key, item in observation.items()}


class Mixed(Editing):
    """Uses both the dict's order and its space's."""

    def recompute_output_observation_space(self, observed, acted):
        return Dict({"one": Box(-3, 3, (8,))})

    def edit(self, observation):
        by_space = [observation[key] for key in self.input_observation_space["one"]]
        return np.concatenate([*observation.values(), *by_space])
