"""Writing to a store. A store can't rename, so all is built locally, and the file that readers wait for goes last."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlexport.storage.stores import Location, files_below


@contextmanager
def uploaded_folder(
    target: Location, check: Callable[[Location], None], *, last: str, first: str = ""
) -> Iterator[Path]:
    """Yield an empty folder, whose files take the place of those at `target` if the block succeeds.

    `check` refuses a target that may not be replaced. It is called before the block and after it. `first` and
    `last` are the names of the files that begin and end the upload.
    """
    check(target)
    with tempfile.TemporaryDirectory(prefix="rlexport-") as scratch:
        yield Path(scratch)
        earlier, names = target.files(), set(files_below(Path(scratch)))
        check(target)
        for name in sorted(names - {last}, key=lambda name: (Path(name).name != first, name)):
            (target / name).upload(Path(scratch, name))
        for name in earlier.keys() - names:
            (target / name).remove()
        (target / last).upload(Path(scratch, last))


@contextmanager
def uploaded_files(targets: Sequence[Location]) -> Iterator[list[Path]]:
    """Yield a local path for each target. If the block succeeds, what it wrote there is uploaded, in order."""
    with tempfile.TemporaryDirectory(prefix="rlexport-") as scratch:
        stages = [Path(scratch, str(at)) for at in range(len(targets))]
        yield stages
        for stage, target in zip(stages, targets, strict=True):
            target.upload(stage)
