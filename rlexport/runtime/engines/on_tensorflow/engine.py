"""The TensorFlow engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import tensorflow as tf

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.cpus import usable_cpus
from rlexport.runtime.engines.base import Engine
from rlexport.runtime.engines.gpus import Gpu, install_advice
from rlexport.runtime.engines.memory import run_splitting
from rlexport.runtime.engines.on_tensorflow.graph import eagerly, run_traced, trace
from rlexport.runtime.options import EngineOptions


class TensorFlowEngine(Engine):
    name = "tensorflow"

    def __init__(self, bundle: Bundle, options: EngineOptions, gpu: Gpu | None = None) -> None:
        self.device = gpu.device if gpu else "cpu"
        self._place = f"/GPU:{gpu.number}" if gpu else "/CPU:0"
        try:
            if options.threads or not tf.config.threading.get_intra_op_parallelism_threads():
                tf.config.threading.set_intra_op_parallelism_threads(int(options.threads or usable_cpus()))
        except RuntimeError:
            pass  # TensorFlow is running already, on the threads that the program chose.
        if gpu:
            _claim(gpu, options.gpu_memory)
        self._outputs = {
            name: [tensor.name for tensor in graph.outputs] for name, graph in bundle.policy.graphs.items()
        }
        self._variables: dict[str, Any] = {}
        with eagerly(), tf.device(self._place):
            self._functions = {
                name: trace(onnx.load_model_from_string(data), bundle.weights, self._variables)
                for name, data in bundle.graphs.items()
            }

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        return run_splitting(partial(self._run, graph), inputs, self.device)

    def _run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        with eagerly(), tf.device(self._place):
            return run_traced(self._functions[graph], inputs, self._outputs[graph])


def _claim(gpu: Gpu, gpu_memory: str | None) -> None:
    """Check that TensorFlow can use the GPU, and cap what it may take there."""
    install = install_advice("pip install 'tensorflow[and-cuda]'")
    if not tf.test.is_built_with_cuda():
        raise Error("no-device", f"TensorFlow {tf.__version__} is a CPU-only build: {install}")
    gpus = tf.config.list_physical_devices("GPU")
    if gpu.number >= len(gpus):
        raise Error(
            "no-device", f"TensorFlow can't load its CUDA libraries, or can't use {gpu.name}: {install}"
        )
    if tf.config.get_visible_devices("GPU")[: gpu.number + 1] != gpus[: gpu.number + 1]:
        # Its numbers would differ from the driver's, and it runs on the CPU what it can't place.
        raise Error(
            "no-device", f"This program hid GPUs from TensorFlow: use another engine for {gpu.device}."
        )
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if (cap := gpu.cap(gpu_memory)) is not None:
        limit = [tf.config.LogicalDeviceConfiguration(memory_limit=cap >> 20)]
        if tf.config.get_logical_device_configuration(gpus[gpu.number]) == limit:
            return
        try:
            tf.config.set_logical_device_configuration(gpus[gpu.number], limit)
        except (RuntimeError, ValueError) as error:
            raise Error(
                "no-device",
                "TensorFlow is set up already, and takes no cap now: load the policy before you use it.",
            ) from error
