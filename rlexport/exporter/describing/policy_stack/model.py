"""What the parts of a ModelV2 share: their options, their weights and their result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlexport.exporter.building.layers import dense
from rlexport.exporter.building.nodes import Node
from rlexport.exporter.describing.activations import activation
from rlexport.exporter.describing.context import Context
from rlexport.exporter.describing.releases import DEFAULTS
from rlexport.exporter.describing.settings import ABSENT
from rlexport.exporter.describing.weights import Weights


@dataclass(frozen=True)
class Output:
    result: Node
    value: Node | None


@dataclass(frozen=True)
class Model:
    context: Context
    weights: Weights
    has_value: bool = False  # Whether anything reads the value branch.
    section: str = "model"  # Where the config has its options.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    forced: Mapping[str, Any] = field(default_factory=dict)  # What an algorithm or an outer model sets.
    prefix: str = ""  # Before its torch names.
    part: str = "encoder"  # In our names.

    def forcing(self, **options: Any) -> "Model":
        return replace(self, forced={**self.forced, **options})

    def get(self, option: str, *, traceless: bool = False) -> Any:
        if option in self.forced:
            return self.forced[option]
        return self.context.settings.get(*self._key(option), traceless=traceless)

    def flag(self, option: str, *, traceless: bool = False) -> bool:
        if option in self.forced:
            return bool(self.forced[option])
        return self.context.settings.flag(*self._key(option), traceless=traceless)

    def size(self, option: str, *, least: int = 1, traceless: bool = False) -> int:
        return self.context.settings.size(*self._key(option), least=least, traceless=traceless)

    def sizes(self, option: str) -> list[int]:
        return (
            list(self.forced[option])
            if option in self.forced
            else self.context.settings.sizes(*self._key(option))
        )

    def activation(self, option: str) -> str:
        return activation(f"{self.section}.{option}", self.get(option, traceless=True))

    def shares_layers(self) -> bool:
        settings = self.context.settings
        if self.weights.is_torch and not settings.rule("torch_models_are_configurable"):
            return True
        # PPO had an option of its own, which it copied over the model's after the config was logged.
        outer = settings.get("vf_share_layers") if self.section == "model" else None
        return (
            outer
            if isinstance(outer, bool) and "vf_share_layers" not in self.forced
            else self.flag("vf_share_layers")
        )

    def dense(
        self, x: Node, name: str, torch: str, tensorflow: str, width: int, function: str = "linear"
    ) -> Node:
        return dense(x, name, *self.weights.layer(self.prefix + torch, tensorflow, width, x.size), function)

    def _key(self, option: str) -> tuple[str, Any]:
        default = self.defaults.get(
            option, ABSENT if self.section == "model" else DEFAULTS[f"model.{option}"]
        )
        return f"{self.section}.{option}", default
