"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName

# Takes one row for each input, with no batch axis, and gives a batch of one for each output.
RowCall = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "auto"
    device: str = "cpu"
    threads: int | None = None
    precision: str = "float32"
    gpu_memory: str | None = None


class Engine(ABC):
    """Runs one policy's graphs, from any thread. Inputs and outputs are in the spec's order."""

    name: str
    device: str

    @abstractmethod
    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        """Run a batch. The outputs are the caller's to keep."""

    def row_call(self, graph: GraphName) -> RowCall:
        """A fast way to run single rows, for one thread. Its outputs are valid until its next call."""
        return lambda inputs: self.run(graph, [np.asarray(array)[None] for array in inputs])
