"""The order in which RLlib's preprocessor flattens a Dict observation.

It gives the observation's values, one after another, to the slots of the space. A plain dict's values come by
sorted key and an OrderedDict's in its own order. That is decided at each level of nesting, by what the
environment returned, and no checkpoint records it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.key_orders import known_orders, order_everywhere, order_setting
from rlexport.exporter.graph.nodes import reshape
from rlexport.exporter.graph.transforms import Feature, Features
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Box, Discrete, KeyPath, MultiDiscrete, Space
from rlexport.isolation.guest.tracing import nests


class _Placed(NamedTuple):
    features: Features  # Nested as the slots are.
    open_levels: list[KeyPath]  # Where another order would have fitted too.
    forced_levels: list[KeyPath]  # Where only the space's own, unsorted order fits.


def in_slots(context: Context, space: Space, parts: Features) -> Features:
    """Return the space's slots, each holding the member of the observation that RLlib put there."""
    levels = nests.orders_of(parts)
    if not levels:
        return parts
    everywhere, known = order_everywhere(context), known_orders(context, levels, sorts_plain_dicts=True)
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
            _assume_plain(context, path, "dict_order" if len(unsorted) == 1 else order_setting(path))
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


class _Placing:
    """Finds the orders under which each member fits its slot. Under any other, training would have failed."""

    def __init__(self, known: nests.Orders, *, prefer_sorted: bool) -> None:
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
