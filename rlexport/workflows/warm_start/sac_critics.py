"""SAC's critics, which lie in training.safetensors under the names that RLlib gave them."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlexport.formats.spaces import Array, Box
from rlexport.workflows.warm_start.networks import Networks, assign, load_chain
from rlexport.workflows.warm_start.source import Dense, SourcePolicy

# A plain MLP's kernels, as the Policy stack and then the early RLModules name them.
_TORCH_KERNELS = (
    *(rf"{net}\.(?:_hidden_layers\.(\d+)|_logits)\._model\.0\.weight" for net in ("q_net", "twin_q_net")),
    *(rf"{net}(?:_encoder\.net\.mlp\.(\d+)|\.net\.mlp\.0)\.weight" for net in ("qf", "qf_twin")),
)
_AFRESH = "The critics start afresh, and will mislead the actor until they have learnt: "


def _stored(source: SourcePolicy) -> dict[str, Array]:
    return {
        name.removeprefix("rllib/"): array
        for name, array in source.training.items()
        if name.startswith("rllib/")
    }


def initial_alpha(source: SourcePolicy) -> dict[str, float]:
    """Return the entropy weight, which only the Policy stack keeps among the weights."""
    found = [array for name, array in _stored(source).items() if name.rpartition("/")[2] == "log_alpha"]
    return {"initial_alpha": math.exp(found[0].item())} if found else {}


def critic_config(source: SourcePolicy, networks: Networks) -> dict[str, Any]:
    stored = _stored(source)
    if "qf_encoder.output_layer.weight" in stored:
        names = (f"qf_encoder.fusion_layers.{at}.weight" for at in range(len(stored)))
        return {"fusionnet_hiddens": [len(stored[name]) for name in names if name in stored]}
    if (critics := _mlp_critics(source)) and not _obstacle(source, networks, critics[0]):
        widths = [len(layer.weight) for layer in critics[0][:-1]]
        return {"fusionnet_hiddens": widths, "fusionnet_activation": "relu"}
    return {}


def load_critics(module: Any, source: SourcePolicy, networks: Networks) -> list[str]:
    """Write the critics into the module, and return what the user must know of it."""
    stored = _stored(source)
    pairs = [(module.qf_encoder, module.qf)]
    if module.twin_q:
        pairs.append((module.qf_twin_encoder, module.qf_twin))
    # With no twin in the artifact, both start as its one critic.
    sources = {
        name: stored.get(name, stored.get(name.replace("qf_twin", "qf")))
        for name, _ in module.named_parameters()
        if name.startswith("qf")
    }
    parameters = dict(module.named_parameters())
    if all(array is not None and array.shape == parameters[name].shape for name, array in sources.items()):
        for name, array in sources.items():
            assign(parameters[name], np.asarray(array))
        return [_assumed(module)] if hasattr(module.qf_encoder, "fusion_layers") else []
    if not (critics := _mlp_critics(source)):
        return [_AFRESH + "the artifact holds none that fit this module."]
    if obstacle := _obstacle(source, networks, critics[0]) or _misfit(module, source, networks):
        return [_AFRESH + obstacle]
    for (encoder, head), layers in zip(pairs, (critics * 2), strict=False):
        _embed(layers, encoder, head)
    return [_assumed(module)]


def _assumed(module: Any) -> str:
    function = module.model_config.get("fusionnet_activation", "tanh")
    return f"An artifact doesn't record the critics' activation. They are right only if it was {function}."


def _mlp_critics(source: SourcePolicy) -> list[list[Dense]]:
    """Return critics that are one MLP over the observation and the action side by side."""
    stored = _stored(source)
    kernels = _tensorflow_kernels(stored) or [_in_order(pattern, stored) for pattern in _TORCH_KERNELS]
    critics = [[_dense(stored, name) for name in names] for names in kernels]
    return [layers for layers in critics if len(layers) > 1 and len(layers[-1].weight) == 1]


def _in_order(pattern: str, names: Iterable[str], missing: float = math.inf) -> list[str]:
    """Return the names that match, by the number in the pattern's group."""
    found = filter(None, (re.fullmatch(pattern, name) for name in names))
    return [match[0] for match in sorted(found, key=lambda match: float(match[1] or missing))]


