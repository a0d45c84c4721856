"""Dicts, tuples and lists of tensors, and their flat form: a dict by path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Dict, Tuple

Path = Tuple[Any, ...]
Flat = Dict[Path, Any]
Order = Tuple[Any, ...]  # Of a dict's keys.
Orders = Dict[Path, Order]


def flatten(nest: Any, path: Path = ()) -> Flat:
    if not isinstance(nest, (Mapping, tuple, list)):
        return {} if nest is None else {path: nest}
    flat: Flat = {}
    for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        flat.update(flatten(item, (*path, *key) if isinstance(key, tuple) else (*path, key)))
    return flat


def fill(template: Any, flat: Flat, path: Path = ()) -> Any:
    """Return new containers in the template's form, since models change the ones that they are given."""
    if isinstance(template, Mapping):
        return {key: fill(item, flat, (*path, key)) for key, item in template.items()}
    if isinstance(template, (tuple, list)):
        items = [fill(item, flat, (*path, at)) for at, item in enumerate(template)]
        return tuple(items) if isinstance(template, tuple) else items
    return None if template is None else flat[path]


def apply(change: Callable[[Any], Any], nest: Any) -> Any:
    return fill(nest, {path: change(leaf) for path, leaf in flatten(nest).items()})


def dicts(nest: Any, path: Path = ()) -> dict[Path, Any]:
    """Return each dict in a nest that has several keys, by its path."""
    if not isinstance(nest, (Mapping, tuple, list)):
        return {}
    found = {path: nest} if isinstance(nest, Mapping) and len(nest) > 1 else {}
    for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        found.update(dicts(item, (*path, key)))
    return found


def orders_of(nest: Any) -> Orders:
    return {path: tuple(level) for path, level in dicts(nest).items()}


def reordered(nest: Any, orders: Orders, path: Path = ()) -> Any:
    """Return a nest in which the dict at each of these paths has those keys first, in that order."""
    if isinstance(nest, Mapping):
        keys = dict.fromkeys([*orders.get(path, ()), *nest])
        return {key: reordered(nest[key], orders, (*path, key)) for key in keys if key in nest}
    if isinstance(nest, tuple):
        return tuple(reordered(item, orders, (*path, at)) for at, item in enumerate(nest))
    return nest


def other_orders(orders: Orders) -> list[Orders]:
    """Return orders that show whether code depends on these. Between them, every key moves."""
    turned = {path: keys[::-1] for path, keys in orders.items()}
    shifted = {path: (*keys[1:], keys[0]) for path, keys in orders.items()}
    return [] if not orders else [turned] if turned == shifted else [turned, shifted]
