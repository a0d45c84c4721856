"""GPU memory: the user's cap on it, and what happens when it runs out."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array

_UNITS = {
    "mb": 10**6,
    "gb": 10**9,
    "m": 2**20,
    "g": 2**30,
    "mi": 2**20,
    "gi": 2**30,
    "mib": 2**20,
    "gib": 2**30,
}
# The engines, cuBLAS and cuDNN share no exception class for it.
_EXHAUSTED = re.compile(
    "out of memory|OOM when|bad_alloc|ALLOC_FAILED|ALLOCATION[_ ]FAILED|failed to allocate|smaller than requested",
    re.IGNORECASE,
)


def read_cap(text: str, total: int) -> int:
    """The bytes that a size such as 2GiB or 25% allows, on a GPU with `total` bytes."""
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(%|[a-z]+)\s*", str(text).lower())
    number, unit = (float(found[1]), found[2]) if found else (0, "")
    if unit == "%" and 0 < number <= 100:
        return int(total * number / 100)
    if unit in _UNITS and number > 0:
        return min(total, int(number * _UNITS[unit]))
    raise Error(
        "bad-argument",
        f"gpu_memory must be a size or a share of the GPU, such as 2GiB, 500MB or 25%, not {brief(text)}.",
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
