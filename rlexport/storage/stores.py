"""A file or folder at a URL. Only this module opens a store, and none of its errors holds a secret."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from rlexport.errors import Error, brief, import_extra
from rlexport.storage.paths import StrPath, as_url, local_path, scrubbed, without_secrets

MAX_BYTES = 64 * 2**30
MAX_FILES = 200_000
MAX_DEPTH = 64
# Seconds for which a web server may be silent. A transfer as a whole has no limit.
PATIENCE = 60.0

_WEB, _S3, _GCS = ("http", "https"), ("s3", "s3a"), ("gs", "gcs")
_TIMES = ("LastModified", "mtime", "last_modified", "created")


class Entry(NamedTuple):
    """A file in a listing. What the store does not tell is 0 or empty."""

    size: int = 0
    modified: float = 0
    tag: str = ""  # Changes when the content does.


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder in a store, with those of `Path`'s methods that a store has.

    It prints without its password and signature. It is not path-like, so that it never passes for a local path.
    """

    root: str
    below: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, (*self.below, *filter(None, name.split("/"))))

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __repr__(self) -> str:
        return brief(str(self), 300)

    @property
    def url(self) -> str:
        """The whole URL, secrets included."""
        return self._joined(self.root)

    @property
    def is_web(self) -> bool:
        return self._scheme in _WEB

    @property
    def parts(self) -> tuple[str, ...]:
        """The host or bucket, and the names below it."""
        path = without_secrets(self.root).partition("://")[2].partition("::")[0]
        return *(unquote(name) if self.is_web else name for name in path.split("/") if name), *self.below

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parents(self) -> list["Location"]:
        """The folders above it, nearest first, up to its bucket. A web address has none."""
        if self.below:
            parent = Location(self.root, self.below[:-1])
        elif len(self.parts) > 1 and not self.is_web and "::" not in self.root:
            parent = Location(self.root.rstrip("/").rpartition("/")[0])
        else:
            return []
        return [parent, *parent.parents]

    def files(self) -> dict[str, Entry]:
        """Return every file below this folder, by its relative name. A file lists itself as ""."""
        with suppress(FileNotFoundError), self._opened("read", missing_ok=True) as (store, path):
            if self.is_web:
                return self._linked_files(store)
            found = store.find(path, detail=True)
            if not found:
                store.info(path)  # Unlike `find`, this tells what is missing from what is forbidden.
            return {
                name.removeprefix(path).lstrip("/"): _entry(facts)
                for name, facts in found.items()
                if f"{name}/".startswith(f"{path}/") and not name.endswith("/")
            }
        return {}

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def read(self) -> bytes | None:
        """Return the file's content, or None if there is no such file."""
        with suppress(FileNotFoundError), self._opened("read", missing_ok=True) as (store, path):
            return bytes(store.cat_file(path))
        return None

    def download(self, target: Path) -> bool:
        """Copy the file to a local one. Return whether there is such a file."""
        with suppress(FileNotFoundError), self._opened("download", missing_ok=True) as (store, path):
            target.parent.mkdir(parents=True, exist_ok=True)
            store.get_file(path, str(target))
            return True
        return False

    def upload(self, source: Path) -> None:
        self.require_writable()
        with self._opened("write") as (store, path):
            try:
                store.put_file(str(source), path)
            except FileNotFoundError:
                if self._scheme in _S3 + _GCS:  # Making the folders would create a misspelt bucket.
                    raise
                store.makedirs(path.rpartition("/")[0], exist_ok=True)
                store.put_file(str(source), path)

    def remove(self) -> None:
        with suppress(FileNotFoundError), self._opened("remove", missing_ok=True) as (store, path):
            store.rm_file(path)

    def require_writable(self) -> None:
        if self.is_web:
            raise Error(
                "bad-argument",
                f"{self!r} is a web address, which can only be read. Give a local path, or a store's URL such as "
                "s3://BUCKET/NAME.",
            )

    @property
    def _scheme(self) -> str:
        return self.root.partition(":")[0]

    def _joined(self, root: str, end: str = "") -> str:
        if not (self.below or end):
            return root
        if not self.is_web:
            return "/".join([root.rstrip("/"), *self.below])
        address, mark, query = root.partition("?")
        return "/".join([address.rstrip("/"), *map(quote, self.below)]) + end + mark + query

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError), self._opened("read", missing_ok=True) as (store, path):
            return str(store.info(path)["type"])
        return None

    def _linked_files(self, store: Any) -> dict[str, Entry]:
        """Follow a web server's index pages.

        fsspec's own walk leaves the names percent-encoded, and takes a page that fails for an empty folder.
        """
        import html

        files: dict[str, Entry] = {}
        folders = [""]
        for folder in folders:
            page = (self / folder)._joined(self.root, "/" if folder else "")
            for link in store.ls(page, detail=False):
                target = html.unescape(link.removeprefix(page.rstrip("/") + "/")).removeprefix("./")
                name = unquote(target.rstrip("/"))
                if name in ("", ".", "..") or any(mark in target.rstrip("/") for mark in "/?#"):
                    continue  # It sorts the page, or leads elsewhere.
                if target.endswith("/"):
                    folders.append(f"{folder}{name}/")
                elif not target.startswith(("mailto:", "javascript:")):
                    files[folder + name] = Entry()
            if len(files) + len(folders) > MAX_FILES or folder.count("/") > MAX_DEPTH:
                raise Error("too-large", f"{self!r} has too many files, or too deep. Name a part of it.")
        return files if files or len(folders) > 1 else {"": Entry()}

    @contextmanager
    def _opened(self, verb: str, *, missing_ok: bool = False) -> Iterator[tuple[Any, str]]:
        """Yield the fsspec filesystem and the path in it.

        No error keeps its cause, since a store's own errors quote the URL.
        """
        store, root = self._open()
        try:
            store.invalidate_cache()  # fsspec keeps listings for the life of the process.
            yield store, self._joined(root if self.is_web else root.rstrip("/"))
        except Error:
            raise
        except Exception as error:  # Each store has exceptions of its own.
            if missing_ok and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise FileNotFoundError from None
            raise Error(
                "io", f"Cannot {verb} {self!r}: {self._cause(error)}. Check the address and your credentials."
            ) from None

    def _open(self) -> tuple[Any, str]:
        fsspec = import_extra("fsspec", "remote", f"The URL {self!r}")
        if self._scheme in _S3 + _GCS and without_secrets(self.root) != self.root.partition("?")[0]:
            raise Error(
                "bad-argument",
                f"{self!r} takes no credentials in its URL. Give them as for the store's own tool, such as in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
            )
        options: dict[str, Any] = {}
        # aiohttp ignores the proxy variables, and ends any request after five minutes, unless told otherwise.
        if self.is_web:
            aiohttp = import_extra("aiohttp", "remote", f"The URL {self!r}")
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=PATIENCE, sock_read=PATIENCE)
            options = _over(fsspec, _WEB, "client_kwargs", trust_env=True, timeout=timeout)
        elif self._scheme in _GCS:
            options = _over(fsspec, _GCS, "session_kwargs", trust_env=True)
        try:
            if self.is_web:
                return fsspec.filesystem(self._scheme, **options), self.root
            store, root = fsspec.core.url_to_fs(self.root, **options)
            return store, root
        except ImportError as error:
            raise Error("needs-extra", f"The URL {self!r} needs one more package: {error}") from None
        except Exception as error:
            raise Error(
                "bad-argument", f"{self!r} is no URL that fsspec can open: {self._cause(error)}"
            ) from None

    def _cause(self, error: Exception) -> str:
        return brief(f"{type(error).__name__}: {scrubbed(str(error), self.root)}", 300)


