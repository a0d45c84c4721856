"""Running nodes on ONNX Runtime, to draw a traced model's inputs and to check its trace against the live model."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import msgspec
import numpy as np

from rlexport.errors import Error
from rlexport.exporter.graph.lowering import GraphPlan, collect_weights, encode_graph, in_order
from rlexport.exporter.graph.nodes import Node, apply
from rlexport.exporter.graph.passes import does_not_run
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Space, leaves
from rlexport.formats.spaces.sampling import uniform, varied
from rlexport.formats.spec import Graph, Tensor
from rlexport.isolation.guest.tracing.messages import RecordedStep
from rlexport.isolation.guest.tracing.nests import Path
from rlexport.runtime.engines.onnx_runtime import Session
from rlexport.runtime.probes import TOLERANCE, row_differences

Key = TypeVar("Key")


class NodeRunner(Generic[Key]):
    def __init__(self, outputs: Mapping[Key, Node]) -> None:
        named = {f"result.{at}": apply("Identity", node) for at, node in enumerate(outputs.values())}
        nodes = in_order(named.values(), {})
        self.inputs = list({node.name: node for node in nodes if node.op == "input"}.values())
        self._keys = list(outputs)
        interface = Graph(
            tuple(_tensor(node.name, node) for node in self.inputs),
            tuple(_tensor(*item) for item in named.items()),
        )
        plan = GraphPlan(nodes, named, {}, interface)
        weights, offsets = bytearray(8), {}
        for name, array in collect_weights([plan]).items():
            offsets[name] = len(weights)
            weights += array.tobytes() + bytes(-array.nbytes % 8)
        self._session = Session(encode_graph("check", plan, offsets), bytes(weights), interface, threads=1)

    def run(self, feed: Mapping[str, Array]) -> dict[Key, Array]:
        """Return the outputs for inputs that are given by name."""
        return dict(
            zip(self._keys, self._session.run([feed[node.name] for node in self.inputs]), strict=True)
        )


def _tensor(name: str, node: Node) -> Tensor:
    return msgspec.convert({"name": name, "dtype": node.dtype, "shape": list(map(int, node.shape))}, Tensor)


_MOST_ROWS, _FEWEST_ROWS = 96, 24
_MOST_NUMBERS = 2**21


def draw_samples(inputs: Mapping[Path, Node], observations: Space, actions: Space) -> dict[Path, Array]:
    random = np.random.default_rng(0)
    numbers = sum(node.size for node in inputs.values())
    rows = int(np.clip(_MOST_NUMBERS // numbers, _FEWEST_ROWS, _MOST_ROWS))
    spaces = {tensor_name("observation", path): leaf for path, leaf in leaves(observations)}
    runner = NodeRunner(inputs)
    feed = {}
    for node in runner.inputs:
        if node.name in spaces:
            feed[node.name] = varied(spaces[node.name], random, rows)
        elif node.name == "state.previous_actions":
            drawn = [uniform(leaf, random, rows).reshape(rows, -1) for _, leaf in leaves(actions, sort=True)]
            feed[node.name] = np.resize(np.concatenate(drawn, axis=1), (rows, *node.shape)).astype(node.dtype)
        else:
            feed[node.name] = random.normal(size=(rows, *node.shape)).astype(node.dtype)
    samples = runner.run(feed)
    for path, node in inputs.items():
        # What a filter makes of arbitrary observations may be far from all that the model ever saw.
        if any(item.layer and item.layer.kind == "filter" for item in in_order([node], {})):
            samples[path][::2] = random.normal(size=samples[path][::2].shape)
    return samples


def check_trace(
    outputs: dict[Path, Node],
    inputs: dict[Path, Node],
    episodes: list[list[RecordedStep]],
    feed: Callable[[list[int]], dict[Path, Array]],
) -> None:
    """Refuse a trace that does not give the live model's answers.

    The graph carries its own state forward, so that small errors can add up as they would in use.
    """

    def run(given: Mapping[Path, Array]) -> dict[Path, Array]:
        try:
            return runner.run({node.name: given[path] for path, node in inputs.items()})
        except Exception as error:  # ONNX Runtime's exception classes share no base.
            raise does_not_run(error) from error

    try:
        runner = NodeRunner(outputs)
    except Error as error:
        raise does_not_run(error) from error
    alone = {steps[0].rows[0]: steps[0].outputs for steps in episodes if len(steps[0].rows) == 1}
    for steps in episodes:
        state: dict[Path, Array] = {}
        for number, step in enumerate(steps, 1):
            found, size = run(feed(step.rows) | state), len(step.rows)
            if fault := _difference(found, step.outputs, size):
                raise Error(
                    "unsupported",
                    f"The trace does not answer as the model does: {fault}, on step {number} with a batch of {size}. "
                    "The model's Python code depends on its data or on the batch size, and a trace keeps only one "
                    "outcome. Write that part with tensor operations, such as `where`.",
                )
            state = {path: array for path, array in found.items() if path in inputs}
        rows = steps[0].rows
        singly = {path: np.stack([alone[row][path] for row in rows]) for path in outputs}
        if fault := _difference(singly, steps[0].outputs, len(rows)):
            raise Error(
                "unsupported",
                f"The model's answer to one observation depends on the others in its batch: {fault}. "
                "A server batches unrelated requests, so each row must stand alone.",
            )


def _difference(found: Mapping[Path, Array], expected: Mapping[Path, Array], rows: int) -> str | None:
    for path, ours in found.items():
        name, theirs = ".".join(map(str, path)), expected[path]
        if ours.size != theirs.size or len(ours) != rows:
            return f"{name} has {ours.size} numbers in place of {theirs.size}"
        ours, theirs = ours.reshape(rows, -1), theirs.reshape(rows, -1)
        # A sample may be one that the environment never gives, such as a mask with nothing allowed.
        ours, theirs = (np.where(np.isnan(theirs), 0, array) for array in (ours, theirs))
        if (worst := row_differences(ours, theirs).max()) > TOLERANCE:
            return f"{name} is off by {worst:.2g}"
    return None
