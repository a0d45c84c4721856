"""An artifact's layers, arranged as today's default RLModules have them, and written into one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Array
from rlexport.workflows.warm_start.source import Dense, SourcePolicy, unsupported

# RLlib takes a few names of its own, and any class of torch.nn by name.
_ACTIVATIONS = {
    **{name: name for name in ("linear", "tanh", "relu", "elu", "silu")},
    **{name.lower(): name for name in ("SELU", "GELU", "ReLU6", "Sigmoid", "Softplus", "Softsign", "Mish")},
    **{name.lower(): name for name in ("Hardtanh", "Hardswish")},
    "leaky_relu_0.01": "LeakyReLU",
}


@dataclass(frozen=True)
class Networks:
    encoder: list[Dense]
    head: list[Dense]  # Gives logits, a Gaussian's inputs or advantages.
    value_encoder: list[Dense]  # Empty where the value shares the encoder.
    value_head: list[Dense]  # A critic's, or a dueling DQN's. Empty where there is none.


def arrange(source: SourcePolicy) -> Networks:
    encoder, head = source.chain("actor.encoder"), source.chain("actor.head", "advantage")
    if not encoder:  # Early SAC had no encoder.
        encoder, head = head[:-1], head[-1:]
    if not encoder:
        raise unsupported("no hidden layer")
    if not head or head[-1].activation != "linear":
        raise unsupported("an activation on its last layer (no_final_linear)")
    value_head = source.chain("critic.head", "state_value")
    if "support" in source.weights and source.constants.get("dueling_centres_actions"):
        head, value_head = _without_dueling(head, value_head, len(source.weights["support"])), []
    return Networks(encoder, head, source.chain("critic.encoder"), value_head)


def model_config(source: SourcePolicy, networks: Networks) -> dict[str, Any]:
    config = {**_stack("fcnet", networks.encoder), **_stack("head_fcnet", networks.head[:-1])}
    if source.family == "PPO":
        config["vf_share_layers"] = bool(networks.value_head) and not networks.value_encoder
        config["free_log_std"] = "actor.log_std" in source.weights
    if "log_std_clip" in source.constants:
        config["log_std_clip_param"] = source.constants["log_std_clip"]
    return config


def _stack(option: str, layers: list[Dense]) -> dict[str, Any]:
    config: dict[str, Any] = {f"{option}_hiddens": [len(layer.weight) for layer in layers]}
    functions = list(dict.fromkeys(layer.activation for layer in layers))
    if len(functions) > 1:
        raise unsupported(f"the activations {listing(functions)} in one stack")
    for function in functions:
        if function not in _ACTIVATIONS:
            raise unsupported(f"the activation {brief(function)}")
        config[f"{option}_activation"] = _ACTIVATIONS[function]
    if any(layer.norm for layer in layers):
        config[f"{option}_use_layernorm"] = True
    return config


def _without_dueling(advantage: list[Dense], value: list[Dense], atoms: int) -> list[Dense]:
    """Return one head that gives V + A - mean(A) by itself.

    With atoms, today's dueling takes the mean over atoms and has one V for all, and softmax cancels both. The
    older dueling is linear in the last hidden layers, so two heads side by side in one say the same.
    """
    *hidden, last = advantage
    actions = len(last.weight) // atoms

    def centred(rows: Array) -> Array:
        by_action = rows.reshape(actions, atoms, -1)
        return np.reshape(by_action - by_action.mean(axis=0), rows.shape)

    last = Dense(centred(last.weight), centred(last.bias))
    if not value or len(value[-1].weight) == 1:
        return [*hidden, last]
    if len(value) != len(advantage) or any(layer.norm for layer in hidden):
        raise unsupported("distributional dueling heads of different depths, or with LayerNorm")
    merged = [
        replace(
            ours,
            weight=_diagonal(ours.weight, theirs.weight) if at else np.vstack([ours.weight, theirs.weight]),
            bias=np.hstack([ours.bias, theirs.bias]),
        )
        for at, (ours, theirs) in enumerate(zip(hidden, value[:-1], strict=True))
    ]
    added = np.tile(value[-1].weight, (actions, 1))
    weight = np.hstack([last.weight, added]) if hidden else last.weight + added
    return [*merged, Dense(weight, last.bias + np.tile(value[-1].bias, actions))]


def _diagonal(first: Array, second: Array) -> Array:
    top, bottom = np.zeros((len(first), second.shape[1])), np.zeros((len(second), first.shape[1]))
    return np.block([[first, top], [bottom, second]])


def load_networks(module: Any, source: SourcePolicy, networks: Networks) -> None:
    """Write all networks but SAC's critics into the module."""
    acting = networks.encoder + networks.head
    if source.family == "SAC":
        load_chain("actor", [module.pi_encoder, module.pi], acting)
    elif source.family == "DQN":
        load_chain("Q-network", [module.encoder, module.af], acting)
        load_chain("state value head", [module.vf] if module.uses_dueling else [], networks.value_head)
    else:
        shared = getattr(module.encoder, "encoder", None)
        if networks.value_head and not shared:
            valuing = (networks.value_encoder or networks.encoder) + networks.value_head
            load_chain("critic", [module.encoder.critic_encoder, module.vf], valuing)
        elif networks.value_head:
            load_chain("critic", [module.vf], networks.value_encoder + networks.value_head)
        load_chain("actor", [shared or module.encoder.actor_encoder, module.pi], acting)
        if "actor.log_std" in source.weights and hasattr(module.pi, "log_std"):
            assign(module.pi.log_std, source.weights["actor.log_std"])


def load_chain(name: str, parts: list[Any], layers: list[Dense]) -> None:
    """Write layers into a module's parts by their order, since their names in torch depend on the activations
    between them.
    """
    ours = [array for layer in layers for array in (layer.weight, layer.bias, *(layer.norm or ()))]
    theirs = [
        parameter
        for part in parts
        for key, parameter in part.named_parameters()
        if key.endswith((".weight", ".bias"))
    ]
    if [array.shape for array in ours] != [tuple(parameter.shape) for parameter in theirs]:
        raise Error(
            "mismatch",
            f"The artifact's {name} has the sizes {_sizes(ours)}, and the algorithm's {_sizes(theirs)}.",
        )
    for parameter, array in zip(theirs, ours, strict=True):
        assign(parameter, array)


def assign(parameter: Any, array: Array) -> None:
    parameter.data.copy_(parameter.new_tensor(np.array(array)))


def _sizes(tensors: Iterable[Any]) -> list[int]:
    """Return the inputs, then each layer's width."""
    kernels = [tensor.shape for tensor in tensors if len(tensor.shape) == 2]
    return [kernel[1] for kernel in kernels[:1]] + [kernel[0] for kernel in kernels]
