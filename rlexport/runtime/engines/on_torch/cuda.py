"""torch on CUDA: whether it works, its memory cap, its TF32 switches, and capturing its work as CUDA graphs.

Capturing calls the driver instead of `torch.cuda.CUDAGraph`, which ties each capture to the process's random
generator and to its memory pool. In torch 2.11 no other thread can draw random numbers during such a capture,
and after one that fails, neither the generator nor the pool works again.
"""

import ctypes
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch

from rlexport.errors import Error, brief
from rlexport.runtime.engines.gpus import DRIVER, Gpu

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


_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: the calling program may allocate and free meanwhile.


class Stream:
    """The stream on which one GPU's graphs are captured and replayed. Hold `cuda.LOCK` to use it.

    It lasts as long as the process, as does the pool of scratch memory that all its graphs share: torch never
    frees the workspace that cuBLAS takes for each stream, so a stream for each policy would leak. It is not
    one of torch's streams, which the calling program may be handed too.
    """

    def __init__(self, device: str) -> None:
        self._device, self._driver, self._handle = device, ctypes.CDLL(DRIVER), ctypes.c_void_p()
        self._context = ctypes.c_void_p()
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()  # Makes the GPU's context this thread's.
            self._check(self._driver.cuCtxGetCurrent(ctypes.byref(self._context)))
            self._pool = torch.cuda.MemPool()
            self._check(self._driver.cuStreamCreate(ctypes.byref(self._handle), _NON_BLOCKING))
        self._stream = torch.cuda.ExternalStream(self._handle.value, device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats `work` on the same memory, and waits for it to end."""
        driver, stream, check = self._driver, self._handle, self._check
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        torch.cuda.current_stream(self._device).synchronize()  # The weights are uploaded on that one.
        with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._pool, self._device):
            work()  # Loading kernels and planning convolutions can't be captured.
            self._stream.synchronize()
            check(driver.cuStreamBeginCapture_v2(stream, _RELAXED))
            try:
                try:
                    work()
                finally:
                    ended = driver.cuStreamEndCapture(stream, ctypes.byref(graph))
                check(ended)
                check(
                    driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong())
                )
            finally:
                if graph:
                    driver.cuGraphDestroy(graph)
        replay = partial(self._replay, executable)
        weakref.finalize(replay, driver.cuGraphExecDestroy, executable).atexit = False
        return replay

    def _replay(self, executable: ctypes.c_void_p) -> None:
        driver = self._driver
        self._check(driver.cuCtxPushCurrent_v2(self._context))  # This thread may never have used the GPU.
        try:
            self._check(
                driver.cuGraphLaunch(executable, self._handle) or driver.cuStreamSynchronize(self._handle)
            )
        finally:
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _check(self, result: int) -> None:
        if result:
            text = ctypes.c_char_p(b"unknown")
            self._driver.cuGetErrorString(result, ctypes.byref(text))
            raise RuntimeError(f"CUDA error {result}: {(text.value or b'unknown').decode()}")


@cache
def stream_of(device: str) -> Stream:
    """Return the GPU's one stream. Hold `cuda.LOCK`."""
    return Stream(device)
