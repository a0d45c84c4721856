"""Writing files and folders so that a kill at any moment leaves the old one or the new one, whole."""

import glob
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlexport.errors import Error
from rlexport.storage.paths import aside_path


@contextmanager
def new_folder(target: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a hidden, empty folder beside `target`, which takes its place if the block succeeds.

    `check` refuses a target that may not be replaced. It is called before the block and after it.
    """
    target = target.resolve()
    stage = _scratch_path(target)
    try:
        _recover(target)
        check(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        stage.mkdir()
        try:
            with ExitStack() as locks:
                locks.enter_context(_locked(stage, shared=True))
                yield stage
                _sync(stage)
                check(target)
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


@contextmanager
def new_files(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a hidden path beside each target. If the block succeeds, what it wrote there takes the target's place."""
    stages = [_scratch_path(target) for target in targets]
    try:
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        yield stages
        for stage, target in zip(stages, targets, strict=True):
            stage.replace(target)
    except OSError as error:
        raise Error("io", f"{targets[0]} can't be written: {error.strerror or error}.") from error
    finally:
        for stage in stages:
            with suppress(OSError):
                stage.unlink()


def remove_folder(folder: Path) -> None:
    """Delete a folder, so that no reader sees half of it."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_scratch_path(folder)), ignore_errors=True)


def _recover(target: Path) -> None:
    """Finish or undo a replacement, and clear what killed runs left. A live run's folders are left alone."""
    aside = aside_path(target)
    for leftover in [aside, *target.parent.glob(f".{glob.escape(target.name[:200])}.rlexport-new-*")]:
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
    return target.parent / f".{target.name[:200]}.rlexport-new-{secrets.token_hex(4)}"


def _sync(folder: Path) -> None:
    """Flush a folder's files to the disk.

    Without this, a power cut could keep the rename and lose the content.
    """
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
