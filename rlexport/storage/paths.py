"""Telling a local path from a URL."""

import os
import re
from contextlib import suppress
from pathlib import Path

from rlexport.errors import Error, brief

StrPath = str | os.PathLike[str]

# One slash is enough, since pathlib makes that of two. One letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/{1,2}(.*)", re.DOTALL)


def as_url(source: str | os.PathLike[str]) -> str | None:
    """Return the URL that this text is, or None for a path. `./s3:/x` is how to name such a local folder."""
    found = _URL.fullmatch(os.fspath(source))
    return f"{found[1].lower()}://{found[2]}" if found else None


def without_secrets(source: str) -> str:
    """Remove the password and the signature that a URL may carry."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source, flags=re.DOTALL) if "://" in source else source


def local_path(path: str | os.PathLike[str], user: str) -> Path:
    """Return the path with `~` expanded. Refuse a URL, and what the system can't look up.

    `user` is the option or function that needs it, for the message.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fspath(path)):
        raise Error("bad-argument", f"{user} needs a path, not {brief(path)}.")
    if url := as_url(text):
        raise Error(
            "bad-argument",
            f"{user} needs a local or mounted path, not the URL {brief(without_secrets(url), 200)}. "
            "Copy between the store and a local folder with the store's own tool.",
        )
    found = Path(text if os.path.lexists(text) else os.path.expanduser(text))
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            found.stat()
    except (OSError, UnicodeError) as error:  # Such as a loop of links, or a name that is too long.
        cause = getattr(error, "strerror", None) or error
        raise Error("io", f"The path {brief(text, 200)} can't be used: {cause}.") from error
    return found


def aside_path(folder: Path) -> Path:
    """Return where an artifact waits while it is being replaced."""
    return folder.parent / f".{folder.name}.rlexport-old"
