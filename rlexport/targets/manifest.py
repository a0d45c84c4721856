"""The JSON file that tells a program in any language how to call an exported policy, and how to test that."""

import json
import math
from collections.abc import Iterable
from typing import Any

from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.spaces import Array
from rlexport.formats.spec import PROBES_FILE, WEIGHTS_FILE, GraphName, Tensor, spec_to_json
from rlexport.runtime.probes import TOLERANCE

_FROM_SPEC = (
    "observation_space",
    "action_space",
    "distribution",
    "env_wrappers",
    "assumptions",
    "deviations",
    "folding",
    "after",
)


def encode_manifest(bundle: Bundle, **rest: object) -> bytes:
    """Return the manifest as JSON.

    `rest` is what the format adds: `graph_entry` for each graph that it holds.
    """
    entry = spec_to_json(bundle.spec)["policies"][bundle.policy_id]
    weights = decode_tensors(bundle.weights, WEIGHTS_FILE) if bundle.policy.state else {}
    state = [
        {"input": item.name, "output": f"next_{item.name}", "initial": _flat(weights[f"initial_{item.name}"])}
        for item in bundle.policy.state
    ]
    manifest = {
        "artifact": bundle.spec.id,
        "policy": bundle.policy_id,
        **{key: entry[key] for key in _FROM_SPEC if key in entry},
        "tolerance": TOLERANCE,
        "state": state,
        **rest,
    }
    # One field a line: people read the top, and an indent would give every pixel a line.
    lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in manifest.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def graph_entry(bundle: Bundle, name: GraphName) -> dict[str, Any]:
    graph, probes = bundle.policy.graphs[name], decode_tensors(bundle.probes, PROBES_FILE)
    tests = [
        {
            "inputs": {item.name: _flat(probes[f"input/{item.name}"][row]) for item in graph.inputs},
            "outputs": {item.name: _flat(probes[f"{name}/{item.name}"][row]) for item in graph.outputs},
        }
        for row in range(len(probes["act/dist_inputs"]))
    ]
    return {
        "graph": name,
        "inputs": _tensors(graph.inputs),
        "outputs": _tensors(graph.outputs),
        "tests": tests,
    }


def _tensors(tensors: Iterable[Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": item.name, "dtype": item.dtype, "shape": item.shape, "keys": item.keys} for item in tensors
    ]


def _flat(array: Array) -> list[float | str]:
    return [number if math.isfinite(number) else str(number) for number in array.ravel().tolist()]
