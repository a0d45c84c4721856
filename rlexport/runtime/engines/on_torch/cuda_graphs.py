"""Capturing torch's work as CUDA graphs, and replaying them.

This calls the driver instead of `torch.cuda.CUDAGraph`, which ties each capture to the process's random
generator and to its memory pool. In torch 2.11 no other thread can draw random numbers during such a capture,
and after one that fails, neither the generator nor the pool works again.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache, partial

import torch

from rlexport.runtime.engines.gpus import DRIVER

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
