"""Putting an artifact in place, without replacing anything but an artifact."""

from contextlib import AbstractContextManager
from pathlib import Path

from rlexport.errors import Error, listing
from rlexport.formats.artifact import is_artifact
from rlexport.formats.spec import PROBES_FILE, SPEC_FILE, TRAINING_FILE, WEIGHTS_FILE
from rlexport.storage.atomic import new_folder

_OWN_FILES = {SPEC_FILE, WEIGHTS_FILE, PROBES_FILE, TRAINING_FILE, "act.onnx", "explore.onnx", "value.onnx"}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def staged(target: Path, *, overwrite: bool) -> AbstractContextManager[Path]:
    """Yield an empty folder for an artifact, which takes the place of `target` if the block succeeds."""
    return new_folder(target, lambda folder: _check_target(folder, overwrite))


def _check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not is_artifact(target):
        raise Error(
            "exists",
            f"{target} exists and is not an artifact, so it is never replaced. Choose another output.",
        )
    if not overwrite:
        raise Error(
            "exists", f"{target} exists. Replace it with --overwrite, or choose another output with -o."
        )
    foreign = [
        path.relative_to(target).as_posix()
        for path in target.rglob("*")
        if not path.is_dir() and path.name not in _OWN_FILES | _LITTER
    ]
    if foreign:
        raise Error(
            "exists",
            f"{target} also holds {listing(foreign)}, which replacing would delete. Move that first.",
        )
