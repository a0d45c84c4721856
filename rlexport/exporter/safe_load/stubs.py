"""What stands in for every class, function and object that a pickle names."""

from dataclasses import dataclass, field
from typing import Any

from rlexport.errors import brief


@dataclass(eq=False, repr=False, slots=True)
class Stub:
    """A name, with what the pickle would have given it. Its parts may be cyclic: don't walk them blindly."""

    name: str  # Qualified. An object has the name of its class, a call's result that of the function.
    args: tuple[Any, ...] = ()
    kwargs: dict[Any, Any] = field(default_factory=dict)
    state: Any = None
    origin: "Stub | None" = None  # What was called. None for a class or function itself.
    bases: "tuple[Stub, ...]" = ()  # Known only for a class pickled by value.
    by_value: bool = False  # A class or function whose code is in the pickle.
    entries: dict[Any, Any] = field(default_factory=dict)  # A dict subclass's.
    elements: list[Any] = field(default_factory=list)  # A list subclass's, or a deque's.

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's `__dict__`, or that of a class pickled by value."""
        state = self.state[0] if isinstance(self.state, tuple) and len(self.state) == 2 else self.state
        return state if isinstance(state, dict) else {}

    def lineage(self) -> list[str]:
        """Return the name of the class, then those of its known bases, nearest first."""
        classes = [self.origin or self]
        for current in classes:
            classes.extend(base for base in current.bases if base not in classes and len(classes) < 64)
        return [current.name for current in classes]

    def __repr__(self) -> str:
        return f"<{brief(self.name, 200)[1:-1]}>"


def class_name(value: object) -> str | None:
    """Return the name of a class that is stored as itself or as text."""
    if isinstance(value, Stub):
        return value.name
    if isinstance(value, str):
        return value.removeprefix("<class '").removesuffix("'>")
    return None


def short_name(name: str) -> str:
    """Return a dotted name without its module."""
    return name.rpartition(".")[2]


def kind_of(value: object) -> str:
    """Say what a stored value is, without quoting what may be a huge structure."""
    return brief(value.name) if isinstance(value, Stub) else type(value).__name__
