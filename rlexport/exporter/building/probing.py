"""Recording the probes that every engine must reproduce."""

from pathlib import Path

import numpy as np

from rlexport.formats.errors import Error
from rlexport.formats.graph_check import check_graph
from rlexport.formats.names import tensor_name
from rlexport.formats.samples import sample_leaf
from rlexport.formats.spaces import Array, leaves
from rlexport.formats.spec import WEIGHTS_FILE, PolicySpec
from rlexport.runtime.engines.onnx_runtime import Session
from rlexport.runtime.probes import TOLERANCE, row_differences

_CANDIDATES = 12
_KEPT = 3
_NUDGE = 2.0**-21


def record_probes(folder: Path, policy: PolicySpec) -> dict[str, Array]:
    """Keep rows that a few roundings don't move: a near tie would fail on another processor for nothing."""
    random = np.random.default_rng(0)
    inputs = _draw_inputs(policy, random)
    nudges = {name: random.choice([-_NUDGE, _NUDGE], array.shape) for name, array in inputs.items()}
    variants = [
        inputs,
        *({name: _nudged(inputs[name], sign * nudges[name]) for name in inputs} for sign in (1, -1)),
    ]
    probes = {f"input/{name}": array for name, array in inputs.items()}
    unsteadiness = np.full(_CANDIDATES, TOLERANCE / 10)
    weights = (folder / WEIGHTS_FILE).read_bytes()
    for name, graph in policy.graphs.items():
        model = (folder / f"{name}.onnx").read_bytes()
        check_graph(model, len(weights), f"The {name} graph")
        session = Session(model, weights, graph, threads=1, tuned=False)
        exact, *nudged = (
            session.run([variant[tensor.name] for tensor in graph.inputs]) for variant in variants
        )
        del session  # One copy of the weights at a time.
        for at, tensor in enumerate(graph.outputs):
            probes[f"{name}/{tensor.name}"] = exact[at]
            for outputs in nudged:
                unsteadiness = np.maximum(unsteadiness, row_differences(outputs[at], exact[at]))
    if np.isnan(probes["act/dist_inputs"]).any(axis=1).all():
        raise Error(
            "not-finite", "The network gives NaN for every observation tried. Convert an earlier checkpoint."
        )
    kept = np.argsort(unsteadiness, kind="stable")[:_KEPT]
    return {name: array[kept] for name, array in probes.items()}


def _draw_inputs(policy: PolicySpec, random: np.random.Generator) -> dict[str, Array]:
    spaces = {tensor_name("observation", path): leaf for path, leaf in leaves(policy.observation_space)}
    tensors = {tensor.name: tensor for graph in policy.graphs.values() for tensor in graph.inputs}
    inputs = {}
    for name, tensor in tensors.items():
        if name in spaces:
            drawn = sample_leaf(spaces[name], random, _CANDIDATES)
            if drawn.dtype.kind == "f":  # Smaller rows too, in case wide bounds swamp the network.
                drawn[_CANDIDATES // 2 :] /= max(1, np.abs(drawn).max())
        else:
            low, high = (0.01, 0.99) if name == "noise" else (-0.5, 0.5)
            drawn = random.uniform(low, high, (_CANDIDATES, *tensor.shape)).astype(tensor.dtype)
        inputs[name] = drawn
    return inputs


def _nudged(array: Array, nudge: Array) -> Array:
    return (array * (1 + nudge)).astype(array.dtype) if array.dtype.kind == "f" else array
