"""Options of the form KEY=VALUE."""

import ast
import json
from typing import Any

from rlexport.errors import Error, brief


def read_pairs(option: str, items: list[str] | None, form: str = "KEY=VALUE") -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or []:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise Error("bad-argument", f"{option} takes {form}, not {brief(item)}.")
        if pairs.setdefault(key, value) != value:
            raise Error(
                "bad-argument",
                f"{option} gives {brief(key)} twice, as {brief(pairs[key])} and {brief(value)}.",
            )
    return pairs


def read_settings(items: list[str] | None) -> dict[str, Any]:
    """A value is JSON, or Python as in a training script, or else plain text."""
    return {
        key: text if key == "ray_version" else _value(text)
        for key, text in read_pairs("--set", items).items()
    }


def _value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
