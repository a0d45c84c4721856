"""Seeded observations and rewards that bring out the differences between two policies."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlexport.errors import Error, listing
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import (
    Array,
    Dict,
    Discrete,
    KeyPath,
    MultiDiscrete,
    Space,
    Tuple,
)
from rlexport.formats.spaces.sampling import realistic, sample_many

STEPS = 25


def draw_episode(space: Space, weights: dict[str, Array], random: np.random.Generator) -> dict[str, Any]:
    """Draw one episode's observations and rewards.

    `rewards[i]` is what the action for `observations[i]` earns.
    """
    strategy = realistic(weights.get("filter.mean"), weights.get("filter.scale"))
    observations = sample_many(space, random, STEPS, strategy)
    return {"observations": observations, "rewards": (random.integers(-128, 129, STEPS) / 64).tolist()}


def dict_orders(
    space: Space, settings: Mapping[str, Any], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, list[str] | None, str | None]]:
    """Yield each Dict's path, its keys if it is to be an OrderedDict, and its setting if that choice is a guess.

    It is no guess if the user states it, or if the members would not fit the space's slots in sorted order.
    """
    if isinstance(space, Dict):
        own, setting = list(space.spaces), tensor_name("dict_order.observation", path)
        fits = [_slot(space.spaces[key]) for key in sorted(own)] == list(map(_slot, space.spaces.values()))
        stated = settings.get(setting, settings.get("dict_order") if fits else "space")
        if isinstance(stated, list | tuple) and sorted(map(str, stated)) == sorted(own):
            yield path, list(map(str, stated)), None
        elif stated in ("space", "sorted", None):
            is_guess = stated is None and own != sorted(own)
            yield path, own if stated == "space" else None, setting if is_guess else None
        else:
            raise Error("bad-argument", f"{setting} must be sorted, space, or a list of {listing(own)}.")
    if isinstance(space, Dict | Tuple):
        for key, item in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from dict_orders(item, settings, (*path, key))


def _slot(space: Space) -> object:
    """Return what two members have in common if each fits the other's slot."""
    if isinstance(space, Dict):
        return sorted(repr(_slot(item)) for item in space.spaces.values())
    if isinstance(space, Tuple):
        return tuple(map(_slot, space.spaces))
    return space if isinstance(space, Discrete | MultiDiscrete) else math.prod(space.shape)
