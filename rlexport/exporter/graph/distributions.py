"""Action distributions: from the network's output to the policy's own action, greedy or sampled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rlexport.errors import Error
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    argmax,
    clip,
    concat,
    graph_input,
    one_hot,
    reduce,
    reshape,
    split,
)
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Box, Discrete, KeyPath, Leaf, MultiBinary, MultiDiscrete, Space, leaves
from rlexport.formats.spec import SMALLEST_NOISE

_SQUASHED_LOG_STD = (-20, 2)
_SMALL = 1e-6


@dataclass(frozen=True)
class ActionDistribution:
    """How the action comes about. Dict members always lie in `dist_inputs` by sorted key."""

    # What a Box's inputs are. "deterministic" also makes a Discrete's inputs scores, which are never sampled.
    kind: Literal["gaussian", "squashed-gaussian", "deterministic"] = "gaussian"
    squashes_mode: bool = True  # Whether a squashed Gaussian's greedy action goes through tanh too.
    # The raw actions by output name, where the user's own code chooses them.
    traced: Mapping[str, Node] | None = None

    def width(self, space: Space) -> int:
        """Return how many inputs the distribution takes."""
        per_number = 1 if self.kind == "deterministic" else 2
        return sum(sum(_categories(leaf)) or per_number * math.prod(leaf.shape) for _, leaf in leaves(space))

    def spec_name(self, space: Space) -> str:
        """Return the distribution's name in the spec."""
        if self.traced:
            return "custom"
        discrete = "argmax" if self.kind == "deterministic" else "categorical"
        return "+".join(sorted({discrete if _categories(leaf) else self.kind for _, leaf in leaves(space)}))


@dataclass(frozen=True)
class Choice:
    raw: dict[str, Node]  # By the leaf's output name: the policy's own output, which it may remember.
    logp: Node | None


def raw_action(path: KeyPath, leaf: Leaf) -> Node:
    """Return this step's action before its transforms, for state to remember."""
    dtype = "int64" if isinstance(leaf, MultiBinary) or _categories(leaf) else "float32"
    return Node("chosen", (), leaf.shape, dtype, name=tensor_name("action", path))


def choose(dist_inputs: Node, space: Space, distribution: ActionDistribution, *, explore: bool) -> Choice:
    if distribution.traced:
        return Choice(dict(distribution.traced), None)
    if dist_inputs.shape != (distribution.width(space),):
        raise shape_mismatch(
            "the network", f"{dist_inputs.size} outputs", f"{distribution.width(space)} (actions: {space})"
        )
    # One uniform number for each input: a Gumbel for each logit, and a Box-Muller pair for each Gaussian.
    noise = graph_input("noise", dist_inputs.shape)
    raw, logps, start = {}, [], 0
    for path, leaf in leaves(space, sort=True):
        name, part = tensor_name("action", path), slice(start, start + distribution.width(leaf))
        start = part.stop
        uniform = clip(noise[part], SMALLEST_NOISE, 1 - 2 * SMALLEST_NOISE) if explore else None
        if isinstance(leaf, Box) and leaf.is_float:
            action, logp = _continuous(dist_inputs[part], uniform, distribution)
        else:
            action, logp = _categorical(dist_inputs[part], uniform, _categories(leaf))
        raw[name] = reshape(action, *leaf.shape)
        logps += logp
    return Choice(raw, sum(logps[1:], logps[0]) if logps else None)


def _categories(leaf: Leaf) -> list[int]:
    """Return the size of each categorical choice in a leaf; none for real numbers."""
    if isinstance(leaf, Discrete):
        return [leaf.n]
    if isinstance(leaf, MultiDiscrete):
        return list(leaf.nvec)
    if isinstance(leaf, Box) and leaf.is_float:
        return []
    if isinstance(leaf, Box) and leaf.is_bounded:
        low, high = leaf.bounds()
        return [int(high.max() - low.min()) + 1] * low.size
    raise Error("unsupported", f"The action space {leaf} has no built-in distribution.")


def _categorical(logits: Node, uniform: Node | None, counts: list[int]) -> tuple[Node, list[Node]]:
    scores = logits if uniform is None else logits - apply("Log", apply("Neg", apply("Log", uniform)))
    picks, logps, start = [], [], 0
    for count in counts:
        picks.append(argmax(scores[start : start + count]))
        if uniform is not None:
            # A masked logit is minus infinity, and zero times that is NaN.
            finite = clip(apply("LogSoftmax", logits[start : start + count], axis=-1), -3e38, 0)
            logps.append(reduce("ReduceSum", finite * one_hot(picks[-1], count)))
        start += count
    return picks[0] if len(picks) == 1 else concat(reshape(pick, 1) for pick in picks), logps


def _continuous(
    inputs: Node, uniform: Node | None, distribution: ActionDistribution
) -> tuple[Node, list[Node]]:
    if distribution.kind == "deterministic":
        return inputs, []
    squashed = distribution.kind == "squashed-gaussian"
    action, log_std = split(inputs, 2)
    density = None
    if uniform is not None:
        log_std = clip(log_std, *_SQUASHED_LOG_STD) if squashed else log_std
        radius, angle = split(uniform, 2)
        normal = apply("Sqrt", apply("Log", radius) * -2) * apply("Cos", angle * math.tau)
        action = action + apply("Exp", log_std) * normal
        density = normal * normal * -0.5 - log_std - math.log(math.tau) / 2
    if squashed and density is not None:
        # The slope of tanh, in a form that keeps its digits where 1 - tanh^2 would lose them.
        decay = apply("Exp", apply("Abs", action) * -2)
        density = density - apply("Log", decay * 4 / ((decay + 1) * (decay + 1)) + _SMALL)
    if squashed and (density is not None or distribution.squashes_mode):
        action = apply("Tanh", action)
    return action, [] if density is None else [reduce("ReduceSum", density)]
