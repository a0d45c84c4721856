"""The torch engine."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import onnx
import torch
from torch import Tensor

from rlexport.errors import brief
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.spaces import Array
from rlexport.formats.spec import PROBES_FILE, GraphName
from rlexport.runtime.cpus import usable_cpus
from rlexport.runtime.engines.base import Engine, RowCall
from rlexport.runtime.engines.gpus import Gpu
from rlexport.runtime.engines.memory import run_splitting
from rlexport.runtime.engines.on_torch import cuda
from rlexport.runtime.engines.on_torch.cuda import stream_of
from rlexport.runtime.engines.on_torch.graph import Key, TorchGraph
from rlexport.runtime.engines.on_torch.operators import OPERATORS
from rlexport.runtime.engines.on_torch.staging import Bucket, Capture, run_chunked, run_once
from rlexport.runtime.engines.program import inferred_shapes, read_program
from rlexport.runtime.options import EngineOptions

BUCKET_SIZES = (1, 4, 16, 64, 256, 1024, 4096)
# How many numbers a bucket's run may compute. Past that, launching kernels is a small part of the time, so
# padding would cost more than a CUDA graph saves, and its buffers would only hold memory.
_BUCKET_NUMBERS = 2**23
_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, bundle: Bundle, options: EngineOptions, gpu: Gpu | None = None) -> None:
        self.device = gpu.device if gpu else "cpu"
        self.precision = "float32" if options.precision == "tf32" and not gpu else options.precision
        if gpu:
            cuda.claim(gpu, options.gpu_memory)
        threads = int(options.threads or min(torch.get_num_threads(), usable_cpus()))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._graphs: dict[GraphName, TorchGraph] = {}
        self._buckets: dict[GraphName, list[Bucket]] = {name: [] for name in bundle.graphs}
        shared: dict[Key, Tensor] = {}
        for name, data in bundle.graphs.items():
            program = read_program(onnx.load_model_from_string(data), bundle.weights, self.name, OPERATORS)
            with self._working():
                self._graphs[name] = TorchGraph(program, self.device, shared, _HALVES.get(self.precision))
        if gpu:
            self.capture_buckets(bundle, lambda work: stream_of(gpu.device).capture(work))

    def capture_buckets(self, bundle: Bundle, capture: Capture) -> None:
        """Capture each bucket size, smallest first, until one fails. Larger batches run operator by operator."""
        most_rows = max(1, _BUCKET_NUMBERS // _numbers_in_a_row(bundle))
        sizes = [size for size in BUCKET_SIZES if size <= most_rows]
        self.batch_sizes = (*sizes, sizes[-1] + 1)
        probes = decode_tensors(bundle.probes, PROBES_FILE)
        for size in sizes:
            for name, graph in self._graphs.items():
                example = [probes[f"input/{tensor.name}"] for tensor in bundle.policy.graphs[name].inputs]
                try:
                    with self._working():
                        self._buckets[name].append(Bucket(graph, size, example, self.device, capture))
                except RuntimeError as error:
                    logging.getLogger("rlexport").warning(
                        "No CUDA graph from batch size %d up, so those batches are slower: %s",
                        size,
                        brief(str(error), 200),
                    )
                    return

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        return run_splitting(partial(self._run, graph), inputs, self.device)

    def row_call(self, graph: GraphName) -> RowCall:
        if not self._buckets[graph]:
            return super().row_call(graph)
        run_row, finish = self._buckets[graph][0].run_row, self._graphs[graph].finish

        def call(inputs: Sequence[Array]) -> Sequence[Array]:
            with cuda.LOCK:
                return finish(run_row(inputs))

        return call

    def _run(self, name: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        graph, rows = self._graphs[name], len(inputs[0])
        for bucket in self._buckets[name]:
            if 0 < rows <= bucket.size:
                with cuda.LOCK:
                    return graph.finish(bucket.run(inputs))
        with self._working():
            if self.device == "cpu":
                return graph.finish(run_once(graph, inputs, self.device))
            return run_chunked(graph, inputs, self.device)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Shut out the torch modes that the calling program may be in, and on a GPU take its lock."""
        with torch.inference_mode(False), torch.autocast(self.device.partition(":")[0], enabled=False):
            if self.device == "cpu":
                yield
            else:
                with cuda.LOCK, torch.cuda.device(self.device), cuda.tf32(self.precision == "tf32"):
                    yield


def _numbers_in_a_row(bundle: Bundle) -> int:
    """Count the numbers that acting on one row computes, as far as ONNX can infer their shapes."""
    shapes = inferred_shapes(onnx.load_model_from_string(bundle.graphs["act"])).values()
    return max(1, sum(math.prod(size or 1 for size in shape) for shape in shapes if None in shape))
