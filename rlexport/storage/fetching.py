"""Turn what the user names (a path, an archive or a URL) into a local path."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from rlexport.errors import Error, brief, import_extra
from rlexport.storage.archives import MAX_BYTES, MAX_FILES, archive_stem, place_below, unpack
from rlexport.storage.paths import StrPath, as_url, local_path, without_secrets


@contextmanager
def fetched(source: StrPath, *, beside: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a local path as it is. An archive or a URL is copied to a folder that lasts for the block.

    `beside` names files that are fetched with a URL if the two folders above it have them. In these, "{}"
    stands for the source's own name.
    """
    text = os.fspath(source)
    if not text or "\0" in text:
        raise Error("bad-argument", f"Expected a path or a URL, but got {brief(text)}.")
    url = as_url(text)
    path = Path() if url else local_path(text, "Reading")
    if url is None and not _is_archive(path):
        yield path
        return
    shown = without_secrets(text)
    with tempfile.TemporaryDirectory(prefix="rlexport-") as scratch:
        copy = Path(scratch)
        try:
            if url:
                path = copy = _download(url, Path(scratch, "remote"), beside)
            if _is_archive(path):
                copy = Path(scratch, "unpacked", archive_stem(path.name) or "")
                unpack(path, copy, shown)
                path = _only_folder(copy)
            yield path
        except Error as error:
            # The copy is about to vanish, so messages name what the user gave.
            message = error.message.replace(repr(str(copy))[1:-1], repr(shown)[1:-1])
            raise Error(error.code, message) from error


def _is_archive(path: Path) -> bool:
    return archive_stem(path.name) is not None and os.path.isfile(path)


def _only_folder(folder: Path) -> Path:
    """Return the one folder that an archive holds, as most do, or else the unpacked archive itself."""
    items = [item for item in folder.iterdir() if item.name not in ("__MACOSX", ".DS_Store")]
    return items[0] if len(items) == 1 and items[0].is_dir() else folder


def _download(url: str, folder: Path, beside: Sequence[str]) -> Path:
    shown = brief(without_secrets(url), 300)
    fsspec = import_extra("fsspec", "remote", f"Reading {shown}")
    try:
        store, remote = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise Error("needs-extra", f"Reading {shown} needs one more package: {error}") from error
    except (ValueError, TypeError, OSError) as error:
        raise Error(
            "bad-argument", f"{shown} is no URL that fsspec can open: {_cause(error, url)}"
        ) from error
    try:
        store.invalidate_cache()  # fsspec keeps listings for the life of the process.
        return _copy(store, remote.rstrip("/"), folder, beside)
    except FileNotFoundError as error:
        raise Error("not-found", f"There is nothing at {shown}.") from error
    except Error:
        raise
    except Exception as error:  # Each store has exceptions of its own.
        raise Error(
            "io", f"Cannot download {shown}: {_cause(error, url)}. Check the address and your credentials."
        ) from error


def _cause(error: Exception, url: str) -> str:
    return brief(f"{type(error).__name__}: {without_secrets(str(error).replace(url, 'the URL'))}", 300)


def _copy(store: Any, remote: str, folder: Path, beside: Sequence[str]) -> Path:
    names = PurePosixPath(without_secrets(remote).rpartition("://")[2]).parts
    # The names of the folders above tell a checkpoint's trial.
    local = place_below(folder, "/".join(["above", "above", *(name for name in names[-3:] if name != "/")]))
    if store.isdir(remote) or not store.isfile(remote):
        found = store.find(remote, detail=True)
        sizes = {name: entry.get("size") or 0 for name, entry in found.items() if not name.endswith("/")}
        if not sizes:
            store.info(remote)  # Unlike the calls above, this says why: missing, forbidden or unreachable.
    else:
        sizes = {remote: store.size(remote) or 0}
    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        raise Error(
            "too-large",
            f"The URL holds more than {MAX_FILES:,} files or {MAX_BYTES // 2**30} GiB. Name a part of it.",
        )
    targets = [place_below(local, name.removeprefix(remote).lstrip("/")) for name in sizes]
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
    for name, target in zip(sizes, targets, strict=True):
        store.get_file(name, str(target))
    if not targets:
        local.mkdir(parents=True)
    if "://" not in remote and archive_stem(local.name) is None:  # A web address has no folders above it.
        _copy_neighbours(store, remote, local, beside)
    return local


def _copy_neighbours(store: Any, remote: str, local: Path, beside: Sequence[str]) -> None:
    for above, folder in zip(PurePosixPath(remote).parents[:2], local.parents, strict=False):
        for name in (pattern.format(local.name) for pattern in beside if above.name):
            with suppress(FileNotFoundError, PermissionError):
                if store.isfile(str(above / name)):
                    store.get_file(str(above / name), str(folder / name))
