"""Say what a path is, where it is not a checkpoint."""

import io
import os
from contextlib import suppress
from pathlib import Path

from rlexport.exporter.reading.faults import COPY_AGAIN, quoted
from rlexport.exporter.reading.foreign import EXPECTED, foreign_folder
from rlexport.exporter.reading.scanning import checkpoints_by_trial, folders_below, unfinished_because
from rlexport.exporter.reading.trials import is_trial
from rlexport.formats.archives import archive_stem
from rlexport.formats.errors import Error, brief, listing

_TURN_ON = (
    "To save checkpoints, give Tune's RunConfig `checkpoint_config=CheckpointConfig(checkpoint_frequency=10, "
    "checkpoint_at_end=True)`, give `tune.run` `checkpoint_freq=10, checkpoint_at_end=True`, or call "
    "`algorithm.save()`."
)


def no_checkpoint(path: Path) -> Error:
    """Why no finished checkpoint is listed at this path."""
    if not path.exists():
        link = " It is a link to something that is gone." if path.is_symlink() else ""
        return Error("not-found", f"There is no file or folder {quoted(path)}.{link}")
    for series in checkpoints_by_trial(path).values():
        return unfinished_because(series[-1]) or Error("io", f"{quoted(path)} has just changed. Try again.")
    names = sorted(os.listdir(path))
    if not names:
        return Error("not-found", f"{quoted(path)} is an empty folder. {EXPECTED}")
    if error := foreign_folder(path, names):
        return error
    folders = [folder for folder, _ in folders_below(path)]
    for folder in folders:
        if (folder / ".is_checkpoint").exists() or any(folder.glob("*.tune_metadata")):
            return Error(
                "corrupt", f"{quoted(folder)} has Tune's marker files, but no state of RLlib's. {COPY_AGAIN}"
            )
    trials = [folder for folder in folders if is_trial(folder) or (folder / "error.txt").is_file()]
    if trials or any(path.glob("experiment_state*.json")):
        crash = next(filter(None, map(_crash, trials)), "")
        return Error("no-weights", f"The run in {quoted(path)} has saved no checkpoint. {crash}{_TURN_ON}")
    archives = [name for name in names if archive_stem(name)]
    advice = f"If it is in {listing(archives, 3)}, give that archive." if archives else EXPECTED
    return Error(
        "not-found", f"There is no checkpoint in {quoted(path)}, which holds {listing(names, 5)}. {advice}"
    )


def _crash(trial: Path) -> str:
    """A traceback ends with its cause."""
    file = trial / "error.txt"
    with suppress(OSError, IndexError):
        if file.is_file():
            with file.open("rb") as stream:
                stream.seek(max(0, stream.seek(0, io.SEEK_END) - 2**14))
                lines = stream.read().decode(errors="replace").strip().splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line.partition(":")[0]), lines[-1])
            return f"It crashed with {brief(cause.strip(), 300)} (see {quoted(file)}). "
    return ""
