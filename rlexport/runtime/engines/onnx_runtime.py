"""The ONNX Runtime engine."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array
from rlexport.formats.spec import WEIGHTS_FILE, Graph, GraphName, PolicySpec
from rlexport.runtime.cpus import usable_cpus
from rlexport.runtime.engines.base import Engine, RowCall
from rlexport.runtime.engines.gpus import Gpu, install_advice
from rlexport.runtime.engines.memory import is_out_of_memory, no_memory, run_splitting
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import TOLERANCE, probe_differences

if TYPE_CHECKING:
    from rlexport.runtime.engines.editing import Editor

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_CONV = b"\x22\x04Conv"  # A node's operator, as protobuf has it.
_CUDA = "CUDAExecutionProvider"
# The two builds share their files, so both must go first.
_INSTALL = install_advice(
    "pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)


class Session:
    """One graph. It is given bytes, never a path: ONNX Runtime would map the file, and follow its changes."""

    def __init__(
        self,
        model: bytes,
        weights: bytes,
        graph: Graph,
        threads: int,
        *,
        tuned: bool = True,
        cuda: dict[str, Any] | None = None,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Failures are raised; logging them too would say it twice.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not tuned:  # Saves a copy of the weights.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_external_initializers_from_files_in_memory(
            [WEIGHTS_FILE], [np.frombuffer(weights, np.uint8)], [len(weights)]
        )
        providers = [(_CUDA, cuda)] if cuda else ["CPUExecutionProvider"]
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=providers, enable_fallback=False
            )
        except Exception as error:  # Its exception classes share no base.
            if is_out_of_memory(error):
                raise no_memory(f"cuda:{cuda['device_id']}" if cuda else "cpu") from error
            message = f"ONNX Runtime can't load the graph: {error}"
            if type(error).__name__ == "NotImplemented":  # It has no kernel for that operator and type.
                raise Error("unsupported", message) from error
            raise Error("no-device" if cuda else "corrupt", message) from error
        if cuda and _CUDA not in self._session.get_providers():  # It only logs that, and takes the CPU.
            raise Error("no-device", f"onnxruntime-gpu can't load its CUDA and cuDNN libraries: {_INSTALL}")
        self._weights = weights  # The session may point into them.
        self._graph = graph
        self._inputs = [tensor.name for tensor in graph.inputs]
        self._outputs = [tensor.name for tensor in graph.outputs]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs: list[Array] = self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
        return outputs

    def row_call(self) -> RowCall:
        """Return a function for single rows.

        Binding fixed buffers once skips a third of a small network's time.
        """
        binding = self._session.io_binding()
        buffers: list[list[Any]] = []
        for tensors, bind in (
            (self._graph.inputs, binding.bind_input),
            (self._graph.outputs, binding.bind_output),
        ):
            buffers.append([np.zeros((1, *tensor.shape), tensor.dtype) for tensor in tensors])
            for tensor, buffer in zip(tensors, buffers[-1], strict=True):
                bind(tensor.name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        input_buffers, output_buffers = buffers
        run = self._session.run_with_iobinding
        rows = [(index, buffer[0, ...]) for index, buffer in enumerate(input_buffers)]

        def call(inputs: Sequence[Array]) -> Sequence[Array]:
            for index, row in rows:
                row[...] = inputs[index]
            run(binding)
            return output_buffers

        return call


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, options: EngineOptions, gpu: Gpu | None = None) -> None:
        self.device = gpu.device if gpu else "cpu"
        threads = int(options.threads or usable_cpus())
        cuda = _cuda_settings(gpu, options, len(bundle.graphs)) if gpu else None
        self._rows = threads * _rows_in_cache(bundle.policy)

        def start(graphs: Mapping[GraphName, bytes]) -> None:
            self._sessions = {
                name: Session(model, bundle.weights, bundle.policy.graphs[name], threads, cuda=cuda)
                for name, model in graphs.items()
            }

        graphs = bundle.graphs
        # Most policies have no convolution, and so load without importing onnx.
        if not gpu and any(_CONV in model for model in graphs.values()):
            from rlexport.runtime.engines.fourier import transform_convolutions

            graphs = _edited(graphs, bundle.weights, transform_convolutions)
        start(graphs)
        # An artifact that passes its probes as it was written must keep loading, whatever the rounding.
        if graphs != bundle.graphs and max(probe_differences(bundle, self).values()) > TOLERANCE / 4:
            start(graphs := bundle.graphs)
        if options.precision == "int8":
            from rlexport.runtime.engines.int8 import quantize_dense_layers

            if (quantized := _edited(graphs, bundle.weights, quantize_dense_layers)) != graphs:
                start(quantized)
                self.precision = "int8"

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        run, rows = self._sessions[graph].run, self._rows
        if self.device != "cpu":
            return run_splitting(run, inputs, self.device)
        if len(inputs[0]) <= rows:
            return run(inputs)
        parts = [run([array[at : at + rows] for array in inputs]) for at in range(0, len(inputs[0]), rows)]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def row_call(self, graph: GraphName) -> RowCall:
        # On a GPU, a bound input is uploaded when it is bound, and later changes to it would go unseen.
        return self._sessions[graph].row_call() if self.device == "cpu" else super().row_call(graph)


def _rows_in_cache(policy: PolicySpec) -> int:
    """Return how many rows a thread takes at once. More would push each layer's results out of the cache."""
    numbers = sum(math.prod(item.shape) for graph in policy.graphs.values() for item in graph.inputs)
    return min(max(2**21 // max(numbers, 1), 16), 256)


def _edited(
    graphs: dict[GraphName, bytes], weights: bytes, edit: "Callable[[Editor], None]"
) -> dict[GraphName, bytes]:
    from rlexport.runtime.engines.editing import Editor

    edited = dict(graphs)
    for name, model in graphs.items():
        edit(editor := Editor.decoded(model, weights))
        if editor.replaced:
            edited[name] = editor.encoded()
    return edited


def _cuda_settings(gpu: Gpu, options: EngineOptions, sessions: int) -> dict[str, Any]:
    if _CUDA not in onnxruntime.get_available_providers():
        raise Error("no-device", f"This onnxruntime is a CPU-only build: {_INSTALL}")
    with redirect_stdout(sys.stderr):  # It prints what it misses, and stdout may be carrying JSON.
        onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
    cap = gpu.cap(options.gpu_memory)
    return {
        "device_id": gpu.number,
        "use_tf32": 0,
        "arena_extend_strategy": "kSameAsRequested",
        # The default times every algorithm for each new batch size, with all the memory that it can get.
        "cudnn_conv_algo_search": "HEURISTIC",
        **({} if cap is None else {"gpu_mem_limit": cap // sessions}),
    }
