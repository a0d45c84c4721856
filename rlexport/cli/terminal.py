"""Printing and logging. Text from a checkpoint stays text: it never reaches the terminal as an escape sequence."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlexport.errors import Error, brief, shell_word
from rlexport.storage.paths import without_secrets

if TYPE_CHECKING:
    from rlexport.formats.spec import PolicySpec, Source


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
    """Return a command that the user can paste into their shell. A path among the words is never an option.

    Stars stand for a URL's password and signature.
    """
    texts = (
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words
    )
    return " ".join(shell_word(without_secrets(text, "***")) for text in texts)


def print_summary(source: "Source", policies: "Mapping[str, PolicySpec]") -> None:
    """Print the source and each policy.

    Policies that differ only in their weights and their agents are shown once.
    """
    from rlexport.formats.summary import Rows, policy_rows, source_rows

    print_rows(source_rows(source))
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, policy in policies.items():
        alike.setdefault(tuple(row for row in policy_rows(policy) if row[0] != "agents"), []).append(name)
    for shared, names in alike.items():
        rows: Rows = []
        if len(names) > 1:
            print_rows([("policies", f"{len(names)} alike: {', '.join(names)}")])
            served = [f"{agent} ({name})" for name in names for agent in policies[name].agents]
        else:
            if list(policies) != ["default_policy"]:
                print_rows([("policy", names[0])])
            served = list(policies[names[0]].agents)
        if served:
            rows.append(("agents", ", ".join(served)))
        print_rows([*rows, *shared], indent=2 if len(policies) == 1 else 4)


LogLevelOption = Annotated[
    str,
    Option(
        metavar="LEVEL", help="debug, info, warning, error or critical: for the environment's logging too."
    ),
]


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since a progress bar puts its own stream there.
            print(paragraph(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_logs(level: str) -> None:
    if level.upper() not in logging.getLevelNamesMapping():
        raise Error(
            "bad-argument", f"--log-level is debug, info, warning, error or critical, not {brief(level)}."
        )
    logging.basicConfig(
        level=level.upper(),
        handlers=[_Lines()],
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        datefmt="%H:%M:%S",
    )
    for name in (
        "fsspec",
        "s3fs",
        "gcsfs",
        "botocore",
        "aiobotocore",
    ):  # At debug they log passwords and signatures.
        logging.getLogger(name).setLevel(max(logging.INFO, logging.root.level))


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send what an environment prints, even from C, to stderr."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
