"""The list of engines. It imports none of them, so that checking a name is quick."""

from typing import Literal, NamedTuple


class Registration(NamedTuple):
    module: str  # In this package. Importing it imports the framework.
    class_name: str  # An Engine that takes a bundle, the options, and a GPU or None.
    gpu_rank: int  # On a GPU, `auto` tries the lowest first.
    # What a new one does in a process forked from one that ran it. A pool for the whole process has lost its threads.
    after_fork: Literal["works", "one thread", "hangs"]


# On the CPU, `auto` tries them in this order. Each name is also that of the framework's package.
ENGINES = {
    "onnxruntime": Registration("onnx_runtime", "OnnxRuntimeEngine", gpu_rank=2, after_fork="works"),
    "torch": Registration("on_torch.engine", "TorchEngine", gpu_rank=1, after_fork="one thread"),
    "tensorflow": Registration("on_tensorflow.engine", "TensorFlowEngine", gpu_rank=3, after_fork="hangs"),
}
