"""Lowering the policy IR to ONNX graphs. The bytes depend on nothing but the IR, since the id hashes them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import msgspec
import numpy as np
import onnx
from msgspec import UNSET
from onnx import helper, numpy_helper

from rlexport.errors import Error
from rlexport.exporter.graph.distributions import choose
from rlexport.exporter.graph.ir import PolicyIR
from rlexport.exporter.graph.nodes import Node
from rlexport.exporter.graph.transforms import send_action
from rlexport.formats.graph_check import IR_VERSION, OPSET
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Space, leaves
from rlexport.formats.spec import WEIGHTS_FILE, Graph, GraphName, Layer, PolicySpec, Scaling, Tensor


@dataclass(frozen=True)
class GraphPlan:
    """One graph: its nodes with each after its inputs, and its interface."""

    nodes: list[Node]
    outputs: dict[str, Node]
    chosen: Mapping[str, Node]
    interface: Graph


def plan_graphs(policy: PolicyIR) -> dict[GraphName, GraphPlan]:
    state = sorted((node for node in graph_inputs(policy) if node.next), key=lambda node: node.name)
    next_state = {f"next_{node.name}": node.next for node in state if node.next}
    transforms = policy.action_transforms.values()
    send = partial(
        send_action, space=policy.action_space, transforms=transforms, sent_space=_sent_space(policy)
    )
    plans: dict[GraphName, GraphPlan] = {}
    greedy = choose(policy.dist_inputs, policy.action_space, policy.distribution, explore=False)
    plans["act"] = _plan(
        policy, {**send(greedy.raw), "dist_inputs": policy.dist_inputs, **next_state}, greedy.raw, state
    )
    if policy.distribution.kind != "deterministic":
        drawn = choose(policy.dist_inputs, policy.action_space, policy.distribution, explore=True)
        assert drawn.logp
        outputs = {**send(drawn.raw), "dist_inputs": policy.dist_inputs, "logp": drawn.logp, **next_state}
        plans["explore"] = _plan(policy, outputs, drawn.raw, state)
    if policy.value:
        plans["value"] = _plan(policy, {"value": policy.value}, {}, [])
    return plans


def collect_weights(plans: Iterable[GraphPlan]) -> dict[str, Array]:
    weights: dict[str, Array] = {}
    for plan in plans:
        for node in plan.nodes:
            if node.value is None or node.op == "literal":
                continue
            name = node.name if node.op == "weight" else f"initial_{node.name}"
            known = weights.setdefault(name, node.value)
            if known is not node.value and (known.shape != node.value.shape or (known != node.value).any()):
                raise ValueError(f"two different weights are called {name}")
    return weights


def policy_spec(policy: PolicyIR, plans: Mapping[GraphName, GraphPlan], folder: str) -> PolicySpec:
    roots = [policy.dist_inputs, *filter(None, [policy.value])]
    scalings = [name for name in policy.action_transforms if name in ("clip", "unsquash")]
    return PolicySpec(
        folder=folder,
        observation_space=policy.observation_space,
        action_space=_sent_space(policy),
        distribution=policy.distribution.spec_name(policy.action_space),
        action_scaling=cast(Scaling, "-then-".join(scalings) or "none"),
        graphs={name: plan.interface for name, plan in plans.items()},
        layers=tuple(_layers(roots)),
        agents=policy.agents,
        env_wrappers=tuple(policy.env_wrappers),
        assumptions=tuple(policy.assumptions),
        deviations=tuple(policy.deviations),
        constants=_constants(roots),
        folding=policy.folding or UNSET,
        after=policy.after or UNSET,
        traced=policy.traced or UNSET,
        maps_actions=_maps_actions(policy, plans["act"]) or UNSET,
        action_memory=action_memory(policy) or UNSET,
    )


def _maps_actions(policy: PolicyIR, plan: GraphPlan) -> bool:
    """Return whether the user's code changes the action. An observation wrapper only passes it on."""
    if policy.action_transforms.keys() <= {"clip", "unsquash"}:
        return False
    for name, chosen in plan.chosen.items():
        sent = plan.outputs.get(name)
        while sent and sent is not chosen and sent.op in ("Cast", "Identity", "Reshape"):
            sent = sent.inputs[0]
        if sent is not chosen:
            return True
    return _sent_space(policy) != policy.action_space


def _sent_space(policy: PolicyIR) -> Space:
    return policy.env_action_space or policy.action_space


def _constants(roots: list[Node]) -> dict[str, float]:
    found = {name: value for node in in_order(roots, {}) for name, value in node.constants.items()}
    return {name: min(value, 3e38) for name, value in found.items()}  # JSON has no infinity.


def _layers(roots: list[Node]) -> Iterator[Layer]:
    """Yield each layer with the names of the nearest ones before it."""
    nearest: dict[Node, dict[str, None]] = {}
    for node in in_order(roots, {}):
        before = {name: None for item in node.inputs if item for name in nearest.get(item, {})}
        nearest[node] = {node.layer.name: None} if node.layer else before
        if node.layer:
            yield msgspec.structs.replace(node.layer, inputs=tuple(before))


