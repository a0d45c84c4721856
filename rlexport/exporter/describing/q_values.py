"""From a DQN's heads to its Q-values, on both stacks."""

import numpy as np

from rlexport.exporter.building.actions import ActionRule
from rlexport.exporter.building.layers import misfit
from rlexport.exporter.building.nodes import Node, reduce, reshape, softmax, weight
from rlexport.exporter.describing.context import Network
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Discrete, Space

GREEDY = ActionRule("deterministic")


def action_count(space: Space) -> int:
    if not isinstance(space, Discrete):
        raise Error("mismatch", f"A DQN needs a Discrete action space, not {space}. Check --spaces or --env.")
    return space.n


def q_network(
    advantages: Node,
    state_value: Node | None,
    actions: int,
    support: tuple[float, float, int],
    centre: str = "actions",
) -> Network:
    """`support` is the lowest return, the highest, and the number of atoms. `centre` is the axis of dueling."""
    low, high, atoms = support
    if advantages.size != actions * atoms:
        raise misfit("the Q head", f"{advantages.size} outputs", actions * atoms)
    shape = (actions, atoms) if atoms > 1 else (actions,)
    scores = reshape(advantages, *shape)
    if state_value:
        if state_value.size not in (1, shape[-1]):
            raise misfit("the state value head", f"{state_value.size} outputs", atoms)
        scores = scores - reduce("ReduceMean", scores, 0 if centre == "actions" else -1, keep=True)
        scores = scores + (reshape(state_value, 1, state_value.size) if atoms > 1 else state_value)
    if atoms > 1:
        scores = reduce("ReduceSum", softmax(scores) * weight("support", np.linspace(low, high, atoms)))
    return Network(scores, rule=GREEDY)
