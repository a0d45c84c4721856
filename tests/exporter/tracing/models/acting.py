"""Models whose answers depend on how RLlib's sampler builds, restores and calls them."""

import numpy as np
import torch
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn


class Base(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.body, self.pi, self.vf = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)

    def embed(self, obs):
        return self.body(obs).tanh()

    def _forward(self, batch, **_):
        return {"action_dist_inputs": self.pi(self.embed(batch["obs"]))}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.embed(batch["obs"])).squeeze(-1)


class Student(Base):
    """Its two copies have the same tensors."""

    def embed(self, obs):
        return super().embed(-obs if self.inference_only else obs)


class Teacher(Base, InferenceOnlyAPI):
    """Only the Learner's copy has the privileged encoder and the critic."""

    def setup(self):
        super().setup()
        self.teacher = nn.Linear(4, 8)

    def get_non_inference_attributes(self):
        return ["teacher", "vf"]

    def embed(self, obs):
        return super().embed(obs) + (self.teacher(obs) if hasattr(self, "teacher") else 0)


class OwnState(Base):
    """Training changes plain attributes, which it saves itself."""

    def setup(self):
        super().setup()
        self.scale, self.steps, self.mean = 1.0, 0, None

    def embed(self, obs):
        centred = obs if self.mean is None else obs - torch.tensor(self.mean)
        return super().embed(centred * self.scale + len(range(self.steps)))

    def _forward_train(self, batch, **_):
        self.scale, self.steps, self.mean = self.scale * 0.7, self.steps + 1, np.float32([1, 2, 3, 4])
        return self._forward(batch)

    def get_state(self, *arguments, **options):
        own = {"scale": self.scale, "steps": self.steps, "mean": self.mean}
        return {**super().get_state(*arguments, **options), "own": own}

    def set_state(self, state):
        vars(self).update(state["own"])
        super().set_state({name: item for name, item in state.items() if name != "own"})
