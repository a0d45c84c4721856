"""Drawing observations from a space, with a strategy for each purpose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlexport.formats.spaces import (
    Array,
    Box,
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


# Small numbers keep tanh units from saturating, and large ones reach a filter's clip and an action's bounds.
_SCALES = (1, 0.1, 1, 0.01, 5, 1, 30)

# Draws this many rows for one leaf.
Strategy = Callable[[Leaf, np.random.Generator, int], Array]


def uniform(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
    """Draw evenly within the bounds, or from a range of 2 where there are none."""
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


def half_small(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
    """Draw evenly, and shrink half of the rows into [-1, 1], in case wide bounds saturate the network."""
    drawn = uniform(leaf, random, rows)
    if drawn.dtype.kind == "f":
        drawn[rows // 2 :] /= max(1, np.abs(drawn).max())
    return drawn


def varied(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
    """Draw each row in one of many ways, to reach a model's special cases.

    A mask is a Box that is always at its bounds, and a board one of whole numbers.
    """
    usual = uniform(leaf, random, rows)
    if not isinstance(leaf, Box):
        return usual
    low, high = leaf.bounds()
    low = np.maximum(low, 0) if leaf.dtype.startswith("uint") else low
    lowest, highest = (np.where(np.abs(bound) < _NO_REAL_BOUND, bound, usual) for bound in (low, high))
    corners = np.where(random.random(usual.shape) < 0.5, lowest, highest)
    normal = random.normal(size=usual.shape)
    kinds: list[Any] = [usual, usual, corners, corners, lowest, highest, 0 * normal, (3 * normal).round()]
    kinds += [np.abs(usual), -np.abs(usual), normal / 10, normal, 10 * normal, 100 * normal]
    chosen = np.stack([kinds[kind][row] for row, kind in enumerate(random.integers(len(kinds), size=rows))])
    clipped: Array = np.clip(chosen if leaf.is_float else chosen.round(), low, high).astype(usual.dtype)
    return clipped


def realistic(mean: Array | None = None, deviation: Array | None = None) -> Strategy:
    """Return a strategy for what an environment may give: within the bounds, in its own type, at several scales.

    Every second row lies around a filter's mean if the leaf has its shape, or else may be an action mask.
    """

    def draw(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
        drawn = uniform(leaf, random, rows)
        if not isinstance(leaf, Box):
            return drawn
        (low, high), values = leaf.bounds(), drawn
        if leaf.is_float:
            scales = np.resize(_SCALES, rows).reshape(rows, *[1] * len(leaf.shape))
            values = drawn * np.where((low <= 0) & (high > 1), scales, 1)
        odd = values[1::2]
        if leaf.is_float and mean is not None and deviation is not None and mean.shape == leaf.shape:
            odd[:] = mean + deviation * random.standard_normal(odd.shape)
        elif (leaf.low, leaf.high) == (0, 1) and len(leaf.shape) == 1 and odd.size:
            odd[:] = odd.round()
            odd[np.arange(len(odd)), random.integers(leaf.shape[0], size=len(odd))] = 1
        return np.asarray(np.clip(values, low, high), leaf.dtype)

    return draw


def around(mean: Array, deviation: Array) -> Strategy:
    """Return a strategy that draws a Box from a Gaussian, and every fourth row far enough to reach a filter's clip."""

    def draw(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
        assert isinstance(leaf, Box)
        noise = np.resize([1, 1, 1, 20], rows)[:, None] * random.standard_normal((rows, mean.size))
        return np.asarray(mean.ravel() + deviation.ravel() * noise, leaf.dtype).reshape(rows, *leaf.shape)

    return draw


def sample_batch(
    space: Space, random: np.random.Generator, rows: int, strategy: Strategy = uniform
) -> list[Array]:
    """Draw a batch for each leaf, in the order of `leaves`."""
    return [strategy(leaf, random, rows) for _, leaf in leaves(space)]


def sample_many(
    space: Space, random: np.random.Generator, rows: int, strategy: Strategy = uniform
) -> list[Any]:
    """Draw observations, each as an environment would give it."""
    columns = [
        column.tolist() if isinstance(leaf, Discrete) else list(map(np.array, column))
        for (_, leaf), column in zip(leaves(space), sample_batch(space, random, rows, strategy), strict=True)
    ]
    return [nest(space, iter(row)) for row in zip(*columns, strict=True)]


def sample(space: Space, random: np.random.Generator, strategy: Strategy = uniform) -> Any:
    """Draw one observation."""
    return sample_many(space, random, 1, strategy)[0]
