"""Cutting a policy's description into its graphs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from rlexport.exporter.building.actions import choose
from rlexport.exporter.building.description import PolicyDescription
from rlexport.exporter.building.nodes import Node
from rlexport.formats.errors import Error
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, leaves
from rlexport.formats.spec import Graph, GraphName, Layer, PolicySpec, Tensor


@dataclass(frozen=True)
class Plan:
    """One graph: its nodes with each after its inputs, and its interface."""

    nodes: list[Node]
    outputs: dict[str, Node]
    chosen: Mapping[str, Node]
    interface: Graph


def plan_graphs(policy: PolicyDescription) -> dict[GraphName, Plan]:
    state = _state(policy)
    next_state = {f"next_{node.name}": node.next for node in state if node.next}
    plans: dict[GraphName, Plan] = {}
    greedy = choose(policy.dist_inputs, policy.action_space, policy.action_rule, explore=False)
    plans["act"] = _plan(
        policy, {**greedy.sent, "dist_inputs": policy.dist_inputs, **next_state}, greedy.raw, state
    )
    if policy.action_rule.distribution != "deterministic":
        drawn = choose(policy.dist_inputs, policy.action_space, policy.action_rule, explore=True)
        assert drawn.logp
        outputs = {**drawn.sent, "dist_inputs": policy.dist_inputs, "logp": drawn.logp, **next_state}
        plans["explore"] = _plan(policy, outputs, drawn.raw, state)
    if policy.value:
        plans["value"] = _plan(policy, {"value": policy.value}, {}, [])
    return plans


def collect_weights(plans: Iterable[Plan]) -> dict[str, Array]:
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


def policy_spec(policy: PolicyDescription, plans: Mapping[GraphName, Plan], folder: str) -> PolicySpec:
    roots = [policy.dist_inputs, *filter(None, [policy.value])]
    return PolicySpec(
        folder=folder,
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        distribution=policy.action_rule.kind(policy.action_space),
        action_scaling=policy.action_rule.scaling,
        graphs={name: plan.interface for name, plan in plans.items()},
        layers=tuple(_layers(roots)),
        agents=policy.agents,
        env_wrappers=tuple(policy.env_wrappers),
        assumptions=tuple(policy.assumptions),
        deviations=tuple(policy.deviations),
    )


def _layers(roots: list[Node]) -> Iterator[Layer]:
    """Yield each layer with the names of the nearest ones before it."""
    nearest: dict[Node, dict[str, None]] = {}
    for node in in_order(roots, {}):
        before = {name: None for item in node.inputs if item for name in nearest.get(item, {})}
        nearest[node] = {node.layer.name: None} if node.layer else before
        if node.layer:
            yield msgspec.structs.replace(node.layer, inputs=tuple(before))


def in_order(roots: Iterable[Node], chosen: Mapping[str, Node]) -> list[Node]:
    """Everything that the roots need, inputs first. No recursion: a traced graph can be deep."""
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


def _state(policy: PolicyDescription) -> list[Node]:
    """All state that the action or the value depends on, now or on a later step."""
    roots = [policy.dist_inputs, *filter(None, [policy.value]), *(policy.action_rule.traced or {}).values()]
    state: list[Node] = []
    while new := [node for node in in_order(roots, {}) if node.next and node not in state]:
        state += new
        roots = [node.next for node in new if node.next]
    return sorted(state, key=lambda node: node.name)


def _plan(
    policy: PolicyDescription, outputs: dict[str, Node], chosen: Mapping[str, Node], state: list[Node]
) -> Plan:
    nodes = in_order([*state, *outputs.values()], chosen)
    keys = {tensor_name("observation", path): path for path, _ in leaves(policy.observation_space)}
    used = {node.name: node for node in nodes if node.op == "input"}
    order = [*keys, *sorted(name for name in used if name.startswith("state.")), "reward", "noise"]
    keys |= {tensor_name("action", path): path for path, _ in leaves(policy.action_space)}

    def tensor(name: str, node: Node) -> Tensor:
        shape = [int(size) for size in node.shape]
        if 0 in shape:
            raise Error("unsupported", f"{name} has no elements, which this network can't leave out.")
        return msgspec.convert(
            {"name": name, "dtype": node.dtype, "shape": shape, "keys": keys.get(name, ())}, Tensor
        )

    inputs = tuple(tensor(name, used[name]) for name in order if name in used)
    return Plan(nodes, outputs, chosen, Graph(inputs, tuple(tensor(*item) for item in outputs.items())))
