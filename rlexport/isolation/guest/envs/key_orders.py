"""How a live environment orders the keys of its observations, which no checkpoint records."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any


class Sampled(OrderedDict):  # type: ignore[type-arg]
    """What a Dict space's `sample` gave. Whether that is an OrderedDict depends on Gymnasium's release."""


def first_observations(env: Any) -> list[Any]:
    """Return the observations of a reset and of one random step, without their values, as far as those run."""
    observations = []
    with ExitStack() as stack, suppress(Exception):
        spaces = sys.modules.get("gymnasium.spaces")
        if spaces:
            sample = spaces.Dict.sample
            stack.callback(setattr, spaces.Dict, "sample", sample)  # Every conversion would import `mock`.
            spaces.Dict.sample = lambda *given, **named: Sampled(sample(*given, **named))
        first = env.reset()
        # Old Gym's reset returns no info. Its observation may itself be a tuple.
        with_info = isinstance(first, tuple) and not env.observation_space.contains(first)
        first = first[0] if with_info else first
        observations.append(_emptied(first))
        action = env.action_space.sample()
        if hasattr(env, "get_agent_ids") or hasattr(env, "possible_agents"):
            action = {agent: env.action_space.sample() for agent in first}
        observations.append(_emptied(env.step(action)[0]))
    return observations


def _emptied(value: Any) -> Any:
    """Return the containers of an observation, in types that another process can read."""
    if isinstance(value, Mapping):
        kind = next((kind for kind in (Sampled, OrderedDict) if isinstance(value, kind)), dict)
        return kind((key, _emptied(item)) for key, item in value.items())
    return tuple(map(_emptied, value)) if isinstance(value, (tuple, list)) else None
