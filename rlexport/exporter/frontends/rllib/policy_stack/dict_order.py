"""The order in which RLlib's preprocessor flattens a Dict observation.

It gives the observation's values, one after another, to the slots of the space. A plain dict's values come by
sorted key and an OrderedDict's in its own order. That is decided at each level of nesting, by what the
environment returned, and no checkpoint records it.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rlexport.errors import Error, listing, shell_word
from rlexport.exporter.frontends.environments import first_observations
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.settings import invalid
from rlexport.exporter.frontends.rllib.versions import Since
from rlexport.exporter.graph.nodes import reshape
from rlexport.exporter.graph.transforms import Feature, Features
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Box, Dict, Discrete, KeyPath, MultiDiscrete, Space, Tuple, leaves

Order = tuple[str, ...]
# Gymnasium's `Dict.sample` returned an OrderedDict before 1.0, which RLlib took up in Ray 2.39.
_SAMPLES_ARE_ORDERED = Since({"0": True, "2.39": False})


class _Placed(NamedTuple):
    features: Features  # Nested as the slots are.
    open_levels: list[KeyPath]  # Where another order would have fitted too.
    forced_levels: list[KeyPath]  # Where only the space's own, unsorted order fits.


def in_slots(context: Context, space: Space, parts: Features) -> Features:
    """Return the space's slots, each holding the member of the observation that RLlib put there."""
    levels = dict(_levels(space, ()))
    if not levels:
        return parts
    everywhere = context.settings.get("dict_order", None)
    if everywhere not in (None, "sorted", "space"):
        raise invalid("dict_order", everywhere, "sorted or space")
    known = _stated_orders(context, levels)
    if everywhere is None and known.keys() != levels.keys():
        known = _observed_orders(context, space) | known
    placed = _Placing(known, prefer_sorted=everywhere != "space").place(parts, parts, ())
    is_recorded = context.stored.observation_space is not None
    if not is_recorded and (placed is None or (everywhere == "sorted" and placed.forced_levels)):
        # The user listed the keys in another order than the environment's space had them.
        placed = _Placing(known, prefer_sorted=True).place(parts, _sorted(parts), ())
    if placed is None:
        raise Error(
            "mismatch",
            f"In the order that --env or --set gives, the members of the observation don't fit the slots of "
            f"{space}, so RLlib would have failed on them. Leave that option out.",
        )
    if everywhere is None:
        unsorted = [path for path, keys in levels.items() if keys != tuple(sorted(keys))]
        for path in placed.open_levels:
            _assume_plain(context, path, "dict_order" if len(unsorted) == 1 else _setting(path))
        if placed.forced_levels and not is_recorded:
            context.notes.assume(
                "The observation's keys are assumed to be given in the order that the environment's space had. "
                "Gym sorts them unless the space was made from an OrderedDict: if it did, list them sorted.",
                "--set dict_order=space",
            )
    return placed.features


def _assume_plain(context: Context, path: KeyPath, setting: str) -> None:
    context.notes.assume(
        f"The keys of {tensor_name('observation', path)} are not sorted, and RLlib flattened them as the "
        "environment returned them. A plain dict is assumed, which RLlib sorts. If it returned an OrderedDict, "
        f"use {setting}=space. --env finds out from a real observation.",
        f"--set {setting}=sorted",
    )


def _setting(path: KeyPath) -> str:
    return tensor_name("dict_order.observation", path)


def _levels(space: Space, path: KeyPath) -> Iterator[tuple[KeyPath, Order]]:
    """Yield each Dict that has several keys, with their order in the space."""
    if isinstance(space, Dict) and len(space.spaces) > 1:
        yield path, tuple(space.spaces)
    if isinstance(space, Dict | Tuple):
        for key, item in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _levels(item, (*path, key))


def _stated_orders(context: Context, levels: dict[KeyPath, Order]) -> dict[KeyPath, Order]:
    orders = {}
    for path, keys in levels.items():
        stated = context.settings.get(_setting(path), None)
        if stated in ("sorted", "space"):
            orders[path] = keys if stated == "space" else tuple(sorted(keys))
        elif isinstance(stated, list | tuple) and sorted(map(str, stated)) == sorted(keys):
            orders[path] = tuple(map(str, stated))
        elif stated is not None:
            raise invalid(_setting(path), stated, f"sorted, space, or a list of the keys {listing(keys)}")
    return orders


