"""Telling a local path from a URL."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from rlexport.errors import Error, brief

StrPath = str | os.PathLike[str]

# One slash is enough, since pathlib makes that of two. One letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/{1,2}(.*)", re.DOTALL)
# The user and the password. A password may hold a slash, as AWS's do, where what follows the colon is no port.
_LOGIN = re.compile(r"(?<=://)(?:[^/?@:\[]*:(?!\d*(?:[/?]|$)|:)[^@]*@(?:[^/?]*@)?|[^/?]*@)")


def as_url(source: str | os.PathLike[str]) -> str | None:
    """Return the URL that this text is, or None for a path. `./s3:/x` is how to name such a local folder."""
    found = _URL.fullmatch(os.fspath(source))
    return f"{found[1].lower()}://{found[2]}" if found else None


def without_secrets(source: str, mark: str = "") -> str:
    """Remove the password and the signature that a URL may carry, or put `mark` in their place."""
    url = as_url(source)
    if url is None and "://" not in source:
        return source
    address, _, query = _LOGIN.sub(mark and f"{mark}@", url or source).partition("?")
    return f"{address}?{mark}" if mark and query else address


def scrubbed(message: str, url: str) -> str:
    """Remove this URL's secrets from someone else's message, and those of any other URL in it, such as a proxy's."""
    message = re.sub(r"\w+://\S+", lambda found: without_secrets(found[0]), message)
    login = next(iter(_LOGIN.findall(url)), "").removesuffix("@")
    password, query = login.partition(":")[2], _LOGIN.sub("", url).partition("?")[2]
    # A parser may have cut a password at a slash, and quote the piece. A short value is no signature.
    pieces = [piece for piece in re.split(r"[/?#]|&?[\w-]+=", f"{password}/{query}") if len(piece) > 3]
    for secret in filter(None, [login, password, query, *pieces]):
        message = message.replace(secret, "***").replace(unquote(secret), "***")
    return message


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
