"""What one policy's IR is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.notes import Notes
from rlexport.exporter.frontends.rllib.settings import ABSENT, Settings, activation
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.nodes import Node
from rlexport.exporter.options import ConvertOptions

BY_AGENT = b"by agent"  # In `traces`, once a connector has asked whose episode it is.


@dataclass(frozen=True)
class Context:
    checkpoint: Checkpoint
    policy_id: str
    stored: StoredPolicy
    options: ConvertOptions
    settings: Settings
    notes: Notes
    traces: dict[bytes, Any] = field(default_factory=dict)  # Of the user's connectors, for all policies.
    observations: Sequence[Any] = ()  # The `first_observations` of the environment of --wrappers.
    traced: dict[str, None] = field(default_factory=dict)  # The names of those that this entry holds.

    def sampler_setting(self, key: str, *, inferable: bool = True) -> Any:
        """Return an option that RLlib's sampler takes from the algorithm, even where a policy has its own value."""
        stored = self.stored
        if self.settings.is_given(key) or not stored.sampler_config:
            return self.settings.get(key, inferable=inferable)
        return stored.sampler_config.get(key, self.settings.default(key))

    def activation(self, key: str, default: Any = ABSENT) -> str:
        return activation(key, self.settings.get(key, default, inferable=False))


@dataclass(frozen=True)
class Network:
    """What an algorithm makes of the model's input."""

    dist_inputs: Node
    value: Node | None = None
    distribution: ActionDistribution = field(default_factory=ActionDistribution)
