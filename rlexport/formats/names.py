"""Safe folder and tensor names for policy ids and Dict keys, which can be any text."""

import hashlib
import re

from rlexport.formats.spaces import KeyPath

_LOOKS_ESCAPED = re.compile(r".*-[0-9a-f]{8}")
_RESERVED_ON_WINDOWS = re.compile(r"con|prn|aux|nul|(com|lpt)\d")


def folder_name(text: str) -> str:
    """Return a name that no other text gets, even on a disk that ignores case."""
    plain = re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,63}", text) and not _RESERVED_ON_WINDOWS.fullmatch(text)
    return _escape(text, keep=bool(plain)).lower()


def tensor_name(prefix: str, path: KeyPath) -> str:
    """Return the graph's name for one leaf of a space, such as `observation.board`."""
    keys = [str(key) for key in path]
    return ".".join(
        [prefix, *(_escape(key, keep=bool(re.fullmatch(r"[\w-]{1,64}", key, re.A))) for key in keys)]
    )


def _escape(text: str, *, keep: bool) -> str:
    if keep and not _LOOKS_ESCAPED.fullmatch(text):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[:40] or '_'}-{digest}"
