"""The source policy of a warm start: an artifact's layers in chains, or a refusal that names the obstacle."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import UNSET
from onnx import numpy_helper

from rlexport.errors import Error, brief, listing
from rlexport.formats.artifact import decode_tensors, read_bundle, read_file
from rlexport.formats.fetching import fetched_artifact
from rlexport.formats.spaces import Array, Box
from rlexport.formats.spec import TRAINING_FILE, WEIGHTS_FILE, Layer, PolicySpec, Source
from rlexport.runtime.local import LocalPolicy
from rlexport.runtime.options import EngineOptions
from rlexport.storage.paths import StrPath


def match_constants(act_graph: bytes) -> dict[str, float]:
    """Find the spec's `constants` in the graph, for an artifact of format 1, whose spec lacks them."""
    nodes = onnx.load_model_from_string(act_graph).graph.node
    makers = {output: node for node in nodes for output in node.output}

    def number(name: str) -> float:
        return float(numpy_helper.to_array(makers[name].attribute[0].t).item())

    def follows_filter(name: str) -> bool:
        while name in makers and makers[name].op_type == "Cast":
            name = makers[name].input[0]
        return name in makers and any(item.startswith("weights/filter") for item in makers[name].input)

    clips = [node for node in nodes if node.op_type == "Clip"]
    on_filter = (number(clip.input[2]) for clip in clips if follows_filter(clip.input[0]))
    on_log_std = (number(clip.input[2]) for clip in clips if clip.output[0] in makers["dist_inputs"].input)
    centres_actions = any(node.op_type == "ReduceMean" and number(node.input[1]) == 1 for node in nodes)
    found = {
        "filter_clip": next(on_filter, None),
        "log_std_clip": next(on_log_std, None),
        "dueling_centres_actions": float(centres_actions),
    }
    return {name: value for name, value in found.items() if value is not None}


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
class SourcePolicy:
    policy: LocalPolicy
    spec: PolicySpec
    provenance: Source
    weights: dict[str, Array]
    training: dict[str, Array]
    constants: dict[str, float]

    @property
    def family(self) -> str:
        return FAMILIES[self.provenance.algorithm]

    def chain(self, *prefixes: str) -> list[Dense]:
        """Return the dense layers whose names start so, in the order in which they run."""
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


def read_source(artifact: StrPath, policy: str | None) -> SourcePolicy:
    with fetched_artifact(artifact, training=True) as folder:
        return _read_folder(folder, policy)


def _read_folder(folder: Path, policy: str | None) -> SourcePolicy:
    bundle = read_bundle(folder, policy)
    spec, provenance = bundle.policy, bundle.spec.source
    _require_supported(spec, provenance)
    weights = decode_tensors(bundle.weights, WEIGHTS_FILE)
    training = {}
    # A filter can't go on without its count. Critics may have been left behind.
    if any(layer.kind == "filter" for layer in spec.layers) or (folder / TRAINING_FILE).exists():
        stored = decode_tensors(read_file(folder, bundle.spec, TRAINING_FILE), TRAINING_FILE)
        prefix = f"{spec.folder}/"
        training = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
    loaded = LocalPolicy(bundle, EngineOptions())
    constants = match_constants(bundle.graphs["act"]) if spec.constants is UNSET else spec.constants
    return SourcePolicy(loaded, spec, provenance, weights, training, constants)


def _require_supported(spec: PolicySpec, provenance: Source) -> None:
    if provenance.algorithm not in FAMILIES:
        raise unsupported(f"the algorithm {brief(provenance.algorithm)}")
    if spec.folding or spec.traced or spec.after:
        raise unsupported("the user's own wrappers or connectors")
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
    if provenance.algorithm == "SAC" and spec.distribution == "gaussian":
        raise unsupported("a SAC Gaussian with no tanh (normalize_actions was off)")
