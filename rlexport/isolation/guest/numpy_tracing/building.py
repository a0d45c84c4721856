"""Building a connector again from what the checkpoint records of its constructor.

RLlib records the named arguments of whichever `__init__` calls ConnectorV2's, as they are at that call. That may be a
base class's, and need not be what the user passed. So the new object must record what the checkpoint did.
"""

from __future__ import annotations

import ast
import inspect
import math
from contextlib import suppress
from itertools import takewhile
from numbers import Real
from typing import Any

import numpy as np

from ..errors import Refusal
from .passing import source_of

_SPACE_ARGUMENTS = ("input_observation_space", "input_action_space")
_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def build(
    kind: Any, positional: Any, recorded: dict[str, Any], given: dict[str, Any]
) -> tuple[Any, list[str]]:
    """Return a connector, and the arguments that got their defaults. `given` are those of --set."""
    expected = {name: _plain(value) for name, value in recorded.items() if name not in _SPACE_ARGUMENTS}
    parameters = _open_parameters(kind, len(positional))
    if _records_itself(kind):
        parameters = {name: item for name, item in parameters.items() if item.kind is not item.VAR_POSITIONAL}
    takes_all = _records_itself(kind) or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    taken = {name: value for name, value in recorded.items() if takes_all or name in parameters}
    if len(_constructors(kind)) > 1 and not _records_itself(kind):
        for name in [name for name in taken if name in expected]:
            if _ignores(kind, positional, {**taken, **given}, name, expected[name]):
                del taken[name]
    unrecorded = _unrecorded(kind, parameters, {**taken, **given})

    def differing(live: Any) -> list[str]:
        found = _record_of(live)
        return [
            name
            for name, value in expected.items()
            if not (_alike(_plain(found[name]), value) if name in found else name in taken)
        ]

    live = _made(kind, positional, {**taken, **given})
    names = differing(live)
    if names and set(names) <= given.keys():  # --set may replace a value that RLlib records as it was passed.
        names, changed = [], names
        with suppress(Exception):
            names = [
                name for name in differing(_made(kind, positional, {**given, **taken})) if name in changed
            ]
    if names:
        wanted = [name for name in names if name in taken] + [
            "NAME" if name.startswith("**") else name.lstrip("*") for name in unrecorded
        ]
        options = " ".join(f"--set connectors.{kind.__name__}.{name}=VALUE" for name in wanted or given)
        raise Refusal(
            "needs-settings",
            f"The checkpoint records {', '.join(f'{name}={recorded[name]!r:.60}' for name in names)} for "
            f"{kind.__name__}, and one that is built now does not. RLlib records arguments as they are where "
            "ConnectorV2.__init__ is called, which need not be as they were passed. "
            + (
                f"Give what training passed with {options}"
                if options
                else "Give --code as it was in training."
            ),
        )
    return live, unrecorded


def _made(kind: Any, positional: Any, arguments: dict[str, Any], live: Any = None) -> Any:
    """Call the constructor, of `live` if that is given. A value for its `*args` is spread."""
    signature, arguments = inspect.signature(kind.__init__), copied(arguments)
    rest = [item.name for item in signature.parameters.values() if item.kind is item.VAR_POSITIONAL]
    if rest and rest[0] in arguments:
        values = arguments.pop(rest[0])
        bound = signature.bind_partial(None, *positional, **arguments)
        bound.apply_defaults()
        bound.arguments[rest[0]] = tuple(values) if isinstance(values, (list, tuple)) else (values,)
        positional, arguments = bound.args[1:], bound.kwargs
    return (kind if live is None else live.__init__)(*positional, **arguments)


def _record_of(live: Any) -> dict[str, Any]:
    with suppress(Exception):  # Early releases have none.
        return dict(live.get_ctor_args_and_kwargs()[1])
    return {}


def _ignores(kind: Any, positional: Any, arguments: dict[str, Any], name: str, expected: Any) -> bool:
    """Return whether the record is the same for any value of an argument, and so is of a base class's namesake."""
    for other in (object(), None):
        live = object.__new__(kind)
        with suppress(Exception):
            _made(kind, positional, {**arguments, name: other}, live)
        found = _record_of(live)
        if not (name in found and _alike(_plain(found[name]), expected)):
            return False
    return True


