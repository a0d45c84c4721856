"""The parts of a network that both API stacks configure alike: convolutions, LSTMs and Q-value heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Network
from rlexport.exporter.frontends.rllib.settings import Settings, invalid, whole
from rlexport.exporter.frontends.rllib.versions import CONV_FILTERS
from rlexport.exporter.frontends.rllib.weights import Slot, Weights, tf_name
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.nodes import Node, Shape, reduce, reshape, softmax, weight
from rlexport.formats.spaces import Array, Discrete, Space

_FORM = "a list of [channels, kernel, stride], such as [[16,[8,8],4],[32,[4,4],2]]"


@dataclass(frozen=True)
class ConvFilter:
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padded: bool = True

    def pads(self, size: Shape, *, may_crop: bool) -> list[int]:
        """Return "same" padding, with the odd pixel at the end. RLlib's torch version can come out negative."""
        if not self.padded:
            return [0, 0, 0, 0]
        totals = [
            (math.ceil(length / stride) - 1) * stride + kernel - length
            for length, kernel, stride in zip(size, self.kernel, self.stride, strict=True)
        ]
        totals = totals if may_crop else [max(total, 0) for total in totals]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def conv_filters(
    settings: Settings, key: str, stated: Any, size: Shape, stored: Sequence[tuple[int, int, int]] = ()
) -> list[ConvFilter]:
    """Return the convolutions for an image of this size.

    `stated` is the config's value. `stored` has the channels and kernels that the weights show.
    """
    if not stated:
        stated = settings.in_release(CONV_FILTERS.get(size, []))
        kernels = [_pair(key, item[1]) for item in stated]
        if not stated or (stored and kernels[: len(stored)] != [item[1:] for item in stored]):
            raise Error(
                "needs-settings",
                f"Nothing records the strides, and RLlib has no default that fits an image of {size} and these "
                f"weights. Give {strides_option(key, stored)}.",
            )
    if not isinstance(stated, list | tuple) or not all(
        isinstance(item, list | tuple) and len(item) in (3, 4) for item in stated
    ):
        raise invalid(key, stated, _FORM)
    return [
        ConvFilter(
            whole(key, item[0]), _pair(key, item[1]), _pair(key, item[2]), len(item) == 3 or item[3] == "same"
        )
        for item in stated
    ]


def strides_option(key: str, stored: Sequence[tuple[int, int, int]]) -> str:
    """Return the option that gives the filters, with all that the weights show filled in."""
    if not stored:
        return f"--set {key}=VALUE, {_FORM}"
    filters = ",".join(f"[{channels},[{height},{width}],STRIDE]" for channels, height, width in stored)
    return f"--set '{key}=[{filters}]', with each STRIDE filled in"


def _pair(key: str, value: Any) -> tuple[int, int]:
    height, width = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return whole(key, height), whole(key, width)


def lstm_weights(weights: Weights, torch: str, inputs: int, width: int) -> tuple[Array, Array, Array]:
    def take(torch_part: str, tf_part: str, *shape: int) -> Array:
        names = rf"{torch}\.{torch_part}_l0", tf_name("lstm_cell|lstm", tf_part)
        return weights.take(Slot(*names, shape, "tensorflow" if len(shape) == 2 else "neither"))

    kernel = take("weight_ih", "kernel", 4 * width, inputs)
    recurrent = take("weight_hh", "recurrent_kernel", 4 * width, width)
    bias = take("bias_ih", "bias", 4 * width)
    return kernel, recurrent, bias + take("bias_hh", "", 4 * width) if weights.is_torch else bias


GREEDY = ActionDistribution("deterministic")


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
    """Return the Q-values of a DQN's heads.

    `support` is the lowest return, the highest, and the number of atoms. `centre` is the axis of dueling.
    """
    low, high, atoms = support
    if advantages.size != actions * atoms:
        raise shape_mismatch("the Q head", f"{advantages.size} outputs", actions * atoms)
    shape = (actions, atoms) if atoms > 1 else (actions,)
    scores = reshape(advantages, *shape)
    if state_value:
        if state_value.size not in (1, shape[-1]):
            raise shape_mismatch("the state value head", f"{state_value.size} outputs", atoms)
        scores = scores - reduce("ReduceMean", scores, 0 if centre == "actions" else -1, keep=True)
        scores.constants["dueling_centres_actions"] = float(centre == "actions")
        scores = scores + (reshape(state_value, 1, state_value.size) if atoms > 1 else state_value)
    if atoms > 1:
        scores = reduce("ReduceSum", softmax(scores) * weight("support", np.linspace(low, high, atoms)))
    return Network(scores, distribution=GREEDY)
