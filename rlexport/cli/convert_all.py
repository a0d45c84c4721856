"""`rlexport convert --all`."""

import re
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from rlexport.cli.terminal import command_line, printable
from rlexport.exporter.convert import convert
from rlexport.exporter.reading.diagnosis import no_checkpoint
from rlexport.exporter.reading.locate import Found, list_checkpoints
from rlexport.exporter.reading.source import fetched
from rlexport.formats.errors import Error


def convert_all(source: str, output: Path | None, options: dict[str, Any]) -> None:
    """One failure doesn't stop the rest. What is converted already is kept, so a second run goes on from there."""
    failures: list[Error] = []
    kept = 0
    with fetched(source) as root:
        found = list_checkpoints(root)
        if not found:
            raise no_checkpoint(root)
        output = output or Path(f"{_plain(root.resolve().name)}-models")
        console = Console(stderr=True)
        targets = _targets(found, output)
        for target, path in track(
            targets.items(), "Converting", console=console, disable=not console.is_terminal
        ):
            try:
                convert(path, target, **options)
            except Error as error:
                if error.code == "exists" and not options["overwrite"]:
                    kept += 1
                else:
                    failures.append(error)
                    print(printable(f"{path}: {error}"), file=sys.stderr)
    done = len(found) - len(failures) - kept
    note = f" Kept {kept} that existed; --overwrite replaces them." if kept else ""
    print(printable(f"Converted {done} of {len(found)} checkpoints to {output}.{note}"))
    if failures:
        raise Error(failures[0].code, f"{len(failures)} of the checkpoints did not convert.")
    print(f"Next: {command_line('rlexport', 'serve', output)}")


def _targets(found: list[Found], output: Path) -> dict[Path, Path]:
    """TRIAL/ITERATION, which `serve` reads as models and versions. PBT repeats iterations within a trial."""
    trials: dict[str, list[Found]] = {}
    for item in found:
        trials.setdefault(item.trial, []).append(item)
    names = [_plain(trial) for trial in trials]
    targets = {}
    for at, items in enumerate(trials.values()):
        name = names[at] if names.count(names[at]) == 1 else f"{names[at]}-{at}"
        numbers = [item.iteration for item in items]
        distinct = None not in numbers and len(set(numbers)) == len(numbers)
        for position, item in enumerate(items, 1):
            targets[output / name / str(item.iteration if distinct else position)] = item.path
    return targets


def _plain(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", name).strip("._")[:120] or "run"
