"""Printing. Text from a checkpoint stays text: it never reaches the terminal as an escape sequence."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlexport.errors import shell_word


def printable(text: str) -> str:
    """Return the text on one line, with escapes for whatever is not printable."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def paragraph(text: str, indent: int = 2) -> str:
    """Return a message of several lines. All but the first are indented, so that none passes for another's."""
    return f"\n{' ' * indent}".join(map(printable, text.split("\n")))


def print_rows(rows: Iterable[tuple[str, str]], indent: int = 2) -> None:
    for label, text in rows:
        print(f"{' ' * indent}{printable(label):<{15 - indent}} {paragraph(text, 16)}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[printable(cell.replace("\n", " ")) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def command_line(*words: object) -> str:
    """Return a command that the user can paste into their shell. A path among the words is never an option."""
    texts = (
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words
    )
    return " ".join(map(shell_word, texts))
