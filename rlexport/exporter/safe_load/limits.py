"""How much a checkpoint may ask of the reader. Each limit is well above what real runs produce."""

from rlexport.formats.spaces import MAX_ELEMENTS

MAX_PICKLE_STEPS = 5_000_000
MAX_PICKLE_DEPTH = 5_000
MAX_NESTING = 32  # Of spaces, filters, pipelines and config values.
MAX_PARTS = 10_000  # Of one space, filter or pipeline.
MAX_INFLATED_BYTES = 2**29  # Of one compressed array: a Box's bound, or a filter's statistics.


class PastLimit(Exception):
    """Says which limit, as a clause. Whoever knows the file's name turns it into an Error."""


class Budget:
    """Bounds a walk through stored data, which may be cyclic or name one part many times over."""

    def __init__(self, what: str, parts: int = MAX_PARTS) -> None:
        self._what, self._limit, self._left, self._numbers = what, parts, parts, 0

    def count(self, numbers: int) -> None:
        self._numbers += numbers
        if self._numbers > MAX_ELEMENTS:
            raise PastLimit(f"{self._what} has more than {MAX_ELEMENTS:,} numbers")

    def visit(self, depth: int) -> None:
        self._left -= 1
        if depth > MAX_NESTING:
            raise PastLimit(f"{self._what} nests more than {MAX_NESTING} deep")
        if self._left < 0:
            raise PastLimit(f"{self._what} has more than {self._limit:,} parts")
