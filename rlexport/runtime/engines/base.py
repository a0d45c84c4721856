"""What every engine offers."""

import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.memory import read_cap

ENGINES = ("onnxruntime", "torch", "tensorflow")
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")

# Takes one row for each input, with no batch axis, and gives a batch of one for each output.
RowCall = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "auto"
    device: str = "cpu"
    threads: int | None = None
    precision: str = "float32"
    gpu_memory: str | None = None
    worker: int = 0  # Which of several processes this is, so that they spread over the GPUs.

    def __post_init__(self) -> None:
        for name, choices in (("engine", ("auto", *ENGINES)), ("precision", PRECISIONS)):
            if (value := getattr(self, name)) not in choices:
                raise Error("bad-argument", f"{name} must be one of {listing(choices)}, not {brief(value)}.")
        if not isinstance(self.device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise Error(
                "bad-argument",
                f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N' for GPU N, not {brief(self.device)}.",
            )
        threads: object = 1 if self.threads is None else self.threads
        if not isinstance(threads, numbers.Integral) or not 1 <= int(threads) <= 1024:
            raise Error(
                "bad-argument", f"threads must be a whole number from 1 to 1024, not {brief(threads)}."
            )
        if self.precision != "float32" and self.engine not in ("auto", "torch"):
            raise Error(
                "bad-argument",
                f"Only the torch engine offers {self.precision}; {self.engine} runs in float32.",
            )
        if self.gpu_memory is not None:
            read_cap(self.gpu_memory, total=1)


class Engine(ABC):
    """Runs one policy's graphs, from any thread. Inputs and outputs are in the spec's order."""

    name: str
    device: str
    precision = "float32"
    # One batch size for each separate path that the engine has. The probes check and warm them all.
    batch_sizes: tuple[int, ...] = ()

    @abstractmethod
    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run a batch. The outputs are the caller's to keep."""

    def row_call(self, graph: GraphName) -> RowCall:
        """A fast way to run single rows, for one thread. Its outputs are valid until its next call."""
        return lambda inputs: self.run(graph, [np.asarray(array)[None] for array in inputs])
