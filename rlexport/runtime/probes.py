"""Replaying the inputs and outputs that were recorded at conversion, to show that an engine agrees."""

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, leaves
from rlexport.formats.spec import PROBES_FILE, GraphName

if TYPE_CHECKING:  # The engines' package imports this module.
    from rlexport.runtime.engines.base import Engine

TOLERANCE = 1e-4
# For a reduced precision. Past this, the network's numbers don't fit it.
REDUCED_TOLERANCE = 0.1


def row_differences(found: Array, expected: Array) -> Array:
    """Return each row's largest difference, relative to the larger of 1 and the size of that row's numbers.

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


def probe_differences(
    bundle: Bundle, engine: "Engine", graphs: Iterable[GraphName] | None = None, *, every_size: bool = True
) -> dict[str, float]:
    """Return the largest difference in each output, by `graph/output`."""
    probes = decode_tensors(bundle.probes, PROBES_FILE)
    batches = [probes]
    batches += [
        {key: array[np.arange(size) % len(array)] for key, array in probes.items()}
        for size in (engine.batch_sizes if every_size else ())
    ]
    differences: dict[str, float] = {}
    for name in graphs or bundle.policy.graphs:
        graph = bundle.policy.graphs[name]
        try:
            for batch in batches:
                outputs = engine.run(name, [batch[f"input/{tensor.name}"] for tensor in graph.inputs])
                for tensor, output in zip(graph.outputs, outputs, strict=True):
                    key = f"{name}/{tensor.name}"
                    fits = (output.dtype.name, output.shape) == (
                        tensor.dtype,
                        (len(batch[key]), *tensor.shape),
                    )
                    gap = float(row_differences(output, batch[key]).max()) if fits else np.inf
                    differences[key] = max(gap, differences.get(key, 0))
        except Error:
            raise
        except Exception as error:  # Each engine has exceptions of its own.
            raise Error(
                "mismatch", f"{engine.name} on {engine.device} fails on {name}.onnx's probes: {error}"
            ) from error
    return differences


def replay_probes(bundle: Bundle, engine: "Engine", graphs: Iterable[GraphName] | None = None) -> None:
    """Check a new engine on each of its paths, and report what a reduced precision costs."""
    differences = probe_differences(bundle, engine, graphs)
    _check(differences, engine)
    if engine.precision == "float32":
        return
    action = max(gap for key, gap in differences.items() if key.startswith("act/action"))
    logging.getLogger("rlexport").warning(
        "%s moves the probes' dist_inputs by up to %.2g, where float32 stays within %g, and %s.",
        engine.precision,
        differences["act/dist_inputs"],
        TOLERANCE,
        "changes an action" if action == np.inf else f"their actions by up to {action:.2g}",
    )


def report_changed_actions(bundle: Bundle, engine: "Engine", exact: "Engine") -> None:
    """Log how a reduced precision changes the actions for random observations. The probes are too few to tell."""
    from rlexport.formats.spaces.sampling import half_small

    policy, probes = bundle.policy, decode_tensors(bundle.probes, PROBES_FILE)
    graph, random = policy.graphs["act"], np.random.default_rng(0)
    spaces = {tensor_name("observation", path): leaf for path, leaf in leaves(policy.observation_space)}
    rows = min(max(2**20 // sum(math.prod(item.shape) for item in graph.inputs), 8), 256)
    inputs = [
        half_small(spaces[item.name], random, rows).astype(item.dtype)
        if item.name in spaces
        else np.take(probes[f"input/{item.name}"], range(rows), axis=0, mode="wrap")
        for item in graph.inputs
    ]
    try:
        outputs = zip(graph.outputs, engine.run("act", inputs), exact.run("act", inputs), strict=True)
    except Exception:  # A custom model may take only what its environment gives.
        return
    gaps = np.max(
        [row_differences(*pair) for item, *pair in outputs if item.name.startswith("action")], axis=0
    )
    moved = gaps[np.isfinite(gaps)].max(initial=0)
    logging.getLogger("rlexport").warning(
        "For %d random observations, %s changes %d choices%s. `rlexport eval --precision %s` shows its returns.",
        *(rows, engine.precision, np.isinf(gaps).sum()),
        f", and moves a continuous action by up to {moved:.2g}" if moved else "",
        engine.precision,
    )


def recheck_probes(bundle: Bundle, engine: "Engine") -> None:
    """Check that an engine which has passed before still works, as after an unexpected error."""
    _check(probe_differences(bundle, engine, every_size=False), engine)


def _check(differences: dict[str, float], engine: "Engine") -> None:
    if engine.precision == "float32":
        _require(differences, TOLERANCE, engine, "Use another engine or device.")
        return
    # Rounding may tip a close choice, and with it whatever remembers the choice. The network itself must hold.
    network = {key: gap for key, gap in differences.items() if key in ("act/dist_inputs", "value/value")}
    _require(network, REDUCED_TOLERANCE, engine, f"This policy can't run in {engine.precision}: use float32.")


def _require(differences: dict[str, float], tolerance: float, engine: "Engine", cure: str) -> None:
    output, worst = max(differences.items(), key=lambda item: item[1])
    if worst > tolerance:
        raise Error(
            "mismatch",
            f"{engine.name} on {engine.device} does not give the answers recorded at conversion: {output} is "
            f"off by {worst:.2g}, and {tolerance} is allowed. {cure}",
        )
