"""A trial's result.json: one line of metrics for each iteration, perhaps still growing."""

import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

MAX_RESULT_LINE_BYTES = 2**26


# Most of a line is config and histograms, so lines are picked by these fields before any is parsed.
_KEY_FIELDS = re.compile(
    rb'"(training_iteration|time_total_s|experiment_id|checkpoint_dir_name)": ?"?([\w.+-]{1,100})'
)


@dataclass(frozen=True)
class Results:
    file: Path
    offsets: dict[tuple[str, str], list[int]]  # Of the lines that have this field with this text.

    def values(self, field: str) -> set[str]:
        return {text for name, text in self.offsets if name == field}

    def where(self, field: str, value: str | float, *, last: int = 100) -> list[dict[str, Any]]:
        """Return the lines whose key field has this value, oldest first."""
        offsets = self.offsets.get((field, str(value)), [])[-last:]
        return [row for row in map(self._row, offsets) if row.get(field) == value]

    def latest(self) -> dict[str, Any]:
        offsets = sorted({offset for group in self.offsets.values() for offset in group})
        return next(filter(None, map(self._row, offsets[:-10:-1])), {})

    def is_damaged(self) -> bool:
        """Return whether the file is there, and has a line that does not parse.

        A running trial's last line may not.
        """
        if not self.file.is_file():  # Reading a pipe could last for ever.
            return os.path.lexists(self.file)
        try:
            with self.file.open("rb") as stream:
                while (line := stream.readline(MAX_RESULT_LINE_BYTES)).endswith(b"\n"):
                    if line.strip():
                        json.loads(line)
        except (OSError, ValueError, RecursionError):
            return True
        return bool(line.strip()) and not line.startswith(b"{")

    def _row(self, offset: int) -> dict[str, Any]:
        try:
            with self.file.open("rb") as stream:
                stream.seek(offset)
                row = json.loads(stream.readline(MAX_RESULT_LINE_BYTES))
        except (OSError, ValueError, RecursionError):  # The last line may be half-written.
            return {}
        return row if isinstance(row, dict) else {}


def results_of(trial: Path) -> Results:
    """Return the index of a trial's result.json, which is empty where that is missing or unreadable."""
    file = trial / "result.json"
    try:
        status = file.stat()
        return _index(file, status.st_size, status.st_mtime_ns) if file.is_file() else Results(file, {})
    except OSError:
        return Results(file, {})


@lru_cache(maxsize=64)
def _index(file: Path, *_stamp: int) -> Results:
    offsets: dict[tuple[str, str], list[int]] = {}
    offset = 0
    with file.open("rb") as stream:
        while line := stream.readline(MAX_RESULT_LINE_BYTES):
            for field, text in set(_KEY_FIELDS.findall(line)):
                offsets.setdefault((field.decode(), text.decode()), []).append(offset)
            offset += len(line)
    return Results(file, offsets)
