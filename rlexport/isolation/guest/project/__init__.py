"""The user's code, as --code names it: finding a class in it, and importing what that class needs."""

from .code import Ambiguous, Code, descends_from, open_code
from .missing import require_imports
from .partial import Unavailable

__all__ = ["Ambiguous", "Code", "Unavailable", "descends_from", "open_code", "require_imports"]
