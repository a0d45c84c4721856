"""A ModelV2 that can do without the previous reward, which an RLModule's batch lacks."""

import torch
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2


class Tolerant(TorchModelV2, torch.nn.Module):
    def __init__(self, observed, acted, outputs, config, name, gain=1.0):
        TorchModelV2.__init__(self, observed, acted, outputs, config, name)
        torch.nn.Module.__init__(self)
        self.layer, self.gain = torch.nn.Linear(observed.shape[0], outputs + 1), gain

    def forward(self, batch, state, lengths):
        self.result = torch.sin(self.gain * self.layer(batch["obs"]))
        if "prev_rewards" in batch:
            self.result = self.result + batch["prev_rewards"][:, None]
        return self.result[:, 1:], state

    def value_function(self):
        return self.result[:, 0]
