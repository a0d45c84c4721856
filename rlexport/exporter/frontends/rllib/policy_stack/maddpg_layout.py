"""How MADDPG stores a policy: one positional list of its critic, its actor, and a target of each."""

from dataclasses import dataclass
from itertools import pairwise

from rlexport.exporter.frontends.rllib.checkpoint.stored import Weights
from rlexport.exporter.graph.nodes import Shape


@dataclass(frozen=True)
class MaddpgLayout:
    """Each dense layer's (inputs, outputs)."""

    critic: list[Shape]
    actor: list[Shape]


def maddpg_layouts(weights: Weights | None) -> list[MaddpgLayout]:
    """Return every way to read these weights as MADDPG's. Only a hidden layer of one unit can make it several."""
    if not isinstance(weights, list):
        return []
    shapes = [array.shape for array in weights]
    online = shapes[: len(shapes) // 2]
    kernels, biases = online[::2], online[1::2]
    if shapes != online * 2 or any(len(kernel) != 2 for kernel in kernels):
        return []
    if biases != [kernel[1:] for kernel in kernels]:
        return []
    layouts = (MaddpgLayout(kernels[:at], kernels[at:]) for at in range(1, len(kernels)))
    return list(filter(_is_possible, layouts))


def _is_possible(layout: MaddpgLayout) -> bool:
    """Return whether the layers connect, and the critic makes one value of at least this agent's observation
    and action.
    """
    critic, actor = layout.critic, layout.actor
    connect = all(first[1] == second[0] for layers in (critic, actor) for first, second in pairwise(layers))
    return connect and critic[-1][1] == 1 and critic[0][0] >= actor[0][0] + actor[-1][1]
