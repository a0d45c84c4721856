"""Reading from a wrapper's source which numbers it may change, on branches that neither a trace nor a trial takes.

A curriculum that waits for a hundred episodes, or for a success in `info`, shows nowhere else.
"""

from __future__ import annotations

import ast
import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Iterator

import numpy as np

from ..envs.wrapping import is_gyms
from .passing import source_of

_NUMBERS = (int, float, np.number, np.bool_)
_SCALARS = (*_NUMBERS, str, type(None))


@dataclass
class Store:
    entries: dict[Any, Any]  # An object's attributes, or a dict.
    key: Any
    value: Any
    place: str

    def other_values(self) -> list[Any]:
        """Return the next value, and one beyond any threshold."""
        if np.asarray(self.value).dtype.kind == "b":
            return [self.value ^ True]
        return [self.value + 1, self.value + np.int64(10**9)]


def stores_of(wrapper: Any) -> list[Store]:
    """Return the numbers and arrays below `self` that `step` or `reset` may assign to, with the settings it has."""
    changing: set[str] = set()
    while True:
        targets = list(_Walk(wrapper, changing).targets())
        names = {_attribute(node) for _, node in targets}
        if names <= changing:
            break
        changing |= names
    found = {}
    for function, node in targets:
        with suppress(Exception):  # It is below a local variable, or not there yet.
            if isinstance(node, ast.Subscript) and isinstance(_value(node.value, wrapper), np.ndarray):
                node = node.value
            holder, code = _value(node.value, wrapper), function.__code__
            if isinstance(node, ast.Attribute):
                entries, key, value = vars(holder), node.attr, inspect.getattr_static(holder, node.attr)
            else:
                key = ast.literal_eval(
                    node.slice.value if type(node.slice).__name__ == "Index" else node.slice
                )
                entries, value = holder, holder[key]
            is_numeric = isinstance(value, (*_NUMBERS, np.ndarray)) and np.asarray(value).dtype.kind in "biuf"
            if is_numeric and isinstance(entries, dict):
                place = f"{code.co_filename}, line {code.co_firstlineno + node.lineno - 1},"
                found[id(entries), key] = Store(entries, key, value, place)
    return list(found.values())


def _attribute(node: Any) -> str:
    """Return the attribute that a target is, or is an element of."""
    return _attribute(node.value) if isinstance(node, ast.Subscript) else str(getattr(node, "attr", ""))


def _value(node: Any, wrapper: Any) -> Any:
    """Return the value of an expression that calls nothing and uses only `self`. Any other raises."""
    if any(isinstance(part, ast.Call) for part in ast.walk(node)):
        raise ValueError("a call")
    return eval(compile(ast.Expression(node), "<wrapper>", "eval"), {"__builtins__": {}, "self": wrapper})


class _Walk:
    """Goes through `step`, `reset` and the methods that they call, past the branches that a setting turns off."""

    def __init__(self, wrapper: Any, changing: set[str]) -> None:
        self._wrapper, self._changing = wrapper, changing
        self._methods = ["step", "reset"]

    def targets(self) -> Iterator[tuple[Any, Any]]:
        kinds = [kind for kind in type(self._wrapper).__mro__ if not is_gyms(kind)]
        for name in self._methods:
            for function in [inspect.unwrap(vars(kind)[name]) for kind in kinds if name in vars(kind)]:
                tree = source_of(function) if inspect.isfunction(function) else None
                if tree:  # What hangs on `reset`'s seed and options is left out: RLlib gives no options.
                    unused = (
                        set(inspect.signature(function).parameters) - {"self"} if name == "reset" else set()
                    )
                    yield from ((function, node) for node in self._in(tree.body, unused))

    def _in(self, nodes: list[Any], unused: set[str]) -> Iterator[Any]:
        for node in nodes:
            source = (
                node.test
                if isinstance(node, ast.If)
                else node.value
                if isinstance(node, ast.Assign)
                else None
            )
            if source and any(getattr(part, "id", None) in unused for part in ast.walk(source)):
                continue
            truth = self._truth(node.test) if isinstance(node, ast.If) else None
            if truth is not None:
                branch = node.body if truth else node.orelse
                yield from self._in(branch, unused)
                if branch and isinstance(branch[-1], ast.Return):
                    return
                continue
            if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
                yield node
            is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
            if is_own and node.attr not in self._methods:
                self._methods.append(node.attr)
            for _, field in ast.iter_fields(node):
                parts = field if isinstance(field, list) else [field]
                yield from self._in([part for part in parts if isinstance(part, ast.AST)], unused)

    def _truth(self, test: Any) -> bool | None:
        """Return how a test always goes, if it asks only for settings: numbers and texts that nothing assigns to."""
        if isinstance(test, ast.BoolOp):
            truths, deciding = [self._truth(part) for part in test.values], isinstance(test.op, ast.Or)
            return deciding if deciding in truths else None if None in truths else not deciding
        reads = [part for part in ast.walk(test) if isinstance(part, (ast.Attribute, ast.Subscript))]
        whole = [part for part in reads if not any(other.value is part for other in reads)]
        with suppress(Exception):
            is_fixed = not any(
                getattr(part, "attr", None) in {*self._changing, "env", "unwrapped"} for part in reads
            )
            if is_fixed and all(isinstance(_value(part, self._wrapper), _SCALARS) for part in whole):
                return bool(_value(test, self._wrapper))
        return None
