"""Running nodes on ONNX Runtime, to draw a traced model's inputs and to check its trace against the live model."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import onnx_ir as ir

from rlexport.errors import Error, brief
from rlexport.exporter.graph.lowering import GraphPlan, collect_weights, encode_graph, in_order
from rlexport.exporter.graph.nodes import Node, apply
from rlexport.exporter.graph.passes import does_not_run, user_lines
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Space, leaves
from rlexport.formats.spaces.sampling import uniform, varied
from rlexport.formats.spec import Graph, Tensor
from rlexport.isolation.guest.tracing.messages import RecordedStep, TraceResult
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
            leaf = spaces[node.name]
            own = leaf.dtype if isinstance(leaf, Box) else node.dtype  # A float16 has fewer digits.
            feed[node.name] = varied(leaf, random, rows).astype(own).astype(node.dtype)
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


# What nearly every network is made of, and so is no suspect when a trace is wrong.
_COMMON_OPERATORS = frozenset(
    """
    Add Concat Conv Flatten Gemm Identity MatMul Mul Relu Reshape Shape Sigmoid Squeeze Sub Tanh Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_SHOWN_NUMBERS, _SHOWN_MEMBERS, _SHOWN_LINES = 8, 4, 5
_TRACED_ROWS = 3  # The batch that the guest traces with.
_BATCH_ADVICE = "Take the batch size from x.shape[0] or use -1, and don't branch or loop on it."


class _Fault(NamedTuple):
    text: str
    row: int  # In the batch.


def check_trace(
    outputs: dict[Path, Node],
    inputs: dict[Path, Node],
    result: TraceResult,
    feed: Callable[[list[int]], dict[Path, Array]],
    graph: ir.Graph,
) -> None:
    """Refuse a trace that does not give the live model's answers, with the observation and the likeliest cause.

    The graph carries its own state forward, so that small errors can add up as they would in use.
    `graph` is what `outputs` were made from. It knows the lines of the user's code.
    """

    def run(given: Mapping[Path, Array]) -> dict[Path, Array]:
        try:
            return runner.run({node.name: given[path] for path, node in inputs.items()})
        except Exception as error:  # ONNX Runtime's exception classes share no base.
            raise does_not_run(error) from error

    def batch_fault(step: RecordedStep) -> _Fault | None:
        """Compare the live model's answers in a batch with those that it gave to each row alone."""
        singly = {path: np.stack([alone[row][path] for row in step.rows]) for path in outputs}
        return _difference(singly, step.outputs, len(step.rows))

    def cause(row: int, number: int) -> str:
        if row in result.tied_rows:
            return _ties(graph)
        if number > 1:
            return (
                f"Its first step is right, so rounding errors may grow in its state. Otherwise: {other_cause}"
            )
        if any(batch_fault(steps[0]) for steps in episodes):
            return f"The model's Python code depends on the batch size, and a trace keeps one outcome. {_BATCH_ADVICE}"
        for size in (1, _TRACED_ROWS):
            found = {path: array[:1] for path, array in run(feed([row] * size)).items()}
            if not _difference(found, alone[row], 1):
                return f"It is right in a batch of {size}, so it has kept a batch size. {_BATCH_ADVICE}"
        return other_cause

    try:
        runner = NodeRunner(outputs)
    except Error as error:
        raise does_not_run(error) from error
    episodes, other_cause = result.episodes, _operator_or_branch(graph, result.graph.has_no_branches)
    alone = {steps[0].rows[0]: steps[0].outputs for steps in episodes if len(steps[0].rows) == 1}
    for steps in episodes:
        state: dict[Path, Array] = {}
        for number, step in enumerate(steps, 1):
            found, size = run(feed(step.rows) | state), len(step.rows)
            if fault := _difference(found, step.outputs, size):
                row = step.rows[fault.row]
                raise Error(
                    "unsupported",
                    f"The trace does not answer as the model does: {fault.text}, on step {number} with a batch of "
                    f"{size}, for {_observation(feed([row]))}. {cause(row, number)}",
                )
            state = {path: array for path, array in found.items() if path in inputs}
        if fault := batch_fault(steps[0]):
            raise Error(
                "unsupported",
                f"The model's answer to one observation depends on the others in its batch: {fault.text}, for "
                f"{_observation(feed([steps[0].rows[fault.row]]))}. A server batches unrelated requests, so each row "
                "must stand alone. Look for a mean, a norm or attention over the batch's axis.",
            )


def _ties(graph: ir.Graph) -> str:
    lines = user_lines(node for node in graph if node.op_type == "TopK")
    place = f" at {'; '.join(lines[:_SHOWN_LINES])}" if lines else ""
    return (
        f"That observation has ties for topk{place}, or it is unsorted, and torch defines no order for either. Write "
        "`x.sort(dim=-1, descending=largest, stable=True).indices[..., :k]` in its place, which takes the first among "
        "equals. The weights still fit, and where nothing ties, a sorted topk gave the same."
    )


def _operator_or_branch(graph: ir.Graph, has_no_branches: bool) -> str:
    if not has_no_branches:
        return (
            "Either the model's Python code depends on its data, and a trace keeps only one outcome, or an operator "
            "was exported wrongly. Write a branch with tensor operations, such as `where`."
        )
    lines = user_lines(node for node in graph if node.op_type not in _COMMON_OPERATORS)
    suspects = f" The less common ones are at {'; '.join(lines[:_SHOWN_LINES])}." if lines else ""
    return (
        "No Python code depends on the data, so the likeliest cause is an operator that was exported wrongly, or "
        f"that magnifies rounding errors.{suspects} Write it with other tensor operations. The weights still fit."
    )


def _observation(given: Mapping[Path, Array]) -> str:
    """Show the start of one row's observation, as the model takes it."""
    root = "parts" if any(path[0] == "parts" for path in given) else "obs"
    shown = []
    for path, array in [item for item in given.items() if item[0][0] == root][:_SHOWN_MEMBERS]:
        numbers = [f"{number:.6g}" for number in array.ravel()[:_SHOWN_NUMBERS]]
        more = ", ..." if array.size > _SHOWN_NUMBERS else ""
        shown.append(f"obs{''.join(f'[{brief(key)}]' for key in path[1:])} = [{', '.join(numbers)}{more}]")
    return ", ".join(shown) or "a sample"


def _difference(found: Mapping[Path, Array], expected: Mapping[Path, Array], rows: int) -> _Fault | None:
    for path, ours in found.items():
        name, theirs = ".".join(map(str, path)), expected[path]
        if ours.size != theirs.size or len(ours) != rows:
            return _Fault(f"{name} has {ours.size} numbers in place of {theirs.size}", 0)
        ours, theirs = ours.reshape(rows, -1), theirs.reshape(rows, -1)
        # A sample may be one that the environment never gives, such as a mask with nothing allowed.
        ours, theirs = (np.where(np.isnan(theirs), 0, array) for array in (ours, theirs))
        gaps = row_differences(ours, theirs)
        if gaps.max() > TOLERANCE:
            return _Fault(f"{name} is off by {gaps.max():.2g}", int(gaps.argmax()))
    return None
