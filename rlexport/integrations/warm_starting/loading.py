"""Writing layers into the parts of one of RLlib's default torch modules."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlexport.formats.errors import Error
from rlexport.formats.spaces import Array
from rlexport.integrations.warm_starting.networks import Networks
from rlexport.integrations.warm_starting.origin import Dense, Origin


def load_networks(module: Any, origin: Origin, networks: Networks) -> None:
    """Everything but SAC's critics."""
    acting = networks.encoder + networks.head
    if origin.family == "SAC":
        load_chain("actor", [module.pi_encoder, module.pi], acting)
    elif origin.family == "DQN":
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
        if "actor.log_std" in origin.weights and hasattr(module.pi, "log_std"):
            assign(module.pi.log_std, origin.weights["actor.log_std"])


def load_chain(name: str, parts: list[Any], layers: list[Dense]) -> None:
    """Go by the order of the layers: their names in torch depend on the activations between them."""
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
    """The inputs, then each layer's width."""
    kernels = [tensor.shape for tensor in tensors if len(tensor.shape) == 2]
    return [kernel[1] for kernel in kernels[:1]] + [kernel[0] for kernel in kernels]
