"""RLlib's three default PPO networks in plain torch, each with an artifact that has the same weights.

They stand in for `benchmarks.models` where there is no Ray. The weights are random, since speed does not
depend on them. A test holds their graphs to those that RLlib's own checkpoints give.
"""

import torch
from torch import nn

from rlexport.exporter.graph import layers, recurrent
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.nodes import flatten
from rlexport.exporter.graph.transforms import observation_input
from rlexport.exporter.graph.writing import seal, write_graphs
from rlexport.formats.spaces import Box, Discrete
from rlexport.formats.spec import Source

WIDTH = 256


def _arrays(*parameters):
    return [parameter.detach().numpy() for parameter in parameters]


def _dense(x, name, layer, activation="linear"):
    return layers.dense(x, name, *_arrays(layer.weight, layer.bias), activation)


class Mlp(nn.Module):
    observation_shape, actions = (4,), 2

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, self.actions)

    def encode(self, observations):
        return self.second(self.first(observations).tanh()).tanh()

    def forward(self, observations):
        return (self.head(self.encode(observations)),)

    def initial_state(self, rows):
        return []

    def describe_features(self, x):
        return _dense(_dense(x, "first", self.first, "tanh"), "second", self.second, "tanh")


class Lstm(Mlp):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, observations, hidden, cell):
        features, state = self.lstm(self.encode(observations)[:, None], (hidden, cell))
        return self.head(features[:, 0]), *state

    def initial_state(self, rows):
        return [torch.zeros(1, rows, WIDTH) for _ in range(2)]

    def describe_features(self, x):
        lstm = self.lstm
        weights = _arrays(lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0 + lstm.bias_hh_l0)
        return recurrent.lstm(super().describe_features(x), "lstm", *weights)


class Cnn(nn.Module):
    observation_shape, actions = (84, 84, 4), 6

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 16, 8, stride=4, padding=2)
        self.second = nn.Conv2d(16, 32, 4, stride=2)
        self.third = nn.Conv2d(32, WIDTH, 11, padding=5)
        self.head = nn.Linear(11 * 11 * WIDTH, self.actions)

    def forward(self, observations):
        x = self.first(observations.permute(0, 3, 1, 2)).relu()
        x = self.second(nn.functional.pad(x, (1, 2, 1, 2))).relu()
        return (self.head(self.third(x).relu().permute(0, 2, 3, 1).flatten(1)),)

    def initial_state(self, rows):
        return []

    def describe_features(self, x):
        x = layers.channels_first(x)
        for name, pads in (("first", [2] * 4), ("second", [1, 1, 2, 2]), ("third", [5] * 4)):
            layer = getattr(self, name)
            x = layers.conv(x, name, *_arrays(layer.weight, layer.bias), layer.stride, pads, "relu")
        return flatten(layers.channels_last(x))


NETWORKS = {"mlp": Mlp, "lstm": Lstm, "cnn": Cnn}


def build(name, folder):
    """Write the network's artifact to a new folder, and return the network."""
    torch.manual_seed(0)
    network = NETWORKS[name]().eval()
    space = Box(network.observation_shape, "float32", -1, 1)
    logits = _dense(network.describe_features(observation_input((), space)), "head", network.head)
    policy = PolicyIR(space, Discrete(network.actions), logits, None, ActionDistribution())
    folder.mkdir(parents=True)
    source = Source(name, "module", "PPO", "torch")
    seal(folder, write_graphs(folder, ArtifactIR(source, {"default_policy": policy})))
    return network