def _records_itself(kind: Any) -> bool:
    return any("get_ctor_args_and_kwargs" in vars(base) for base in _own_classes(kind))


def _own_classes(kind: Any) -> list[Any]:
    return list(takewhile(lambda base: base.__name__ != "ConnectorV2", kind.__mro__))


def _constructors(kind: Any) -> list[Any]:
    return [vars(base)["__init__"] for base in _own_classes(kind) if "__init__" in vars(base)] or [
        kind.__init__
    ]


def _open_parameters(kind: Any, filled: int) -> dict[str, inspect.Parameter]:
    """Return the parameters that a caller can reach, after `filled` positional ones.

    A `*args` or `**kwargs` is among them if the code reads it. Where it is handed on, the base class's parameters are.
    """
    found: dict[str, inspect.Parameter] = {}
    fixed: set[Any] = set()
    stars = set(_STARS)  # The ways in which a caller's arguments get to this constructor.
    for constructor in _constructors(kind):
        tree = source_of(constructor)
        nodes: list[Any] = list(ast.walk(tree)) if tree else []
        calls = [node for node in nodes if getattr(getattr(node, "func", None), "attr", "") == "__init__"]
        spread = [item.value for call in calls for item in call.args if isinstance(item, ast.Starred)]
        spread += [item.value for call in calls for item in call.keywords if item.arg is None]
        handed = set()
        for item in list(inspect.signature(constructor).parameters.values())[1:]:
            if item.kind in stars:
                uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == item.name]
                is_read = not tree or any(node not in spread for node in uses)
                if item.kind is item.VAR_POSITIONAL and filled:
                    continue
                if is_read and not constructor.__module__.startswith("ray.rllib.connectors."):
                    found.setdefault(item.name, item)
                if uses or not tree:
                    handed.add(item.kind)
            elif item.kind is item.POSITIONAL_OR_KEYWORD and filled:
                filled -= 1
            elif item.kind not in _STARS and item.name not in fixed and item.VAR_KEYWORD in stars:
                found.setdefault(item.name, item)
        stars = handed
        for call in calls[:1]:
            fixed |= {item.arg for item in call.keywords}
            is_bound = isinstance(call.func.value, ast.Call)  # As `super().__init__` is.
            filled += sum(not isinstance(item, ast.Starred) for item in call.args[0 if is_bound else 1 :])
    return found


def _unrecorded(kind: Any, parameters: dict[str, inspect.Parameter], arguments: dict[str, Any]) -> list[str]:
    """Return the parameters that have no argument. One that has no default is refused."""
    missing = [item for name, item in parameters.items() if name not in (*arguments, *_SPACE_ARGUMENTS)]
    for item in missing:
        if item.default is item.empty and item.kind not in _STARS:
            raise Refusal(
                "needs-settings",
                f"{kind.__name__} takes {item.name}, which the checkpoint does not record. "
                f"Give it with --set connectors.{kind.__name__}.{item.name}=VALUE.",
            )
    return [_STARS.get(item.kind, "") + item.name for item in missing]


def copied(value: Any) -> Any:
    """Return new containers and arrays, since the user's code may change those that it is given."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _plain(value: Any) -> list[Any]:
    """Return the numbers and texts that a value consists of."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (dict, set, frozenset)):
        value = [(key, value[key]) if isinstance(value, dict) else key for key in sorted(value, key=str)]
    if isinstance(value, (list, tuple)):
        return [part for item in value for part in _plain(item)]
    return [value if isinstance(value, Real) and not math.isnan(value) else repr(value)]


def _alike(first: list[Any], second: list[Any]) -> bool:
    """Rounding aside, since dividing by a sum a second time is no change."""
    return len(first) == len(second) and all(
        one == other if str in (type(one), type(other)) else math.isclose(one, other, rel_tol=1e-6)
        for one, other in zip(first, second)
    )
