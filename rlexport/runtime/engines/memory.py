"""GPU memory: the user's cap on it, and what happens when it runs out."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from rlexport.errors import Error
from rlexport.formats.spaces import Array

# The engines, cuBLAS and cuDNN share no exception class for it.
_EXHAUSTED = re.compile(
    "out of memory|OOM when|bad_alloc|ALLOC_FAILED|ALLOCATION[_ ]FAILED|failed to allocate|smaller than requested",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, Error):
        return False
    named = type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError")
    return named or isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def no_memory(device: str) -> Error:
    if device == "cpu":
        return Error(
            "too-large", "There is not enough memory for this policy: free some, or raise the limit."
        )
    return Error(
        "no-device",
        f"{device} has too little free memory for this policy: end what else uses the GPU (nvidia-smi "
        "lists it), raise --gpu-memory, or use --device cpu.",
    )


def run_splitting(
    run: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array], device: str
) -> Sequence[Array]:
    """Run a batch, in ever smaller parts while memory runs out."""
    rows = len(inputs[0])
    parts: list[Sequence[Array]] = []
    start, size = 0, max(rows, 1)
    while size:
        try:
            parts.append(run([array[start : start + size] for array in inputs]))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            size = min(size, rows - start) // 2
            continue  # Leaves the handler, whose traceback keeps the failed attempt's tensors alive.
        start += size
        if start >= rows:
            return parts[0] if len(parts) == 1 else [*map(np.concatenate, zip(*parts, strict=True))]
    raise no_memory(device)
