"""What the user supplied, and what describing one policy works from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlexport.exporter.building.actions import ActionRule
from rlexport.exporter.building.nodes import Node
from rlexport.exporter.describing.activations import activation
from rlexport.exporter.describing.notes import Notes
from rlexport.exporter.describing.settings import ABSENT, Settings
from rlexport.exporter.reading.checkpoint import Checkpoint, StoredPolicy


@dataclass(frozen=True)
class Hints:
    """`convert`'s arguments, as far as they add to the files."""

    policies: Sequence[str] | None = None
    spaces: Any = None
    env: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # Under dotted keys.
    agents: Mapping[str, str] = field(default_factory=dict)
    code: str | os.PathLike[str] | None = None
    python: str | os.PathLike[str] | None = None
    strict: bool = False


@dataclass(frozen=True)
class Context:
    checkpoint: Checkpoint
    policy_id: str
    stored: StoredPolicy
    hints: Hints
    settings: Settings
    notes: Notes

    def sampler_setting(self, key: str, *, traceless: bool = False) -> Any:
        """An option that RLlib's sampler takes from the algorithm, even where a policy has its own value."""
        stored = self.stored
        if self.settings.is_given(key) or not stored.sampler_config:
            return self.settings.get(key, traceless=traceless)
        return stored.sampler_config.get(key, self.settings.default(key))

    def activation(self, key: str, default: Any = ABSENT) -> str:
        return activation(key, self.settings.get(key, default, traceless=True))


@dataclass(frozen=True)
class Network:
    """What an algorithm makes of the model's input. The rule's scaling is filled in later."""

    dist_inputs: Node
    value: Node | None = None
    rule: ActionRule = field(default_factory=ActionRule)