def _tensorflow_kernels(stored: dict[str, Array]) -> list[list[str]]:
    """Return the names of each critic's kernels.

    TensorFlow numbers each layer's copies as they are made: critic, twin, then any targets of all three.
    """
    layers = [*map(str, range(1, len(stored))), "out"]
    copies = [_in_order(rf"(?:.*/)?fc_{layer}(?:_(\d+))?/kernel", stored, 0) for layer in layers]
    critics, has_targets = {1: (1, False), 2: (2, False), 3: (1, True), 5: (2, True)}.get(
        len(copies[-1]), (0, False)
    )
    return [
        [names[at] for names in copies if len(names) >= critics * (1 + has_targets)] for at in range(critics)
    ]


def _dense(stored: dict[str, Array], name: str) -> Dense:
    if name.endswith("kernel"):
        return Dense(stored[name].T, stored[name.removesuffix("kernel") + "bias"])
    return Dense(stored[name], stored[name.removesuffix("weight") + "bias"])


def _obstacle(source: SourcePolicy, networks: Networks, critic: list[Dense]) -> str | None:
    """Return why today's critic can't hold the stored one, or None.

    Today's critic sends observation and action through encoders shaped as the actor's, and only then joins
    them.

    ReLU layers can hand their input on unchanged, as x = relu(x) - relu(-x), given two units for each number.
    """
    space, seen = source.spec.action_space, networks.encoder[0].weight.shape[1]
    if not isinstance(space, Box) or critic[0].weight.shape[1] != seen + math.prod(space.shape):
        return "today's have another shape."
    needed = 2 * max(seen, math.prod(space.shape))
    if len(networks.head) > 1 or any(
        layer.activation != "relu" or layer.norm or len(layer.weight) < needed for layer in networks.encoder
    ):
        return f"today's can hold the old ones only behind a ReLU actor with {needed} units a layer or more."
    return None


def _misfit(module: Any, source: SourcePolicy, networks: Networks) -> str | None:
    wanted = critic_config(source, networks)
    fits = all(module.model_config.get(key) == value for key, value in wanted.items())
    return None if fits else f"the algorithm's model_config lacks {wanted}."


def _embed(layers: list[Dense], encoder: Any, head: Any) -> None:
    """Write a smaller critic into a larger one.

    The units that are left over keep their random inputs and get zero outputs, so that they can learn.
    """
    actions, seen = (_hand_on(encoder.base_encoders[key]) for key in ("actions", "obs"))
    # The streams are joined in that order, and the old critic took the observation first.
    restore = np.block(
        [[np.zeros((len(seen), actions.shape[1])), seen], [actions, np.zeros((len(actions), seen.shape[1]))]]
    )
    first, *middle, last = layers
    both_signs = Dense(np.vstack([last.weight, -last.weight]), np.hstack([last.bias, -last.bias]))
    _set_rows(encoder.fusion_layers[0], Dense(first.weight @ restore, first.bias))
    for linear, layer in zip(
        [*encoder.fusion_layers[1:], encoder.output_layer], [*middle, both_signs], strict=True
    ):
        _set_rows(linear, layer)
    load_chain("critic", [head], [Dense(_difference(1, encoder.output_layer.out_features), np.zeros(1))])


def _hand_on(encoder: Any) -> Array:
    """Make an MLP keep its input. Returns the matrix that gets it back from the output."""
    linears = [item for item in encoder.modules() if hasattr(item, "in_features")]
    size = linears[0].in_features
    for at, linear in enumerate(linears):
        weight = np.eye(2 * size) if at else np.vstack([np.eye(size), -np.eye(size)])
        _set_rows(linear, Dense(weight, np.zeros(2 * size)))
    return _difference(size, linears[-1].out_features)


def _difference(size: int, width: int) -> Array:
    return np.eye(size, width) - np.eye(size, width, size)


def _set_rows(linear: Any, layer: Dense) -> None:
    """Set the first units, which then ignore any further inputs."""
    rows, columns = layer.weight.shape
    assign(linear.weight[:rows], np.pad(layer.weight, [(0, 0), (0, linear.in_features - columns)]))
    assign(linear.bias[:rows], layer.bias)
