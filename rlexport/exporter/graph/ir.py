"""What is to be built. Nothing here knows of Ray."""

from dataclasses import dataclass, field
from pathlib import Path

from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.nodes import Node
from rlexport.exporter.graph.transforms import Transform
from rlexport.formats.spaces import Array, Space
from rlexport.formats.spec import Assumption, Folding, Source, Wrapper


@dataclass
class PolicyIR:
    observation_space: Space
    action_space: Space
    dist_inputs: Node
    value: Node | None
    distribution: ActionDistribution
    training: dict[str, Array] = field(default_factory=dict)  # What only further training needs.
    agents: tuple[str, ...] = ()
    env_wrappers: list[Wrapper] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    deviations: list[str] = field(default_factory=list)
    # In order, by name. Those called "clip" and "unsquash" make up the spec's `action_scaling`.
    action_transforms: dict[str, Transform] = field(default_factory=dict)
    env_action_space: Space | None = None  # What the transforms give, where that is not `action_space`.
    folding: Folding | None = None
    after: str | None = None
    traced: tuple[str, ...] = ()


@dataclass
class ArtifactIR:
    source: Source
    policies: dict[str, PolicyIR]
    path: Path | None = None  # The file or folder that was read, which is never written to.
