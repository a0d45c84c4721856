"""The one exception that users catch."""

import os
import shlex
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

Code = Literal[
    "bad-argument",
    "bad-observation",
    "bad-request",
    "bad-state",
    "busy",
    "code-failed",
    "corrupt",
    "exists",
    "forbidden",
    "gone",
    "internal",
    "io",
    "mismatch",
    "needs-code",
    "needs-extra",
    "needs-settings",
    "needs-spaces",
    "newer-format",
    "no-device",
    "no-weights",
    "not-finite",
    "not-found",
    "strict",
    "too-large",
    "unauthorized",
    "unsupported",
]
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}
MEANINGS: dict[Code, str] = {
    "bad-argument": "An argument is wrong or missing, such as `reward`, `seed`, or `policy` where there are several.",
    "bad-observation": "An observation does not fit its space.",
    "bad-request": "The server can't read the request's body, or the route does not take its method.",
    "bad-state": "A state is missing, damaged, or from another artifact or policy.",
    "busy": "The server's queue is full, or it is not ready. Try again.",
    "code-failed": "Your model's or environment's code raised an exception.",
    "corrupt": "A file is damaged, changed or incomplete.",
    "exists": "The output's place is taken.",
    "forbidden": "The server refuses the request's origin or host name.",
    "gone": "The server no longer has the version that began the episode.",
    "internal": "The server failed. Its log says why.",
    "io": "A file, a store or a server can't be read, written or reached.",
    "mismatch": "These disagree: weights and spaces, an engine and the probes, or an artifact and RLlib.",
    "needs-code": "The checkpoint has a custom model or connector, whose code is needed.",
    "needs-extra": "An optional package is missing.",
    "needs-settings": "The checkpoint does not record a setting that is needed.",
    "needs-spaces": "The checkpoint does not record its spaces.",
    "newer-format": "The artifact needs a newer rlexport.",
    "no-device": "The GPU is missing, unusable or out of memory, or the server's engine has failed.",
    "no-weights": "The checkpoint holds no weights.",
    "not-finite": "The weights, or the network's output for this observation, hold NaN or infinity.",
    "not-found": "There is no such path, model, version or policy.",
    "strict": "An assumption is needed, and `strict` refuses it.",
    "too-large": "A stated limit is passed.",
    "unauthorized": "The API key is missing or wrong.",
    "unsupported": "rlexport or this policy can't do that.",
}


class Error(Exception):
    """An expected failure. `code` is stable; the message says what was found and what to do."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def brief(value: object, limit: int = 80) -> str:
    """Quote someone else's value for a message: short, on one line, with no control characters."""
    text = ""
    for piece in _repr_pieces(value, limit):
        text += piece
        if len(text) > limit:
            return text[: limit - 3] + "..."
    return text


def _repr_pieces(value: Any, limit: int) -> Iterator[str]:
    """Yield a value's `repr` from its start, so that quoting a huge one costs no more than a small one."""
    if type(value) in _BRACKETS:
        yield _BRACKETS[type(value)][0]
        for at, item in enumerate(value):
            yield ", " if at else ""
            yield from _repr_pieces(item, limit)
            if type(value) is dict:
                yield ": "
                yield from _repr_pieces(value[item], limit)
        yield ",)" if type(value) is tuple and len(value) == 1 else _BRACKETS[type(value)][1]
    elif type(value).__name__ == "ndarray" and value.size > limit:
        yield f"an array of the shape {value.shape}"
    else:
        yield repr(value[: limit + 1] if isinstance(value, str | bytes) else value)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first few items, and count the rest."""
    every = list(items)
    shown = ", ".join(brief(item) for item in every[:limit])
    return shown if len(every) <= limit else f"{shown} and {len(every) - limit} more"


def shell_word(text: str) -> str:
    """Quote one word of a command that the user can paste, with no control characters in it."""
    if os.name == "nt":
        from subprocess import list2cmdline

        return list2cmdline([text])
    if text.isprintable():
        return shlex.quote(text)
    data = os.fsencode(text) if os.path.lexists(text) else text.encode(errors="backslashreplace")
    return "$'" + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in data) + "'"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            "needs-extra",
            f"{purpose} needs {module}, which does not import ({error}). "
            f"Install rlexport's `{extra}` extra: pip install '.[{extra}]' in its source folder.",
        ) from error
