"""Getting batches to a device and back."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexport.formats.spaces import Array
from rlexport.runtime.engines.on_torch.graph import Memo, TorchGraph

# Takes work on the device, and gives a quicker way to repeat it that also waits for it to end.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

_ALIGNMENT = 256  # As CUDA's own allocations, which its fastest kernels count on.
_CHUNK_BYTES = 2**25


class Bucket:
    """A graph at one batch size, on fixed buffers, as a CUDA graph needs. Smaller batches are padded.

    All inputs lie in one buffer of pinned memory and all outputs in another. The GPU reads and writes those
    itself, so a batch takes one launch.
    """

    def __init__(
        self, graph: TorchGraph, size: int, example: Sequence[Array], device: str, capture: Capture
    ) -> None:
        self.size = size
        forms = [((size, *array.shape[1:]), _dtype(array)) for array in example]
        lengths = [math.ceil(size * array[:1].nbytes / _ALIGNMENT) * _ALIGNMENT for array in example]
        host_in = _host_buffer((sum(lengths),), torch.uint8, device)
        self.inputs = [tensor.numpy() for tensor in _views(host_in, forms, lengths)]
        self._fill([array[:size] for array in example])
        mapped_in = _mapped(host_in, device)
        uploaded = mapped_in.clone()
        sources = _views(uploaded, forms, lengths)

        memo: Memo = {}
        outputs = graph(sources, memo)
        # Widest type first, so that each output starts on a multiple of its own width.
        order = sorted(range(len(outputs)), key=lambda at: -outputs[at].itemsize)
        host_out = _host_buffer((sum(tensor.nbytes for tensor in outputs),), torch.uint8, device)
        packed = [outputs[at] for at in order]
        views = _views(host_out, [(one.shape, one.dtype) for one in packed], [one.nbytes for one in packed])
        self.outputs = [views[order.index(at)].numpy() for at in range(len(outputs))]
        mapped_out = _mapped(host_out, device)

        def work() -> None:
            # A kernel instead of `copy_`, so that the captured graph holds kernels only.
            torch.bitwise_or(mapped_in.view(torch.int64), 0, out=uploaded.view(torch.int64))
            outputs = graph(sources, memo)
            torch.cat([_bytes(outputs[at]) for at in order], out=mapped_out)

        self._work = work  # A CUDA graph holds only the addresses of the tensors that this keeps alive.
        self.replay = capture(work)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self._fill(inputs)
        self.replay()
        rows = len(inputs[0])
        return [array[:rows].copy() for array in self.outputs]

    def run_row(self, inputs: Sequence[Array]) -> list[Array]:
        """Run one row that has no batch axis. For the bucket of size 1."""
        for buffer, array in zip(self.inputs, inputs, strict=True):
            buffer[0] = array
        self.replay()
        return [array.copy() for array in self.outputs]

    def _fill(self, inputs: Sequence[Array]) -> None:
        rows = len(inputs[0])
        for buffer, array in zip(self.inputs, inputs, strict=True):
            buffer[:rows] = array
            if rows < self.size:  # With a real row: zeros, or an earlier batch's, could be out of range.
                buffer[rows:] = array[0]


def run_once(graph: TorchGraph, inputs: Sequence[Array], device: str) -> list[Array]:
    """Run a batch of any size, operator by operator."""
    if device == "cpu":
        outputs = graph([torch.from_numpy(np.array(array, order="C")) for array in inputs], {})
        # Always a copy, since an output may be an input or a weight.
        return [tensor.clone(memory_format=torch.contiguous_format).numpy() for tensor in outputs]
    staged = [_staged(array, device) for array in inputs]
    downloads = _launch(graph, staged, device)
    torch.cuda.current_stream(device).synchronize()
    return [tensor.numpy() for tensor in downloads]


def run_chunked(graph: TorchGraph, inputs: Sequence[Array], device: str) -> list[Array]:
    """Run a large batch on a GPU in chunks, so that it works on one while the host pins the next."""
    step = max(1, _CHUNK_BYTES // max(1, sum(array[:1].nbytes for array in inputs)))
    if len(inputs[0]) <= step:
        return graph.finish(run_once(graph, inputs, device))
    stream, chunks = torch.cuda.current_stream(device), []
    for start in range(0, len(inputs[0]), step):
        staged = [_staged(array[start : start + step], device) for array in inputs]
        stream.synchronize()  # Or the host would run ahead, and pin the whole batch.
        chunks.append(_launch(graph, staged, device))
    stream.synchronize()
    finished = [graph.finish([tensor.numpy() for tensor in chunk]) for chunk in chunks]
    return [np.concatenate(column) for column in zip(*finished, strict=True)]


def _launch(graph: TorchGraph, staged: Sequence[Tensor], device: str) -> list[Tensor]:
    """Queue the uploads, the graph and the downloads. The results are valid once the stream has ended."""
    outputs = graph([tensor.to(device, non_blocking=True) for tensor in staged], {})
    return [
        _host_buffer(tensor.shape, tensor.dtype, device).copy_(tensor, non_blocking=True)
        for tensor in outputs
    ]


def _staged(array: Array, device: str) -> Tensor:
    """Copy an array to pinned memory in its own type. torch does that on several threads."""
    source = torch.from_numpy(np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"]))
    return _host_buffer(source.shape, source.dtype, device).copy_(source)


def _host_buffer(shape: Sequence[int], dtype: Any, device: str) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.startswith("cuda"))


def _mapped(host: Tensor, device: str) -> Tensor:
    """Return pinned bytes as a tensor on the device, which shares their addresses with the host."""
    if device == "cpu":
        return host
    interface = {"shape": (len(host),), "typestr": "|u1", "data": (host.data_ptr(), False), "version": 2}
    mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, host=host), device=device)
    if mapped.data_ptr() != host.data_ptr():
        raise RuntimeError(f"{device} can't address pinned memory.")
    return mapped


def _views(
    buffer: Tensor, forms: Sequence[tuple[Sequence[int], Any]], lengths: Sequence[int]
) -> list[Tensor]:
    """Cut a buffer of bytes into tensors of these shapes and types, each with `lengths` bytes of room."""
    return [
        buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        for start, (shape, dtype) in zip(accumulate(lengths, initial=0), forms, strict=False)
    ]


def _bytes(tensor: Tensor) -> Tensor:
    # Not `view(-1)`, which keeps the arbitrary stride of a tensor with one element.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _dtype(array: Array) -> Any:
    return getattr(torch, array.dtype.name)