def in_order(roots: Iterable[Node], chosen: Mapping[str, Node]) -> list[Node]:
    """Return everything that the roots need, inputs first. No recursion: a traced graph can be deep."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            needs = [chosen.get(node.name)] if node.op == "chosen" else node.inputs
            stack += [(node, True), *((item, False) for item in reversed(needs) if item)]
    return list(done)


def graph_inputs(policy: PolicyIR) -> list[Node]:
    """Return all inputs that the action or the value depends on, now or on a later step."""
    roots = [policy.dist_inputs, *filter(None, [policy.value]), *(policy.distribution.traced or {}).values()]
    inputs: list[Node] = []
    while new := [node for node in in_order(roots, {}) if node.op == "input" and node not in inputs]:
        inputs += new
        roots = [node.next for node in new if node.next]
    return inputs


def action_memory(policy: PolicyIR) -> tuple[str, ...]:
    """Return the names of the state that this step's action goes into."""
    updates = {node.name: in_order([node.next], {}) for node in graph_inputs(policy) if node.next}
    return tuple(
        sorted(name for name, nodes in updates.items() if any(item.op == "chosen" for item in nodes))
    )


def _plan(
    policy: PolicyIR, outputs: dict[str, Node], chosen: Mapping[str, Node], state: list[Node]
) -> GraphPlan:
    nodes = in_order([*state, *outputs.values()], chosen)
    keys = {tensor_name("observation", path): path for path, _ in leaves(policy.observation_space)}
    used = {node.name: node for node in nodes if node.op == "input"}
    order = [*keys, *sorted(name for name in used if name.startswith("state.")), "reward", "noise"]
    keys |= {tensor_name("action", path): path for path, _ in leaves(_sent_space(policy))}

    def tensor(name: str, node: Node) -> Tensor:
        shape = [int(size) for size in node.shape]
        if 0 in shape:
            raise Error("unsupported", f"{name} has no elements, which this network can't leave out.")
        return msgspec.convert(
            {"name": name, "dtype": node.dtype, "shape": shape, "keys": keys.get(name, ())}, Tensor
        )

    inputs = tuple(tensor(name, used[name]) for name in order if name in used)
    return GraphPlan(nodes, outputs, chosen, Graph(inputs, tuple(tensor(*item) for item in outputs.items())))


def encode_graph(name: str, plan: GraphPlan, offsets: Mapping[str, int]) -> bytes:
    """Return one graph as ONNX.

    `offsets` says where each weight begins in the weights file.
    """
    output_names = {node: output for output, node in plan.outputs.items()}
    names: dict[Node | None, str] = {None: ""}
    nodes: list[onnx.NodeProto] = []
    emitted: dict[Node | None, onnx.NodeProto] = {}
    initializers: dict[str, onnx.TensorProto] = {}
    for index, node in enumerate(plan.nodes):
        names[node] = f"t{index}"
        if node.op == "input":
            names[node] = node.name
        elif node.op == "chosen":
            names[node] = names[plan.chosen[node.name]]
        elif node.op == "weight":
            names[node] = f"weights/{node.name}"
            initializers[names[node]] = _external(names[node], node, offsets[node.name])
        elif node.op == "literal":
            value = numpy_helper.from_array(np.asarray(node.value))
            nodes.append(helper.make_node("Constant", [], [names[node]], value=value))
        elif node.op == "output":
            results = emitted[node.inputs[0]].output
            results.extend(f"{results[0]}_{at}" for at in range(len(results), node.attributes["count"]))
            names[node] = results[node.attributes["index"]]
        else:
            names[node] = output_names.get(node, names[node])
            inputs = [names[item] for item in node.inputs]
            while inputs and not inputs[-1]:
                inputs.pop()
            emitted[node] = helper.make_node(node.op, inputs, [names[node]], **node.attributes)
            nodes.append(emitted[node])
    for output, node in plan.outputs.items():
        if names[node] != output:
            nodes.append(helper.make_node("Identity", [names[node]], [output]))
    inputs_info, outputs_info = (
        [_info(item) for item in side] for side in (plan.interface.inputs, plan.interface.outputs)
    )
    graph = helper.make_graph(nodes, name, inputs_info, outputs_info, list(initializers.values()))
    model = helper.make_model(
        graph, producer_name="rlexport", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    return bytes(model.SerializeToString(deterministic=True))


def _info(tensor: Tensor) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_value_info(tensor.name, dtype, ["batch", *tensor.shape])


def _external(name: str, node: Node, offset: int) -> onnx.TensorProto:
    assert node.value is not None
    tensor = onnx.TensorProto(
        name=name,
        dims=node.value.shape,
        data_type=helper.np_dtype_to_tensor_dtype(node.value.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", node.value.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
