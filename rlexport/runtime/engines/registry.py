"""The list of engines. It imports none of them, so that checking a name is quick."""

from typing import Literal, NamedTuple


class Registration(NamedTuple):
    module: str  # In this package. Importing it imports the framework.
    class_name: str  # An Engine that takes a bundle, the options, and a GPU or None.
    gpu_rank: int | None  # On a GPU, `auto` tries the lowest first. None if it has only the CPU.
    # What a new one does in a process forked from one that ran it. A pool for the whole process has lost its threads.
    after_fork: Literal["works", "one thread", "hangs"]
    precisions: tuple[str, ...] = ()  # Besides float32.


ENGINES = {
    "onnxruntime": Registration(
        "onnx_runtime", "OnnxRuntimeEngine", gpu_rank=2, after_fork="works", precisions=("int8",)
    ),
    "torch": Registration(
        "on_torch.engine",
        "TorchEngine",
        gpu_rank=1,
        after_fork="one thread",
        precisions=("tf32", "float16", "bfloat16"),
    ),
    "tensorflow": Registration("on_tensorflow.engine", "TensorFlowEngine", gpu_rank=3, after_fork="hangs"),
    "c": Registration("in_c.engine", "CEngine", gpu_rank=None, after_fork="works"),
}
# What runs without being named, in the order in which `auto` tries it on the CPU. Each is named after its package.
FRAMEWORKS = ("onnxruntime", "torch", "tensorflow")
