"""The random numbers that explore.onnx turns into a sample."""

import os

import numpy as np

from rlexport.formats.spaces import Array


def uniform_noise(seed: int | None, step: int, rows: range, width: int) -> Array:
    """Numbers in [0, 1), `width` for each row.

    Seeded ones depend on the seed, the step and the row alone, so they are the same in any batch and on any
    replica. Others come from the system, so forked processes never share them.
    """
    if seed is None:
        bits = np.frombuffer(os.urandom(8 * width * len(rows)), np.uint64)
    else:
        stream = np.random.PCG64(np.random.SeedSequence(int(seed), spawn_key=(step,)))
        # Raw bits, because NumPy keeps only those stable between its releases.
        bits = stream.advance(rows.start * width).random_raw(width * len(rows))
    return ((bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)).reshape(len(rows), width)
