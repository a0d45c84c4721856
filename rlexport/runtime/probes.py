"""Replaying the inputs and outputs that were recorded at conversion, to show that an engine agrees."""

import numpy as np

from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Array
from rlexport.formats.spec import PROBES_FILE
from rlexport.runtime.engines.base import Engine

TOLERANCE = 1e-4


def row_differences(found: Array, expected: Array) -> Array:
    """Each row's largest difference, relative to the larger of 1 and the size of that row's numbers.

    A sum's rounding error follows the size of its terms, which the row shows and one small result does not.
    """
    exact = expected.dtype.kind != "f"
    found, expected = (array.reshape(len(array), -1).astype(np.float64) for array in (found, expected))
    size = np.abs(expected)
    # Masked logits are huge or infinite, and must not excuse their neighbours.
    scale = np.maximum(size, np.where(size < 1e6, size, 0).max(axis=1, keepdims=True, initial=1))
    with np.errstate(invalid="ignore"):
        gaps = np.where(found == expected, 0, np.inf if exact else np.abs(found - expected) / scale)
    worst: Array = np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(axis=1)
    return worst


def probe_differences(bundle: Bundle, engine: Engine) -> dict[str, float]:
    """The largest difference in each output, by `graph/output`."""
    probes = decode_tensors(bundle.probes, PROBES_FILE)
    differences = {}
    for name, graph in bundle.policy.graphs.items():
        try:
            outputs = engine.run(name, [probes[f"input/{tensor.name}"] for tensor in graph.inputs])
            for tensor, output in zip(graph.outputs, outputs, strict=True):
                key = f"{name}/{tensor.name}"
                fits = (output.dtype, output.shape) == (tensor.dtype, (len(probes[key]), *tensor.shape))
                differences[key] = float(row_differences(output, probes[key]).max()) if fits else np.inf
        except Error:
            raise
        except Exception as error:  # Each engine has exceptions of its own.
            raise Error(
                "mismatch", f"{engine.name} on {engine.device} fails on {name}.onnx's probes: {error}"
            ) from error
    return differences


def replay_probes(bundle: Bundle, engine: Engine) -> None:
    output, worst = max(probe_differences(bundle, engine).items(), key=lambda item: item[1])
    if worst > TOLERANCE:
        raise Error(
            "mismatch",
            f"{engine.name} on {engine.device} does not give the answers recorded at conversion: {output} is "
            f"off by {worst:.2g}, and {TOLERANCE} is allowed. Use another engine or device.",
        )
