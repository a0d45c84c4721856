"""The `c` engine: the code that `export --to c` writes, compiled for this processor."""

import ctypes
import math
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.base import Engine, RowCall
from rlexport.runtime.engines.gpus import Gpu
from rlexport.runtime.engines.in_c.compiler import compile_c, find_compiler
from rlexport.runtime.engines.in_c.source import Signature, Source, policy_source
from rlexport.runtime.engines.in_c.syntax import DTYPES, TYPES
from rlexport.runtime.options import EngineOptions


class Library:
    """A compiled source. Each graph has a function that runs it on each row of a batch in turn."""

    def __init__(self, source: Source) -> None:
        self.signatures = source.signatures
        with tempfile.TemporaryDirectory(prefix="rlexport-", ignore_cleanup_errors=True) as folder:
            code, binary = Path(folder, "policy.c"), Path(folder, "policy.so")
            code.write_text("\n".join([source.text(), *map(_rows_function, self.signatures.values())]))
            compile_c(binary, "-shared", "-fPIC", code)
            try:
                self._library = ctypes.CDLL(str(binary))
            except OSError as error:
                raise Error(
                    "unsupported",
                    f"The compiled policy can't be loaded: {error}. Set TMPDIR to a folder that allows programs.",
                ) from error
        if os.name == "posix":  # ctypes never unloads a library, and a server goes through many versions.
            weakref.finalize(
                self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)
            ).atexit = False

    def row_call(self, graph: str) -> RowCall:
        """Return a function for one row, on buffers of its own."""
        signature = self.signatures[graph]
        buffers = [np.zeros(tensor.shape, tensor.dtype) for tensor in signature.inputs]
        outputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in signature.outputs]
        run, table = self._bind(signature, 1, [*buffers, *outputs])
        numbered = list(enumerate(buffers))

        def call(inputs: Sequence[Array]) -> Sequence[Array]:
            for index, buffer in numbered:
                buffer[...] = inputs[index]
            if run(table):
                raise _bad_input()
            return outputs

        return call

    def run(self, graph: str, inputs: Sequence[Array]) -> Sequence[Array]:
        signature, rows = self.signatures[graph], len(inputs[0])
        # Where a shape differs, reshaping fails. C would read past the end.
        arrays = [
            np.require(array, tensor.dtype, ["C", "ALIGNED"]).reshape(rows, *tensor.shape[1:])
            for array, tensor in zip(inputs, signature.inputs, strict=True)
        ]
        outputs = [np.empty((rows, *tensor.shape[1:]), tensor.dtype) for tensor in signature.outputs]
        run, table = self._bind(signature, rows, [*arrays, *outputs])
        if run(table):
            raise _bad_input()
        return outputs

    def _bind(self, signature: Signature, rows: int, arrays: list[Array]) -> tuple[Any, Any]:
        """Return the function and its argument, which keeps alive all that it points to."""
        arrays = arrays + [np.empty(size, DTYPES[kind]) for kind, size in signature.workspace.items()]
        table: Any = (ctypes.c_size_t * (1 + len(arrays)))(rows, *(array.ctypes.data for array in arrays))
        table.owners = self, arrays
        return getattr(self._library, f"{signature.name}_rows"), table


def _rows_function(signature: Signature) -> str:
    """Its argument is the count of rows, followed by a pointer for each of the graph's parameters."""
    parts = [(TYPES[item.dtype], math.prod(item.shape)) for item in (*signature.inputs, *signature.outputs)]
    parts += [(kind, 0) for kind in signature.workspace]
    arguments = ", ".join(f"({kind} *)table[{at}] + row * {size}" for at, (kind, size) in enumerate(parts, 1))
    return f"""\
int {signature.name}_rows(const uintptr_t *table)
{{
    int status = 0;
    for (uintptr_t row = 0; row < table[0] && !status; row++)
        status = {signature.name}({arguments});
    return status;
}}
"""


def _bad_input() -> Error:
    return Error(
        "bad-observation",
        "For this input the network looks up an index that is out of range, or divides a whole number by zero.",
    )


class CEngine(Engine):
    name, device = "c", "cpu"

    def __init__(self, bundle: Bundle, options: EngineOptions, gpu: Gpu | None = None) -> None:
        find_compiler()
        self._library = Library(policy_source(bundle))

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._library.run(graph, inputs)

    def row_call(self, graph: GraphName) -> RowCall:
        return self._library.row_call(graph)
