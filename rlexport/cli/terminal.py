"""Printing. Text from a checkpoint stays text: it never reaches the terminal as an escape sequence."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def print_rows(rows: Iterable[tuple[str, str]], indent: int = 2) -> None:
    for label, text in rows:
        print(
            f"{' ' * indent}{printable(label):<{15 - indent}} {printable(text)}".replace(
                "\n", "\n" + " " * 16
            )
        )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def command_line(*words: object) -> str:
    """A command that the user can paste into their shell."""
    texts = [str(word) for word in words]
    return printable(subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts))
