"""What a warm start takes from an artifact: its layers in chains, or a refusal that names the obstacle."""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlexport.formats.artifact import decode_tensors, read_bundle, read_file
from rlexport.formats.errors import Error, brief, listing
from rlexport.formats.paths import local_path
from rlexport.formats.spaces import Array, Box
from rlexport.formats.spec import TRAINING_FILE, WEIGHTS_FILE, Layer, PolicySpec, Source
from rlexport.integrations.warm_starting.constants import Constants, read_constants
from rlexport.runtime.engines.base import EngineOptions
from rlexport.runtime.local import LocalPolicy

# The algorithms that can go on from each other's networks.
FAMILIES = {"PPO": "PPO", "APPO": "PPO", "IMPALA": "PPO", "DQN": "DQN", "SAC": "SAC"}
_PLAIN = re.compile(r"((actor|critic)\.(encoder|head)|advantage|state_value)\.\d+(\.norm)?|filter(\.\d+)?")


@dataclass(frozen=True)
class Dense:
    """A layer with its LayerNorm's scale and shift, if it has one before its activation."""

    weight: Array
    bias: Array
    activation: str = "linear"
    norm: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Origin:
    policy: LocalPolicy
    spec: PolicySpec
    source: Source
    weights: dict[str, Array]
    training: dict[str, Array]
    constants: Constants

    @property
    def family(self) -> str:
        return FAMILIES[self.source.algorithm]

    def chain(self, *prefixes: str) -> list[Dense]:
        """The dense layers whose names start so, in the order in which they run."""
        layers = {layer.name: layer for layer in self.spec.layers}
        return [
            self._dense(layer, layers.get(f"{layer.name}.norm"))
            for layer in layers.values()
            if layer.kind == "dense" and layer.name.startswith(prefixes)
        ]

    def _dense(self, layer: Layer, norm: Layer | None) -> Dense:
        weight = self.weights[f"{layer.name}.weight"]
        bias = self.weights.get(f"{layer.name}.bias", np.zeros(len(weight), np.float32))
        if norm is None:
            return Dense(weight, bias, layer.activation or "linear")
        if layer.activation != "linear":
            raise unsupported(f"a LayerNorm after the activation ({norm.name})")
        parameters: Any = tuple(self.weights[f"{norm.name}.{part}"] for part in ("weight", "bias"))
        return Dense(weight, bias, norm.activation or "linear", parameters)


def unsupported(what: str) -> Error:
    return Error(
        "unsupported",
        f"A warm start covers {', '.join(FAMILIES)} on the fully connected networks that today's RLlib builds, "
        f"and this policy has {what}. `rlexport.load(artifact).weights` still gives its tensors.",
    )


def read_origin(artifact: str | os.PathLike[str], policy: str | None) -> Origin:
    folder = local_path(artifact, "A warm start")
    bundle = read_bundle(folder, policy)
    spec, source = bundle.policy, bundle.spec.source
    _require_supported(spec, source)
    weights = decode_tensors(bundle.weights, WEIGHTS_FILE)
    training = {}
    # A filter can't go on without its count. Critics may have been left behind.
    if any(layer.kind == "filter" for layer in spec.layers) or (folder / TRAINING_FILE).exists():
        stored = decode_tensors(read_file(folder, bundle.spec, TRAINING_FILE), TRAINING_FILE)
        prefix = f"{spec.folder}/"
        training = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
    loaded = LocalPolicy(bundle, EngineOptions())
    return Origin(loaded, spec, source, weights, training, read_constants(bundle.graphs["act"]))


def _require_supported(spec: PolicySpec, source: Source) -> None:
    if source.algorithm not in FAMILIES:
        raise unsupported(f"the algorithm {brief(source.algorithm)}")
    if spec.stateful:
        raise unsupported(
            f"memory of earlier steps ({listing(item.name for item in spec.state) or 'reward'})"
        )
    if any(layer.kind == "conv" for layer in spec.layers):
        raise unsupported("a convolutional network")
    if not any(layer.kind == "dense" for layer in spec.layers):
        raise unsupported("a custom model")
    if others := [layer.name for layer in spec.layers if not _PLAIN.fullmatch(layer.name)]:
        raise unsupported(f"the layers {listing(others)}")
    if spec.action_scaling == "clip-then-unsquash" and isinstance(space := spec.action_space, Box):
        low, high = space.bounds()
        if (low > -1).any() or (high < 1).any():
            raise unsupported(f"actions that its Ray clipped to {space} before it rescaled them from [-1, 1]")
    if source.algorithm == "SAC" and spec.distribution == "gaussian":
        raise unsupported("a SAC Gaussian with no tanh (normalize_actions was off)")
