"""Seeded observations and rewards that bring out the differences between two policies."""

from typing import Any

import numpy as np

from rlexport.formats.samples import sample_leaf
from rlexport.formats.spaces import Array, Box, Discrete, Leaf, MultiDiscrete, Space, leaves, nest

STEPS = 25
# Small numbers keep tanh units from saturating, and large ones reach a filter's clip and an action's bounds.
_SCALES = (1, 0.1, 1, 0.01, 5, 1, 30)


def draw_episode(space: Space, weights: dict[str, Array], random: np.random.Generator) -> dict[str, Any]:
    """`rewards[i]` is what the action for `observations[i]` earns."""
    usual = (weights["filter.mean"], weights["filter.scale"]) if "filter.mean" in weights else None
    observations = [
        nest(space, (_draw(leaf, step, usual, random) for _, leaf in leaves(space))) for step in range(STEPS)
    ]
    return {"observations": observations, "rewards": (random.integers(-128, 129, STEPS) / 64).tolist()}


def _draw(leaf: Leaf, step: int, usual: tuple[Array, Array] | None, random: np.random.Generator) -> Any:
    values = sample_leaf(leaf, random, 1)[0]
    if isinstance(leaf, Discrete):
        return int(values)
    if not isinstance(leaf, Box):
        return values
    low, high = leaf.bounds()
    if leaf.is_float and usual and usual[0].shape == leaf.shape and step % 2:
        values = usual[0] + usual[1] * random.standard_normal(leaf.shape)
    elif (leaf.low, leaf.high) == (0, 1) and len(leaf.shape) == 1 and step % 2:  # It may be an action mask.
        values = values.round()
        values[random.integers(values.size)] = 1
    elif leaf.is_float:
        values = values * np.where((low <= 0) & (high > 1), _SCALES[step % len(_SCALES)], 1)
    return np.asarray(np.clip(values, low, high), leaf.dtype)


def needs_ordered_dicts(space: Space) -> bool:
    """Whether the environment must have returned OrderedDicts: sorted, its members would not fit their slots."""

    def slots(sort: bool) -> list[tuple[int, ...]]:
        return [
            (leaf.n,)
            if isinstance(leaf, Discrete)
            else (sum(leaf.nvec),)
            if isinstance(leaf, MultiDiscrete)
            else leaf.shape
            for _, leaf in leaves(space, sort=sort)
        ]

    return slots(True) != slots(False)