def _observed_orders(context: Context, space: Space) -> dict[KeyPath, Order]:
    """Return the orders in a real observation of the user's environment, if there is one that runs."""
    if context.options.env is None:
        return {}
    ordered = context.settings.in_release(_SAMPLES_ARE_ORDERED)
    seen = []
    for observation in first_observations(context.options.env, ordered_samples=ordered):
        by_agent = list(observation.values()) if isinstance(observation, Mapping) else []
        for candidate in [observation, *by_agent]:
            with suppress(LookupError, TypeError):
                seen.append(_orders_in(space, candidate))
                break
    for path, order in seen[-1].items() if seen else ():
        if order != seen[0][path] and not context.settings.is_given(_setting(path)):
            context.notes.assume(
                f"The environment's reset and step order the keys of {tensor_name('observation', path)} "
                "differently, so RLlib flattened each episode's first observation in another order. Step's "
                "order is assumed for all.",
                "--set " + shell_word(f"{_setting(path)}={json.dumps(order)}"),
            )
    return seen[-1] if seen else {}


def _orders_in(space: Space, observation: Any) -> dict[KeyPath, Order]:
    def member(path: KeyPath) -> Any:
        found = observation
        for key in path:
            found = found[key]
        return found

    for path, _ in leaves(space):
        member(path)
    orders = {}
    for path, keys in _levels(space, ()):
        if set(level := member(path)) != set(keys):
            raise KeyError(path)
        orders[path] = tuple(level if isinstance(level, OrderedDict) else sorted(level))
    return orders


class _Placing:
    """Finds the orders under which each member fits its slot. Under any other, training would have failed."""

    def __init__(self, known: dict[KeyPath, Order], *, prefer_sorted: bool) -> None:
        self._known, self._prefer_sorted = known, prefer_sorted
        self._done: dict[tuple[int, int], _Placed | None] = {}

    def place(self, member: Features, slot: Features, path: KeyPath) -> _Placed | None:
        if (key := (id(member), id(slot))) not in self._done:
            self._done[key] = self._place(member, slot, path)
        return self._done[key]

    def _place(self, member: Features, slot: Features, path: KeyPath) -> _Placed | None:
        if isinstance(member, Feature) and isinstance(slot, Feature):
            return _place_leaf(member, slot)
        if isinstance(member, tuple) and isinstance(slot, tuple):
            return self._place_each(dict(enumerate(member)), slot, path)
        if not (isinstance(member, dict) and isinstance(slot, dict)):
            return None
        own, plain = tuple(member), tuple(sorted(member))
        orders = [self._known[path]] if path in self._known else list(dict.fromkeys([plain, own]))
        tried = [self._place_each({key: member[key] for key in order}, slot, path) for order in orders]
        fitting = [placed for placed in tried if placed]
        if len(fitting) > 1:
            chosen = fitting[0 if self._prefer_sorted else 1]
            return chosen._replace(open_levels=[path, *chosen.open_levels])
        if fitting and not tried[0]:
            return fitting[0]._replace(forced_levels=[path, *fitting[0].forced_levels])
        return fitting[0] if fitting else None

    def _place_each(
        self,
        members: Mapping[Any, Features],
        slots: dict[str, Features] | tuple[Features, ...],
        path: KeyPath,
    ) -> _Placed | None:
        if len(members) != len(slots):
            return None
        filled, open_levels, forced_levels = [], [], []
        for (key, member), slot in zip(
            members.items(), slots.values() if isinstance(slots, dict) else slots, strict=True
        ):
            if (placed := self.place(member, slot, (*path, key))) is None:
                return None
            filled.append(placed.features)
            open_levels += placed.open_levels
            forced_levels += placed.forced_levels
        features = dict(zip(slots, filled, strict=True)) if isinstance(slots, dict) else tuple(filled)
        return _Placed(features, open_levels, forced_levels)


def _place_leaf(member: Feature, slot: Feature) -> _Placed | None:
    """Put one member of the observation into a slot, or return None if it does not fit.

    A one-hot slot takes only its own space. Any other takes as many numbers as it has, in any shape.
    """
    if any(isinstance(side.leaf, Discrete | MultiDiscrete) for side in (member, slot)):
        return _Placed(member, [], []) if member.leaf == slot.leaf else None
    if member.node.size != slot.node.size:
        return None
    if member.node.shape != slot.node.shape:
        dtype = member.leaf.dtype if isinstance(member.leaf, Box) else "int64"
        member = Feature(reshape(member.node, *slot.node.shape), Box(slot.node.shape, dtype))
    return _Placed(member, [], [])


def _sorted(parts: Features) -> Features:
    if isinstance(parts, dict):
        return {key: _sorted(parts[key]) for key in sorted(parts)}
    return tuple(map(_sorted, parts)) if isinstance(parts, tuple) else parts
