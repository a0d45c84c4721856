"""Plausible observations drawn from a space, for probes, examples and benchmarks."""

from typing import Any

import numpy as np

from rlexport.formats.spaces import (
    Array,
    Discrete,
    Leaf,
    MultiBinary,
    MultiDiscrete,
    Space,
    leaves,
    nest,
    tensor_dtype,
)

# Environments write "no bound" as float32's largest number and the like.
_NO_REAL_BOUND = 1e6


def sample(space: Space, random: np.random.Generator) -> Any:
    """One observation, as an environment would give it."""
    drawn = (sample_leaf(leaf, random, 1)[0] for _, leaf in leaves(space))
    return nest(space, (value.item() if value.ndim == 0 else value for value in drawn))


def sample_leaf(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
    """A batch for one graph input."""
    shape = (rows, *leaf.shape)
    if isinstance(leaf, Discrete):
        return random.integers(leaf.start, leaf.start + leaf.n, shape)
    if isinstance(leaf, MultiDiscrete):
        return random.integers(0, leaf.nvec, shape)
    if isinstance(leaf, MultiBinary):
        return random.integers(0, 2, shape)
    low, high = leaf.bounds()
    if leaf.dtype.startswith("uint"):
        low = np.maximum(low, 0)
    has_low, has_high = low > -_NO_REAL_BOUND, high < _NO_REAL_BOUND
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    values: Array = low + (high - low) * random.random(shape)
    return (values if leaf.is_float else values.round()).astype(tensor_dtype(leaf))
