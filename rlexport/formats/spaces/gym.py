"""Between our spaces and live Gym or Gymnasium ones."""

from typing import Any

import numpy as np

from rlexport.errors import Error, brief, import_extra
from rlexport.formats.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, box


def from_gym(space: Any) -> Space:
    """Goes by class names, so that it needs neither package and takes both."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds and np.ndim(space.nvec) == 1 and not np.any(getattr(space, "start", 0)):
        return MultiDiscrete(tuple(space.nvec.tolist()))
    if "MultiBinary" in kinds:
        return MultiBinary(tuple(int(size) for size in space.shape))
    if "Tuple" in kinds and space.spaces:
        return Tuple(tuple(from_gym(item) for item in space.spaces))
    if "Dict" in kinds and space.spaces and all(isinstance(key, str) for key in space.spaces):
        return Dict({key: from_gym(item) for key, item in space.spaces.items()})
    raise Error(
        "unsupported",
        f"The space {brief(space)} is not supported. These are: Box, Discrete, MultiBinary, a flat "
        "MultiDiscrete that starts at 0, Tuple, and Dict with text keys.",
    )


def to_gym(space: Space) -> Any:
    spaces = import_extra("gymnasium.spaces", "eval", "A Gymnasium space")
    if isinstance(space, Box):
        low, high = space.bounds()
        if not space.is_float and space.dtype != "bool":
            limits = np.iinfo(space.dtype)
            # float64 rounds the largest 64-bit integers up, past what the type holds.
            top = min(limits.max, int(np.nextafter(float(limits.max + 1), 0)))
            low, high = np.clip(low, limits.min, top), np.clip(high, limits.min, top)
        return spaces.Box(
            low.astype(space.dtype), high.astype(space.dtype), space.shape, np.dtype(space.dtype)
        )
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    if isinstance(space, MultiBinary):
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    if isinstance(space, Tuple):
        return spaces.Tuple([to_gym(item) for item in space.spaces])
    return spaces.Dict([(key, to_gym(item)) for key, item in space.spaces.items()])
