"""Running nodes on ONNX Runtime, written just as an artifact's graphs are, but with no files."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import msgspec

from rlexport.exporter.graph.lowering import GraphPlan, collect_weights, encode_graph, in_order
from rlexport.exporter.graph.nodes import Node, apply
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Graph, Tensor
from rlexport.runtime.engines.onnx_runtime import Session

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
        """`feed` is by the inputs' names."""
        return dict(
            zip(self._keys, self._session.run([feed[node.name] for node in self.inputs]), strict=True)
        )


def _tensor(name: str, node: Node) -> Tensor:
    return msgspec.convert({"name": name, "dtype": node.dtype, "shape": list(map(int, node.shape))}, Tensor)
