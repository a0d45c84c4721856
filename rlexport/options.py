"""Declaring a command's options once, for its flags, its keywords and their checks.

A command's options are the fields of one frozen dataclass. The command line makes its flags from those fields, so a
module that declares options imports nothing slow: `rlexport --help` loads them all.
"""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, Union, get_args, get_origin

from rlexport.errors import Error, brief

_UNITS = {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)} | {
    prefix + rest: 1024**power for power, prefix in enumerate("kmgt", 1) for rest in ("", "i", "ib")
}


class Option(NamedTuple):
    """One declared option. `type` leaves out the None of an optional one."""

    default: Any
    help: str
    metavar: str | None
    flag: str | None
    repeatable: bool
    has_variable: bool
    low: float | None
    high: float
    type: Any = None


def option(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    flag: str | None = None,
    repeatable: bool = False,
    has_variable: bool = False,
    low: float | None = None,
    high: float = math.inf,
) -> Any:
    """Declare a field as an option. A field without this is for rlexport's own use.

    Args:
        flag: The flag, where that is not the field's name.
        has_variable: Whether the command line also reads RLEXPORT_NAME.
        low: The least value of a number, as `high` is the greatest. Without it, neither is checked.
    """
    declared = Option(default, help, metavar, flag, repeatable, has_variable, low, high)
    return dataclasses.field(default=default, metadata={"option": declared})


@dataclasses.dataclass(frozen=True)
class Options:
    """The base of each command's options. It checks ranges and `Literal` choices; a subclass checks the rest.

    A field whose default is another Options brings those options in, under their own names.
    """

    def __post_init__(self) -> None:
        for name, declared in self._own().items():
            value = getattr(self, name)
            if get_origin(declared.type) is Literal:
                require_choice(name, value, get_args(declared.type))
            elif declared.low is not None and not (value is None and declared.default is None):
                _require_range(name, value, declared.type is int, declared.low, declared.high)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Return every option by name. One of this class hides a nested one of the same name."""
        options = cls._own()
        for nested in cls._nested().values():
            for name, declared in nested.declared().items():
                options.setdefault(name, declared._replace(default=nested._value(name)))
        return options

    @classmethod
    def gather(cls, values: Mapping[str, Any]) -> Self:
        """Make the options from a function's arguments, such as its `locals()`. Other names are ignored."""
        return cls(**cls._arguments(values))

    def set(self, **values: Any) -> None:
        """Put values into their usual form. Only `__post_init__` may call this."""
        vars(self).update(values)

    @classmethod
    def _arguments(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        nested = cls._nested()
        names = {field.name for field in dataclasses.fields(cls)} - nested.keys()
        others = {name: value for name, value in values.items() if name not in names}
        arguments = {name: values[name] for name in names & values.keys()}
        for name, default in nested.items():
            arguments[name] = dataclasses.replace(default, **default._arguments(others))
        return arguments

    @classmethod
    def _own(cls) -> dict[str, Option]:
        fields = (field for field in dataclasses.fields(cls) if "option" in field.metadata)
        return {field.name: field.metadata["option"]._replace(type=_not_none(field.type)) for field in fields}

    @classmethod
    def _nested(cls) -> "dict[str, Options]":
        fields = dataclasses.fields(cls)
        return {field.name: field.default for field in fields if isinstance(field.default, Options)}

    def _value(self, name: str) -> Any:
        if name in self._own():
            return getattr(self, name)
        return next(item._value(name) for item in self._nested().values() if name in item.declared())


def read_size(text: object, total: int | None = None) -> int | None:
    """Return the bytes in a size such as 2GiB or 500MB, or in a share of `total` such as 25%. Else None."""
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(%|[a-z]+)\s*", str(text).lower())
    number, unit = (float(found[1]), found[2]) if found else (0, "")
    if unit == "%" and total is not None and 0 < number <= 100:
        return int(total * number / 100)
    return int(number * _UNITS[unit]) if unit in _UNITS and number > 0 else None


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        shown = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise Error("bad-argument", f"{name} must be {shown}, not {brief(value)}.")


def _require_range(name: str, value: Any, is_whole: bool, low: float, high: float) -> None:
    is_number = isinstance(value, numbers.Integral if is_whole else numbers.Real) and not isinstance(
        value, bool
    )
    if not (is_number and low <= value <= high):
        kind = "a whole number" if is_whole else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise Error("bad-argument", f"{name} must be {kind} {limits}, not {brief(value)}.")


def _not_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
        if len(kinds) == 1:
            return kinds[0]
    return annotation
