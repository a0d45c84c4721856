"""Turn what the user names (a path, an archive or a URL) into a local path."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlexport.errors import Error, brief, listing
from rlexport.storage.archives import archive_stem, place_below, unpack
from rlexport.storage.paths import StrPath, without_secrets
from rlexport.storage.stores import Location, Place, place_of, require_within_limits


@contextmanager
def fetched(source: StrPath, *, beside: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a local path as it is. An archive or a URL is copied to a folder that lasts for the block.

    `beside` names files that are fetched with a URL if the two folders above it have them. In these, "{}"
    stands for the source's own name.
    """
    place = source_place(source)
    if isinstance(place, Path) and not _is_archive(place):
        yield place
        return
    shown = without_secrets(os.fspath(source))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlexport-")))
        path = place if isinstance(place, Path) else _download(place, scratch / "remote", beside)
        if _is_archive(path):
            copy = scratch / "unpacked" / (archive_stem(path.name) or "")
            stack.enter_context(shown_as(copy, shown))
            if links := unpack(path, copy, shown):
                stack.enter_context(_naming_links(links, shown))
            yield _only_folder(copy)
        else:
            with shown_as(path, shown):
                yield path


def source_place(source: StrPath) -> Place:
    if not isinstance(source, str | os.PathLike):
        raise Error("bad-argument", f"Expected a path or a URL, but got {brief(source)}.")
    text = os.fspath(source)
    if not text or "\0" in text:
        raise Error("bad-argument", f"Expected a path or a URL, but got {brief(without_secrets(text))}.")
    return place_of(text, "Reading")


@contextmanager
def shown_as(copy: Path, source: object) -> Iterator[None]:
    """Have the block's errors name the source, since its copy is about to vanish."""
    try:
        yield
    except Error as error:
        message = error.message.replace(repr(str(copy))[1:-1], repr(str(source))[1:-1])
        raise Error(error.code, message) from error


@contextmanager
def _naming_links(links: list[str], shown: str) -> Iterator[None]:
    """Tell of the links that were left out: in the log, and in any error, of which they may be the cause."""
    note = (
        f"{brief(shown, 300)} holds links, which are never followed: {listing(links, 4)}. To have their files, "
        "pack it with `tar -h`, or with `zip` without -y."
    )
    logging.getLogger("rlexport").warning("%s", note)
    try:
        yield
    except Error as error:
        raise Error(error.code, f"{error.message}\n{note}") from error


def _is_archive(path: Path) -> bool:
    return archive_stem(path.name) is not None and os.path.isfile(path)


def _only_folder(folder: Path) -> Path:
    """Return the one folder that an archive holds, as most do, or else the unpacked archive itself."""
    items = [item for item in folder.iterdir() if item.name not in ("__MACOSX", ".DS_Store")]
    return items[0] if len(items) == 1 and items[0].is_dir() else folder


def _download(source: Location, folder: Path, beside: Sequence[str]) -> Path:
    # The names of the folders above tell a checkpoint's trial.
    local = place_below(folder, "/".join(["above", "above", *source.parts[-3:]]))
    files = source.files()
    if not files:
        if not source.is_dir():
            raise nothing_at(source)
        local.mkdir(parents=True)
    require_within_limits(source, [entry.size for entry in files.values()])
    for name in files:
        if not (source / name).download(place_below(local, name)):
            raise nothing_at(source / name)
    if archive_stem(local.name) is None:
        for above, copy in zip(source.parents[:2], local.parents, strict=False):
            for name in (pattern.format(local.name) for pattern in beside):
                if _may_be_read(above / name):
                    (above / name).download(copy / name)
    return local


def _may_be_read(file: Location) -> bool:
    with suppress(Error):  # Credentials may end at the folder that was named.
        return file.is_file()
    return False


def nothing_at(location: Location) -> Error:
    return Error("not-found", f"There is nothing at {location!r}.")
