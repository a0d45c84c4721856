"""What is traced: any kind of model, as one step from tensors to tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ..errors import Refusal
from . import nests


@dataclass
class TraceableModel:
    """A model of any kind, as one step from tensors to tensors.

    `step` takes obs, previous_action, reward and state. It gives dist_inputs and the next state, and action
    where no built-in rule chooses it. `value` is called right after it, with the same inputs.
    """

    model: Any  # What holds the weights.
    step: Callable[[dict[str, Any]], dict[str, Any]]
    value: Callable[[dict[str, Any]], Any] | None = None
    initial_state: Any = ()
    distribution: str | None = None  # The built-in one by which an RLModule acts, once a step has shown it.
    uses_unsent: bool = False  # Whether an RLModule's action needs a layer that no EnvRunner is sent.
    # For a torch model that is not saved by its `state_dict`: what stands in for that, and for `load_state_dict`.
    tensors: Callable[[], dict[str, Any]] | None = None
    restore: Callable[[dict[str, Any]], None] | None = None

    def call(self, template: dict[str, Any], inputs: nests.Flat) -> nests.Flat:
        def nested() -> Any:
            return nests.fill({**template, "state": self.initial_state}, inputs)

        outputs = self.step(nested())
        return nests.flatten({**outputs, "value": self.value(nested())} if self.value else outputs)


def as_array(value: Any) -> Any:
    """Return a tensor as an array of a type that a graph's inputs and outputs may have."""
    array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


def weights_mismatch(problems: list[str]) -> Refusal:
    shown = "".join(f"\n  {problem}" for problem in problems[:8])
    more = f"\n  and {len(problems) - 8} more" if len(problems) > 8 else ""
    return Refusal(
        "mismatch",
        f"The weights don't fit the model that the code builds:{shown}{more}\n"
        "Check that it is the code that was trained, and its settings (--set) and spaces. "
        "If RLlib's own layers differ, name the training environment with --python PATH.",
    )
