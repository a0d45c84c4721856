"""What the parts of a ModelV2 share: their options, their weights and their result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.settings import ABSENT, activation
from rlexport.exporter.frontends.rllib.versions import DEFAULTS
from rlexport.exporter.frontends.rllib.weights import NamedWeights, Slot, Weights
from rlexport.exporter.graph.layers import finish_layer, linear
from rlexport.exporter.graph.nodes import Node, apply, weight
from rlexport.formats.spec import Layer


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

    def get(self, option: str, *, inferable: bool = True) -> Any:
        if option in self.forced:
            return self.forced[option]
        return self.context.settings.get(*self._key(option), inferable=inferable)

    def flag(self, option: str, *, inferable: bool = True) -> bool:
        if option in self.forced:
            return bool(self.forced[option])
        return self.context.settings.flag(*self._key(option), inferable=inferable)

    def size(self, option: str, *, least: int = 1, inferable: bool = True) -> int:
        return self.context.settings.size(*self._key(option), least=least, inferable=inferable)

    def sizes(self, option: str) -> list[int]:
        return (
            list(self.forced[option])
            if option in self.forced
            else self.context.settings.sizes(*self._key(option))
        )

    def activation(self, option: str) -> str:
        return activation(f"{self.section}.{option}", self.get(option, inferable=False))

    def shares_layers(self) -> bool:
        """Return whether the value shares the actor's layers.

        Named weights show it. The config can mislead: PPO once had an option of its own that overrode it.
        """
        if isinstance(self.weights, NamedWeights):
            separate = (
                rf"{self.prefix}_value_branch_separate\..*",
                r".*/((fc|conv)_value_|value_function/(fc|conv)).*",
            )
            return not self.weights.count(*separate)
        settings = self.context.settings
        if self.weights.is_torch and not settings.rule("torch_has_separate_value_layers"):
            return True
        outer = (
            None
            if "vf_share_layers" in self.forced or self.section != "model"
            else settings.get("vf_share_layers")
        )
        return outer if isinstance(outer, bool) else self.flag("vf_share_layers")

    def dense(
        self, x: Node, name: str, torch: str, tensorflow: str, width: int, function: str = "linear"
    ) -> Node:
        y = linear(x, name, *self.weights.layer(self.prefix + torch, tensorflow, width, x.size))
        return self.activate(y, name, "dense", torch, function)

    def activate(self, x: Node, name: str, kind: str, torch: str, function: str) -> Node:
        """Apply a layer's activation.

        RLlib's own Swish for torch had a learned slope.
        """
        slope = Slot(rf"{self.prefix}{torch}\._model\.(1|2)\._beta", "", ())
        if function == "silu" and self.weights.is_torch:
            named = isinstance(self.weights, NamedWeights)
            if self.weights.has(
                slope.torch, "", not named and self.context.settings.rule("torch_swish_learns_slope")
            ):
                x.layer = None
                y = x * apply("Sigmoid", x * weight(f"{name}.slope", self.weights.take(slope)))
                y.layer = Layer(name, kind, y.shape, "swish")
                return y
        return finish_layer(x, name, kind, function)

    def _key(self, option: str) -> tuple[str, Any]:
        default = self.defaults.get(
            option, ABSENT if self.section == "model" else DEFAULTS[f"model.{option}"]
        )
        return f"{self.section}.{option}", default
