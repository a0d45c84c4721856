"""Dicts, tuples and lists of tensors, and their flat form: a dict by path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Dict, Tuple

Path = Tuple[Any, ...]
Flat = Dict[Path, Any]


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
