"""Counting observations outside their Box's bounds. They are answered, but show that the input has drifted."""

from collections.abc import Sequence

import numpy as np

from rlexport.formats.spaces import Array, Box, Space, leaves, tensor_dtype


class BoundsCheck:
    def __init__(self, space: Space) -> None:
        self._bounded: list[tuple[int, Array, Array]] = []
        for index, (_, leaf) in enumerate(leaves(space)):
            if not isinstance(leaf, Box):
                continue
            low, high = (bound.ravel() for bound in leaf.bounds())
            least, most = (0, 255) if leaf.dtype == "uint8" else (-np.inf, np.inf)
            if leaf.is_float:
                with np.errstate(over="ignore"):  # Rounded as the observation is.
                    low, high = low.astype(tensor_dtype(leaf)), high.astype(tensor_dtype(leaf))
            if (low > least).any() or (high < most).any():
                self._bounded.append((index, low, high))

    def count_outside(self, inputs: Sequence[Array]) -> int:
        outside: set[int] = set()
        for index, low, high in self._bounded:
            rows = inputs[index].reshape(-1, len(low))
            beyond = (rows < low) | (rows > high)
            if np.count_nonzero(beyond):
                outside.update(np.flatnonzero(beyond.any(axis=1)).tolist())
        return len(outside)
