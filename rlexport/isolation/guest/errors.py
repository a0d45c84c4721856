"""How guest code reports a failure. It can't import `rlexport.Error`."""

from __future__ import annotations

import os
import traceback

_OWN_FRAMES = (f'File "{os.path.dirname(__file__)}', 'File "<frozen importlib')


class Refusal(Exception):
    """An expected failure, which rlexport raises again as an `Error` with this code and message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def user_traceback(error: BaseException) -> str:
    """Return the traceback without the frames of the guest code and of the import system."""
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    return "".join(line for line in lines if not line.lstrip().startswith(_OWN_FRAMES)).rstrip()