Place = Path | Location


def place_of(source: StrPath | Location, user: str) -> Place:
    """Return a URL as a Location, and anything else as `local_path` does."""
    if isinstance(source, Location):
        return source
    url = as_url(source) if isinstance(source, str | os.PathLike) else None
    return Location(url) if url else local_path(source, user)


def output_place(output: StrPath | Location, user: str) -> Place:
    place = place_of(output, user)
    if isinstance(place, Location):
        place.require_writable()
    return place


def as_source(place: Place) -> StrPath:
    """Return what a user would give for this place."""
    return place.url if isinstance(place, Location) else place


def is_outage(place: Place, error: Error) -> bool:
    """Return whether a store failed to answer. That says nothing of what lies at the place."""
    return isinstance(place, Location) and error.code == "io"


def read_start(file: Place, size: int) -> bytes | None:
    """Return a file's first bytes, or None if there is no such file."""
    if isinstance(file, Location):
        data = file.read()
        return data and data[:size]
    with suppress(FileNotFoundError), file.open("rb") as stream:
        return stream.read(size)
    return None


def files_below(folder: Place) -> list[str]:
    if isinstance(folder, Location):
        return list(folder.files())
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def names_in(folder: Place) -> list[str]:
    if isinstance(folder, Location):
        return sorted({name.partition("/")[0] for name in folder.files()})
    return sorted(path.name for path in folder.glob("*"))


def require_within_limits(folder: Location, sizes: list[int]) -> None:
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_BYTES:
        raise Error(
            "too-large",
            f"{folder!r} holds more than {MAX_FILES:,} files or {MAX_BYTES // 2**30} GiB. Name a part of it.",
        )


def _over(fsspec: Any, schemes: tuple[str, ...], option: str, **defaults: Any) -> dict[str, Any]:
    """Return one of a filesystem's options: these defaults, with the user's fsspec config over them."""
    for scheme in schemes:
        defaults |= fsspec.config.conf.get(scheme, {}).get(option, {})
    return {option: defaults}


def _entry(facts: dict[str, Any]) -> Entry:
    time = next((facts[key] for key in _TIMES if facts.get(key)), 0)
    seconds = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else 0
    return Entry(facts.get("size") or 0, seconds, str(facts.get("ETag") or facts.get("etag") or time or ""))
