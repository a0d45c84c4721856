"""What is to be built. Nothing here knows of Ray."""

from dataclasses import dataclass, field

from rlexport.exporter.building.actions import ActionRule
from rlexport.exporter.building.nodes import Node, graph_input
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, KeyPath, Leaf, Space, tensor_dtype
from rlexport.formats.spec import Assumption, Source, Wrapper


@dataclass
class PolicyDescription:
    observation_space: Space
    action_space: Space
    dist_inputs: Node
    value: Node | None
    action_rule: ActionRule
    training: dict[str, Array] = field(default_factory=dict)  # What only further training needs.
    agents: tuple[str, ...] = ()
    env_wrappers: list[Wrapper] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    deviations: list[str] = field(default_factory=list)


@dataclass
class Description:
    source: Source
    policies: dict[str, PolicyDescription]


def observation_input(path: KeyPath, leaf: Leaf) -> Node:
    return graph_input(tensor_name("observation", path), leaf.shape, tensor_dtype(leaf))
