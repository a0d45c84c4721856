"""The calls that only a GPU can answer. The rest of the engine runs on any device."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from rlexport.formats.errors import Error, brief
from rlexport.runtime.engines.gpus import Gpu

# One for the process: TF32 is a global switch, and nothing may free memory while a graph is being captured.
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


class _Recorder:
    """Captures CUDA graphs into one pool of scratch memory, so they must run one at a time.

    Every policy on a GPU shares it. cuBLAS keeps one workspace for a stream, and torch may drop that with
    any graph captured there: only inside a pool that outlives them all does it stay safe for the others.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            work()  # Loading kernels and planning convolutions can't be captured.
            # The stream is entered twice, because torch.cuda.graph stays on it when a capture fails.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                work()
        return partial(self._replay, graph)

    def _replay(self, graph: Any) -> None:
        """A method, so that the recorder lives just as long as its graphs. Its pool ends with the last."""
        graph.replay()


_recorders: WeakValueDictionary[str, _Recorder] = WeakValueDictionary()


def recorder(device: str) -> _Recorder:
    with LOCK:
        return _recorders.get(device) or _recorders.setdefault(device, _Recorder(device))
