"""Unpack a zip or tar archive from a stranger: plain files only, below one folder, within limits."""

import io
import re
import shutil
import stat
from contextlib import suppress
from importlib import import_module
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from rlexport.errors import Error, brief
from rlexport.storage.stores import MAX_BYTES, MAX_DEPTH, MAX_FILES

# An archive may expand to this many times its size, or to the floor if that is more.
MAX_RATIO, RATIO_FLOOR = 250, 2**28

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_UTF8_FLAG = 0x800


def archive_stem(name: str) -> str | None:
    """Return an archive's name without its suffix, or None. `.keras` and `.pt` files are zips, but not archives."""
    found = _SUFFIX.search(name)
    return (name[: found.start()].strip(".") or "archive") if found else None


def place_below(folder: Path, name: str) -> Path:
    """Return where a stored name goes. Some Windows tools store backslashes, and `tar -P` a leading slash."""
    parts = [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]
    escapes = any(part == ".." or "\0" in part or PureWindowsPath(part).drive for part in parts)
    if escapes or len(parts) > MAX_DEPTH:
        raise Error(
            "corrupt", f"The stored name {brief(name)} leads outside its folder, or too deep into it."
        )
    return folder.joinpath(*parts)


class _Unpacker:
    def __init__(self, archive: Path, folder: Path, shown: str) -> None:
        self._folder, self._shown = folder, shown
        self._limit = min(MAX_BYTES, max(RATIO_FLOOR, MAX_RATIO * archive.stat().st_size))
        self._size = self._files = 0
        self.links: list[str] = []

    def check(self, size: int) -> None:
        if size > self._limit or self._files > MAX_FILES:
            raise Error(
                "too-large",
                f"{self._shown} expands past the limit of {self._limit:,} bytes in {MAX_FILES:,} files. "
                "If you trust it, unpack it yourself and give the folder.",
            )

    def count(self, size: int) -> None:
        self._size += size
        self._files += 1
        self.check(self._size)

    def place(self, name: str) -> Path:
        return place_below(self._folder, name)

    def write(self, name: str, content: IO[bytes]) -> None:
        target = self.place(name)
        if "__MACOSX" in target.parts or target.name.startswith("._"):  # What macOS adds to an archive.
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


class _Metered(io.RawIOBase):
    """Counts all that a tar expands to: its headers can be as large as its files."""

    def __init__(self, stream: IO[bytes], unpacker: _Unpacker) -> None:
        self._stream, self._unpacker, self._size = stream, unpacker, 0

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._size += len(data)
        self._unpacker.check(self._size)
        return data


def unpack(archive: Path, folder: Path, name: str) -> list[str]:
    """Unpack an archive into a new folder, and return the names of the links that were left out.

    `name` is what messages call the archive.
    """
    import lzma
    import tarfile
    import zipfile
    import zlib

    shown = brief(name, 300)
    damage = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
    try:
        folder.mkdir(parents=True)
        with archive.open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(b"version https://git-lfs"):
                raise Error("corrupt", f"{shown} is a Git LFS pointer. Run `git lfs pull` in its repository.")
            codec = next((module for magic, module in _CODECS.items() if head.startswith(magic)), None)
            unpacker = _Unpacker(archive, folder, shown)
            if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                _unzip(file, unpacker, shown)
            else:
                _untar(import_module(codec).open(file) if codec else file, unpacker)
    except (*damage, ValueError, NotImplementedError, RecursionError) as error:
        if isinstance(error, OSError) and error.errno:
            raise Error("io", f"Cannot unpack {shown}: {error.strerror}.") from error
        raise Error(
            "corrupt",
            f"{shown} is truncated or damaged, or is no archive ({brief(str(error))}). Copy it again.",
        ) from error
    return unpacker.links


def _unzip(file: IO[bytes], unpacker: _Unpacker, shown: str) -> None:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        for member in members:
            unpacker.count(member.file_size)
            # Python expands the other methods without a bound.
            if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Error(
                    "unsupported",
                    f"{shown} is encrypted, or compressed with something other than deflate. "
                    "Unpack it yourself and give the folder.",
                )
        for member in members:
            name = member.filename
            # The zip of macOS and Linux writes UTF-8, and does not say so.
            if not member.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if stat.S_ISLNK(member.external_attr >> 16):
                unpacker.links.append(name)
                continue
            with archive.open(member) as content:
                unpacker.write(name, content)


def _untar(stream: IO[bytes], unpacker: _Unpacker) -> None:
    import tarfile

    metered: Any = _Metered(stream, unpacker)
    with stream, tarfile.open(fileobj=metered, mode="r|") as archive:
        for member in archive:
            unpacker.count(member.size)
            if member.isreg() and (content := archive.extractfile(member)):
                unpacker.write(member.name, content)
            elif member.islnk() and (original := unpacker.place(member.linkname)).is_file():
                unpacker.count(original.stat().st_size)
                if original != unpacker.place(member.name):
                    with original.open("rb") as content:
                        unpacker.write(member.name, content)
            elif member.islnk() or member.issym():
                unpacker.links.append(member.name)
        while metered.read(2**20):  # The checksum is at the very end.
            pass
