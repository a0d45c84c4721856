"""The calls that only a card can answer. The rest of the engine runs on any device."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from rlexport.formats.errors import Error, brief
from rlexport.runtime.engines.cards import Card

# One for the process: TF32 is a global switch, and nothing may free memory while a graph is being captured.
LOCK = threading.RLock()


def claim(card: Card, gpu_memory: str | None) -> None:
    """Check that torch can use the card, and cap what it may take there."""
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
    if (cap := card.cap(gpu_memory)) is not None:
        torch.cuda.set_per_process_memory_fraction(cap / card.memory, card.number)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """torch allows it in convolutions by default. The program's own choice is put back afterwards."""
    backends = torch.backends
    wanted: object
    if hasattr(backends.cudnn, "conv"):  # From torch 2.9.
        owners = backends.cuda.matmul, backends.cudnn.conv
        name, wanted = "fp32_precision", "tf32" if allowed else "ieee"
    else:
        owners = backends.cuda.matmul, backends.cudnn
        name, wanted = "allow_tf32", allowed
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, wanted)
        yield
    finally:
        for owner, old in zip(owners, before, strict=True):
            setattr(owner, name, old)


class GraphRecorder:
    """Captures CUDA graphs that share their scratch memory, and so must run one at a time."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        stream, graph = _capture_stream(self._device), torch.cuda.CUDAGraph()
        # Entered here too, because torch.cuda.graph stays on its stream when a capture fails.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            torch.cuda.synchronize()
            for _ in range(2):  # cuBLAS and cuDNN set themselves up for each stream, which can't be captured.
                work()
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                work()
        replay: Callable[[], None] = graph.replay
        return replay


@cache
def _capture_stream(device: str) -> Any:
    """One for each card, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
