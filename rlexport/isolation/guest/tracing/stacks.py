"""Finding the user's line in a Python stack, as torch records one for each traced operator."""

from __future__ import annotations

import os
import re
import traceback

_FRAME = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_LIBRARY = re.compile(r"-packages[\\/](torch|ray|numpy)[\\/]|^<|[\\/](runpy|contextlib)\.py$")
_OWN = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def user_line(stack: str) -> str | None:
    """Return "FILE, line N" for the first frame that is not a library's or ours. The innermost comes first."""
    for file, line in _FRAME.findall(stack):
        if not (_LIBRARY.search(file) or file.startswith(_OWN)):
            return f"{file}, line {line}"
    return None


def current_stack() -> str:
    """Return the running code's stack in torch's form."""
    return "\n".join(
        f"{frame.f_code.co_filename}({line}): {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(None)
    )
