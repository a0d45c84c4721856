"""TorchModelV2s as users write them. They run on Ray 1.0 and later."""

import torch
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.recurrent_net import RecurrentNetwork
from ray.rllib.models.torch.torch_action_dist import TorchDiagGaussian
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

FLOAT_MIN = -3.4e38


class Base(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)


class MaskedWithCentralCritic(Base):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        members = obs_space.original_space.spaces
        self.actor = FullyConnectedNetwork(members["own"], action_space, num_outputs, model_config, "actor")
        self.critic = nn.Sequential(nn.Linear(obs_space.shape[0], 9), nn.ELU(), nn.Linear(9, 1))

    def forward(self, input_dict, state, seq_lens):
        self.everything = input_dict["obs_flat"]
        logits, _ = self.actor({"obs": input_dict["obs"]["own"]})
        assert not torch.isnan(logits).any()
        return logits + torch.clamp(torch.log(input_dict["obs"]["action_mask"]), min=FLOAT_MIN), state

    def value_function(self):
        return self.critic(self.everything).squeeze(1)


class Convolutional(Base):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, activation, **kwargs):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.body = nn.Sequential(
            nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), activation(), nn.MaxPool2d(2), nn.Dropout(0.3)
        )
        self.heads = nn.Linear(5 * 4 * 4, num_outputs + 1)

    def forward(self, input_dict, state, seq_lens):
        features = self.body(input_dict["obs"].float().permute(0, 3, 1, 2) / 255)
        self.outputs = self.heads(features.reshape(features.size(0), -1))
        return self.outputs[:, 1:], state

    def value_function(self):
        return self.outputs[:, 0]


class Gru(RecurrentNetwork, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        nn.Module.__init__(self)
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.gru = nn.GRU(obs_space.shape[0], 7, batch_first=True)
        self.actor, self.critic = nn.Linear(7, num_outputs), nn.Linear(7, 1)

    def get_initial_state(self):
        return [torch.zeros(7)]

    def forward_rnn(self, inputs, state, seq_lens):
        self.features, hidden = self.gru(inputs, state[0].unsqueeze(0))
        return self.actor(self.features), [hidden.squeeze(0)]

    def value_function(self):
        return self.critic(self.features).reshape(-1)


class Trunk(Base):
    """For a wrapper or an algorithm to put its own heads on."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **kwargs):
        super().__init__(obs_space, action_space, num_outputs or 11, model_config, name)
        self.first = nn.Linear(obs_space.shape[0], 13)
        self.norm, self.last = nn.LayerNorm(13), nn.Linear(13, self.num_outputs)

    def forward(self, input_dict, state, seq_lens):
        return self.last(torch.sin(self.norm(self.first(input_dict["obs_flat"].float())))), state


class Softened(TorchDiagGaussian):
    def deterministic_sample(self):
        self.last_sample = nn.functional.softsign(self.dist.mean)
        return self.last_sample


for model in (MaskedWithCentralCritic, Convolutional, Gru, Trunk):
    ModelCatalog.register_custom_model(model.__name__.lower(), model)
ModelCatalog.register_custom_action_dist("softened", Softened)
