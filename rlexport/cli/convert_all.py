"""`rlexport convert --all`."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import track

from rlexport.cli.terminal import command_line, paragraph, printable
from rlexport.errors import Error
from rlexport.exporter.convert import convert_source, require_outside
from rlexport.exporter.frontends.rllib.tune.locate import CheckpointInfo, list_checkpoints, no_checkpoint
from rlexport.exporter.frontends.rllib.tune.trials import fetched
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.artifact import is_unfinished_upload, read_spec, staged
from rlexport.formats.spec import SPEC_FILE, Spec, network_id
from rlexport.storage.stores import Location, Place, is_outage, names_in


def convert_all(source: str, output: Place | None, options: ConvertOptions) -> None:
    """Convert every checkpoint below a path, to OUTPUT/TRIAL/ITERATION.

    One failure doesn't stop the rest. What is converted already is kept, so a second run goes on from there.
    """
    failures: list[Error] = []
    kept = 0
    with fetched(source) as root:
        found = list_checkpoints(root)
        if not found:
            raise no_checkpoint(root)
        output = output or Path(f"{_plain(root.resolve().name)}-models")
        console = Console(stderr=True)
        for model, number, path in track(
            list(_planned(found, output)), "Converting", console=console, disable=not console.is_terminal
        ):
            try:
                if not model.add(path, number, options):
                    kept += 1
            except Error as error:
                failures.append(error)
                print(f"{printable(str(path))}: {paragraph(error.message)}", file=sys.stderr)
    done = len(found) - len(failures) - kept
    note = f" Kept {kept} that existed; --overwrite replaces them." if kept else ""
    print(printable(f"Converted {done} of {len(found)} checkpoints to {output}.{note}"))
    if failures:
        raise Error(failures[0].code, f"{len(failures)} of the checkpoints did not convert.")
    print(f"Next: {command_line('rlexport', 'serve', output)}")


class _Model:
    """One trial's folder of versions, to which its checkpoints are added oldest first.

    A number alone does not identify a checkpoint: a restored or cloned trial repeats iterations, and
    overwrites checkpoints. So a version counts as a checkpoint's by the name and the time of its source.
    """

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._taken = {int(name) for name in _taken_names(folder) if re.fullmatch("[0-9]{1,18}", name)}
        self._earlier: dict[int, Spec] = {}  # What earlier runs wrote, until a checkpoint claims it.
        for number in sorted(self._taken):
            try:
                self._earlier[number] = read_spec(folder / str(number))
            except Error as error:
                if is_outage(folder, error):
                    raise  # Going on would give its checkpoint a second version.
        self._last = -1

    def add(self, checkpoint: Path, wanted: int, options: ConvertOptions) -> bool:
        """Give the checkpoint a version, if it can the wanted one. Return False if it had one, which is kept."""
        name = checkpoint.resolve().name
        namesakes = [number for number, spec in self._earlier.items() if spec.source.checkpoint == name]
        own = next((number for number in namesakes if self._is_newer(number, checkpoint)), None)
        if own is None and namesakes:  # Its files were copied or overwritten since.
            return self._add_if_changed(checkpoint, wanted, namesakes, options)
        if own is not None and not options.overwrite:
            self._claim(own)
            return False
        convert_source(checkpoint, self._claim(self._free(wanted) if own is None else own), options)
        return True

    def _add_if_changed(
        self, checkpoint: Path, wanted: int, namesakes: list[int], options: ConvertOptions
    ) -> bool:
        require_outside(checkpoint, self._folder)
        with tempfile.TemporaryDirectory(prefix="rlexport-") as scratch:
            artifact = convert_source(checkpoint, Path(scratch, "artifact"), options)
            networks = network_id(read_spec(artifact.path).files)
            own = next((at for at in namesakes if network_id(self._earlier[at].files) == networks), None)
            target = self._claim(self._free(wanted) if own is None else own)
            if own is not None and not options.overwrite:
                return False
            with staged(target, overwrite=options.overwrite) as stage:
                shutil.copytree(artifact, stage, dirs_exist_ok=True)
        return True

    def _is_newer(self, number: int, checkpoint: Path) -> bool:
        """Return whether a version was written after the checkpoint's files last changed.

        It goes by their ctime, which a copy can't carry over. A store has another clock, so it never tells.
        """
        if isinstance(self._folder, Location):
            return False
        try:
            files = [checkpoint, *checkpoint.rglob("*")]
            changed = max(path.stat().st_ctime_ns for path in files if not path.is_dir())
            return changed < (self._folder / str(number) / SPEC_FILE).stat().st_mtime_ns
        except (OSError, ValueError):
            return False

    def _free(self, wanted: int) -> int:
        """Return the wanted number if it is free and in order, else the next one.

        `serve` answers with the highest number, so a later checkpoint never gets a lower one.
        """
        if wanted > self._last and wanted not in self._taken:
            return wanted
        return max(self._taken) + 1

    def _claim(self, number: int) -> Place:
        self._earlier.pop(number, None)
        self._taken.add(number)
        self._last = max(self._last, number)
        return self._folder / str(number)


def _taken_names(model: Place) -> list[str]:
    """Return the names in a model's folder. That of an upload that stopped is free again."""
    if isinstance(model, Path):
        return names_in(model)
    files: dict[str, list[str]] = {}
    for version, _, name in (file.partition("/") for file in model.files()):
        files.setdefault(version, []).append(name)
    return [version for version, names in files.items() if not is_unfinished_upload(names)]


def _planned(found: list[CheckpointInfo], output: Place) -> Iterator[tuple[_Model, int, Path]]:
    """Yield each checkpoint with its trial's folder and the number that it should get there.

    That is its iteration, or its position if the trial repeats one. `serve` reads them as models and versions.
    """
    trials: dict[str, list[CheckpointInfo]] = {}
    for item in found:
        trials.setdefault(item.trial, []).append(item)
    names = [_plain(trial) for trial in trials]
    for at, items in enumerate(trials.values()):
        model = _Model(output / (names[at] if names.count(names[at]) == 1 else f"{names[at]}-{at}"))
        numbers = [item.iteration for item in items if item.iteration is not None]
        if len(set(numbers)) < len(items):
            numbers = list(range(1, len(items) + 1))
        for item, number in zip(items, numbers, strict=True):
            yield model, number, item.path


def _plain(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", name).strip("._")[:120] or "run"
