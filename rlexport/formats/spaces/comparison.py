"""Comparing two spaces."""

from collections.abc import Iterator

import numpy as np

from rlexport.errors import brief, listing
from rlexport.formats.spaces import Box, Dict, Space, Tuple

# Old gym wrote float32's largest number for "no bound".
_UNBOUNDED = 1e30


def mismatches(
    found: Space, wanted: Space, where: str = "space", *, dtypes: bool = False, bounds: float | None = None
) -> list[str]:
    """Return a clause for each part of `found` that differs from the policy's space, `wanted`.

    The order of a Dict's keys does not count. Boxes are compared by shape, with `dtypes` by whether they hold
    floats, and with `bounds` by their bounds, within that relative tolerance.
    """

    def compare(ours: Space, theirs: Space, place: str) -> Iterator[str]:
        if isinstance(ours, Dict) and isinstance(theirs, Dict):
            if ours.spaces.keys() != theirs.spaces.keys():
                yield f"{place} has the keys {listing(ours.spaces)}, and the policy's has {listing(theirs.spaces)}"
            for key in filter(ours.spaces.__contains__, theirs.spaces):
                yield from compare(ours.spaces[key], theirs.spaces[key], f"{place}[{brief(key)}]")
        elif isinstance(ours, Tuple) and isinstance(theirs, Tuple) and len(ours.spaces) == len(theirs.spaces):
            for at, pair in enumerate(zip(ours.spaces, theirs.spaces, strict=True)):
                yield from compare(*pair, f"{place}[{at}]")
        elif not (
            boxes_match(ours, theirs) if isinstance(ours, Box) and isinstance(theirs, Box) else ours == theirs
        ):
            yield f"{place} is {ours}, and the policy's is {theirs}"

    def boxes_match(ours: Box, theirs: Box) -> bool:
        if ours.shape != theirs.shape or (dtypes and ours.is_float != theirs.is_float):
            return False
        first, second = (np.clip(box.bounds(), -_UNBOUNDED, _UNBOUNDED) for box in (ours, theirs))
        return bounds is None or bool(np.allclose(first, second, rtol=bounds, atol=0))

    return list(compare(found, wanted, where))
