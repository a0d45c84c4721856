"""Getting batches to a device and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.on_torch.graph import Memo, TorchGraph

# Takes work on the device that has just run once, and gives a quicker way to repeat it.
Recorder = Callable[[Callable[[], None]], Callable[[], None]]

_ALIGNMENT = 256  # As CUDA's own allocations, which its fastest kernels count on.
_PIECE_BYTES = 2**23


class _Parcel:
    """Several arrays in one buffer on the host and one on the device, so that one copy moves them all."""

    def __init__(self, forms: Sequence[tuple[Sequence[int], Any]], device: str) -> None:
        starts = [0]
        for shape, dtype in forms:
            starts.append(starts[-1] + math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT)
        self.host = _host_buffer((starts[-1],), torch.uint8, device)
        self.device = torch.empty(starts[-1], dtype=torch.uint8, device=device)
        on_host, self.tensors = (
            [
                buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
                for start, (shape, dtype) in zip(starts, forms, strict=False)
            ]
            for buffer in (self.host, self.device)
        )
        self.arrays = [tensor.numpy() for tensor in on_host]


class Bucket:
    """A graph at one batch size, on fixed buffers, as a CUDA graph needs. Smaller batches are padded."""

    def __init__(
        self, graph: TorchGraph, size: int, example: Sequence[Array], device: str, record: Recorder
    ) -> None:
        self.size = size
        self._in = _Parcel([((size, *array.shape[1:]), _dtype(array)) for array in example], device)
        self._upload([array[:size] for array in example])
        memo: Memo = {}
        sources = self._in.tensors
        self._out = _Parcel([(tensor.shape, tensor.dtype) for tensor in graph(sources, memo)], device)
        targets = self._out.tensors

        def work() -> None:
            for target, tensor in zip(targets, graph(sources, memo), strict=True):
                target.copy_(tensor)

        self._work = work  # A recording holds only the addresses of the tensors that this keeps alive.
        self._replay = record(work)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self._upload(inputs)
        self._replay()
        self._out.host.copy_(self._out.device)  # Waits for the device.
        rows = len(inputs[0])
        return [array[:rows].copy() for array in self._out.arrays]

    def _upload(self, inputs: Sequence[Array]) -> None:
        rows = len(inputs[0])
        for buffer, array in zip(self._in.arrays, inputs, strict=True):
            buffer[:rows] = array
            if rows < self.size:  # With a real row: zeros, or an earlier batch's, could be out of range.
                buffer[rows:] = array[0]
        self._in.device.copy_(self._in.host, non_blocking=True)


def run_once(graph: TorchGraph, inputs: Sequence[Array], device: str) -> list[Array]:
    """Run a batch of any size, operator by operator."""
    outputs = graph([_upload(array, device) for array in inputs], {})
    # Always a copy: on the CPU an output may be an input or a weight.
    return [tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy() for tensor in outputs]


def _upload(array: Array, device: str) -> Tensor:
    """In its own type, and in pieces: the GPU fetches one while the next is being pinned."""
    if device == "cpu":
        return torch.from_numpy(np.array(array, order="C"))
    tensor = torch.empty(array.shape, dtype=_dtype(array), device=device)
    step = max(1, _PIECE_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), step):
        piece = array[start : start + step]
        pinned = _host_buffer(
            piece.shape, tensor.dtype, device
        )  # torch reuses it only once the copy is done.
        pinned.numpy()[...] = piece
        tensor[start : start + step].copy_(pinned, non_blocking=True)
    return tensor


def _host_buffer(shape: Sequence[int], dtype: Any, device: str) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.startswith("cuda"))


def _dtype(array: Array) -> Any:
    return getattr(torch, array.dtype.name)
