"""torch's process-wide CUDA state: whether it works, its memory cap and its TF32 switches."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from rlexport.errors import Error, brief
from rlexport.runtime.engines.gpus import Gpu

# Held for all work on a GPU: the TF32 switches are global, and CUDA graphs share their scratch memory.
LOCK = threading.RLock()


def claim(gpu: Gpu, gpu_memory: str | None) -> None:
    """Check that torch can use the GPU, and cap what it may take there."""
    if torch.version.cuda is None:
        raise Error(
            "no-device",
            f"torch {torch.__version__} is a CPU-only build: install a CUDA build "
            "(https://pytorch.org/get-started/locally/), or use --device cpu.",
        )
    with warnings.catch_warnings(record=True) as caught:  # torch gives the cause only as a warning.
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        cause = f" ({brief(str(caught[0].message), 160)})" if caught else ""
        raise Error(
            "no-device",
            f"torch, built for CUDA {torch.version.cuda}, can't use this NVIDIA driver{cause}: "
            "update the driver, or install a torch built for an older CUDA.",
        )
    if (cap := gpu.cap(gpu_memory)) is not None:
        torch.cuda.set_per_process_memory_fraction(cap / gpu.memory, gpu.number)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in matrix products, convolutions and RNNs, then put the switches back.

    From torch 2.9 the switches form a tree, and one that is unset reports its parent's value. Writing that
    value back would detach it from its parent. So parents are set first, and a child only if it still differs.
    """
    backends = torch.backends
    wanted: object
    if hasattr(backends.cudnn, "conv"):
        owners = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        name, wanted = "fp32_precision", "tf32" if allowed else "ieee"
    else:
        owners = [backends.cuda.matmul, backends.cudnn]
        name, wanted = "allow_tf32", allowed
    with ExitStack() as undo:
        for owner in owners:
            if (before := getattr(owner, name)) != wanted:
                undo.callback(setattr, owner, name, before)
                setattr(owner, name, wanted)
        yield
