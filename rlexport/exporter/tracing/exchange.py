"""Values between rlexport and a child process, as JSON beside an .npz. No pickle is involved.

Both sides import this, so it needs only NumPy and Python 3.7.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


class Refusal(Exception):
    """Raised in a child, it becomes an `Error` with this code and message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def write(stem: Path, value: Any) -> None:
    """Takes None, numbers, text, bytes and arrays, in lists, tuples and dicts with any such keys."""
    arrays: list[Any] = []

    def stored(array: Any) -> str:
        if array.dtype.hasobject:
            raise TypeError("an array of objects can't be exchanged")
        arrays.append(array)
        return f"arr_{len(arrays) - 1}"

    def encoded(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return {"array": stored(item)}
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, bytes):
            return {"bytes": stored(np.frombuffer(item, np.uint8))}
        if isinstance(item, Mapping):
            return {"dict": [[encoded(key), encoded(part)] for key, part in item.items()]}
        if isinstance(item, tuple):
            return {"tuple": [encoded(part) for part in item]}
        return [encoded(part) for part in item] if isinstance(item, list) else item

    text = json.dumps(encoded(value))
    np.savez(stem.with_suffix(".npz"), *arrays)
    stem.with_suffix(".json").write_text(text, encoding="utf-8")


def read(stem: Path) -> Any:
    with np.load(stem.with_suffix(".npz"), allow_pickle=False) as arrays:

        def decoded(tagged: dict[str, Any]) -> Any:
            ((tag, content),) = tagged.items()
            if tag in ("array", "bytes"):
                return arrays[content] if tag == "array" else arrays[content].tobytes()
            return dict(content) if tag == "dict" else tuple(content)

        return json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"), object_hook=decoded)
