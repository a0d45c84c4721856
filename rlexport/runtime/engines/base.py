"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.options import EngineOptions as EngineOptions  # Pickles from 0.1.0 look for it here.

# Takes one row for each input, with no batch axis, and gives a batch of one for each output.
# Where it returns the same sequence again, that holds the same arrays, filled anew.
RowCall = Callable[[Sequence[Array]], Sequence[Array]]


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
        """Return a fast function for single rows, for one thread. Its outputs are valid until its next call."""
        return lambda inputs: self.run(graph, [np.asarray(array)[None] for array in inputs])
