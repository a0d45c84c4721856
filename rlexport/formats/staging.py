"""Putting an artifact in place so that a kill at any moment shows the old one or the new one, whole."""

import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlexport.errors import Error, listing
from rlexport.formats.artifact import aside_path, is_artifact
from rlexport.formats.spec import PROBES_FILE, SPEC_FILE, TRAINING_FILE, WEIGHTS_FILE

_OWN_FILES = {SPEC_FILE, WEIGHTS_FILE, PROBES_FILE, TRAINING_FILE, "act.onnx", "explore.onnx", "value.onnx"}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@contextmanager
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden, empty folder beside `target`, which takes its place if the block succeeds."""
    target = target.resolve()
    stage = _scratch_path(target)
    try:
        _recover(target)
        _check_target(target, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        stage.mkdir()
        try:
            with ExitStack() as locks:
                locks.enter_context(_locked(stage, shared=True))
                yield stage
                _sync(stage)
                _check_target(target, overwrite)
                if target.exists():
                    locks.enter_context(_locked(target, shared=True))
                    target.rename(aside_path(target))
                stage.rename(target)
        finally:
            _recover(target)
    except OSError as error:
        raise Error("io", f"{target} can't be written: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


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


def _recover(target: Path) -> None:
    """Finish or undo a replacement, and clear what killed runs left. A live run's folders are left alone."""
    aside = aside_path(target)
    for leftover in [aside, *target.parent.glob(f".{glob.escape(target.name)}.rlexport-new-*")]:
        with (
            suppress(FileNotFoundError, NotADirectoryError, BlockingIOError),
            _locked(leftover, shared=False),
        ):
            if leftover == aside and not target.exists():
                aside.rename(target)
            else:  # Renamed first, so that a half-deleted folder is never restored.
                shutil.rmtree(leftover.rename(_scratch_path(target)), ignore_errors=True)


@contextmanager
def _locked(folder: Path, *, shared: bool) -> Iterator[None]:
    """Hold a lock that ends with this process. A run shares one on its folders, so an exclusive one fails.

    Where the system or the disk has no locks on folders, nothing is held.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)


def _scratch_path(target: Path) -> Path:
    return target.parent / f".{target.name}.rlexport-new-{secrets.token_hex(4)}"


def _sync(folder: Path) -> None:
    """Without this, a power cut could keep the rename and lose the content."""
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
