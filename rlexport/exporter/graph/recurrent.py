"""Everything that remembers: state, sliding windows, recurrent cells and GTrXL (Parisotto and others, 2019)."""

import math
from dataclasses import dataclass

import numpy as np

from rlexport.exporter.graph.layers import finish_layer, layer_norm, linear, shape_mismatch
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    concat,
    graph_input,
    reduce,
    reshape,
    softmax,
    split,
    take,
    transpose,
    weight,
)
from rlexport.formats.spaces import Array


def memory(name: str, initial: Array) -> Node:
    """Declare a piece of state. The caller sets its `next`."""
    node = graph_input(f"state.{name}", initial.shape, initial.dtype.name)
    node.value = initial
    return node


def previous_reward() -> Node:
    """Return what the previous action earned; 0 on the first step."""
    return graph_input("reward", ())


def earlier(x: Node, name: str, count: int, padding: Array | float = 0.0) -> Node:
    """Return the values that `x` had on the `count` steps before this one, oldest first, on a new first axis."""
    past = memory(name, np.full((count, *x.shape), padding, x.dtype))
    now = reshape(x, 1, *x.shape)
    past.next = concat([take(past, 0, 1, count), now], axis=0) if count > 1 else now
    return past


def window(x: Node, name: str, count: int) -> Node:
    """Return the last `count` values of `x`, this step's included, with zeros before the episode's start."""
    now = reshape(x, 1, *x.shape)
    return concat([earlier(x, name, count - 1), now], axis=0) if count > 1 else now


def lstm(x: Node, name: str, kernel: Array, recurrent_kernel: Array, bias: Array | None) -> Node:
    """Apply one step of an LSTM. The gates are in the order input, forget, candidate, output."""
    width = recurrent_kernel.shape[-1]
    if len(kernel) != 4 * width or recurrent_kernel.shape != (4 * width, width):
        raise shape_mismatch(name, f"kernels of {kernel.shape} and {recurrent_kernel.shape}", "four gates")
    hidden, cell = (memory(f"{name}.{part}", np.zeros(width, np.float32)) for part in "hc")
    gates = linear(x, f"{name}.input", kernel, bias) + linear(hidden, f"{name}.recurrent", recurrent_kernel)
    input_gate, forget_gate, candidate, output_gate = split(gates, 4)
    cell.next = apply("Sigmoid", forget_gate) * cell + apply("Sigmoid", input_gate) * apply("Tanh", candidate)
    hidden.next = finish_layer(apply("Sigmoid", output_gate) * apply("Tanh", cell.next), name, "lstm")
    return hidden.next


@dataclass(frozen=True)
class Gate:
    """A GRU-like mix of a block's input and result. Kernels are for reset, update and candidate."""

    result_kernels: list[Array]
    input_kernels: list[Array]
    update_bias: Array


@dataclass(frozen=True)
class Unit:
    attention_norm: tuple[Array, Array]
    qkv: Array
    content_bias: Array  # [heads, head width], like position_bias.
    position_bias: Array
    position_kernel: Array
    projection: Array
    attention_gate: Gate
    mlp_norm: tuple[Array, Array]
    mlp: list[tuple[Array, Array | None]]
    mlp_gate: Gate
    epsilon: float


def gtrxl_unit(x: Node, name: str, unit: Unit, memory_length: int) -> Node:
    x = _gate(x, _attend(x, name, unit, memory_length + 1), f"{name}.attention_gate", unit.attention_gate)
    y = layer_norm(x, f"{name}.mlp_norm", *unit.mlp_norm, unit.epsilon)
    for index, (kernel, bias) in enumerate(unit.mlp):
        y = apply("Relu", linear(y, f"{name}.mlp.{index}", kernel, bias))
    return finish_layer(_gate(x, y, f"{name}.mlp_gate", unit.mlp_gate), name, "gtrxl")


def _attend(x: Node, name: str, unit: Unit, length: int) -> Node:
    """Apply multi-head attention over the memory.

    With one query, the newest, the causal mask and the relative shift change nothing.
    """
    heads, width = unit.content_bias.shape
    if len(unit.qkv) != 3 * heads * width:
        raise shape_mismatch(name, f"{len(unit.qkv)} query, key and value outputs", 3 * heads * width)
    seen = layer_norm(
        window(x, f"{name}.memory", length), f"{name}.attention_norm", *unit.attention_norm, unit.epsilon
    )
    queries, keys, values = (
        reshape(part, length, heads, width) for part in split(linear(seen, f"{name}.qkv", unit.qkv), 3)
    )
    query = take(queries, 0, length - 1, length)
    content = (query + weight(f"{name}.content_bias", unit.content_bias)) * keys
    position = (query + weight(f"{name}.position_bias", unit.position_bias)) * _positions(
        name, unit, x.size, length
    )
    scores = transpose(reduce("ReduceSum", content + position), 1, 0) / math.sqrt(width)
    shares = reshape(transpose(softmax(scores), 1, 0), length, heads, 1)
    mixed = reshape(reduce("ReduceSum", shares * values, 0), heads * width)
    return apply("Relu", linear(mixed, f"{name}.projection", unit.projection))


def _positions(name: str, unit: Unit, size: int, length: int) -> Node:
    """Return the projected position encoding.

    The graph computes it: NumPy's sines differ by processor, and would change the artifact's id.
    """
    frequencies = [float(f"{10000 ** (-index / size):.9e}") for index in range(0, size, 2)]
    angles = np.outer(np.arange(length - 1, -1, -1, dtype=np.float32), np.array(frequencies, np.float32))
    table = weight(f"{name}.angles", angles)
    waves = apply("Concat", apply("Sin", table), apply("Cos", table), shape=(2 * len(frequencies),), axis=1)
    return reshape(linear(waves, f"{name}.position", unit.position_kernel), *unit.content_bias.shape)


def _gate(x: Node, result: Node, name: str, gate: Gate) -> Node:
    def mix(part: str, index: int, carried: Node) -> Node:
        from_result = linear(result, f"{name}.{part}.result", gate.result_kernels[index])
        return from_result + linear(carried, f"{name}.{part}.input", gate.input_kernels[index])

    reset = apply("Sigmoid", mix("reset", 0, x))
    update = apply("Sigmoid", mix("update", 1, x) - weight(f"{name}.update.bias", gate.update_bias))
    return (1 - update) * x + update * apply("Tanh", mix("candidate", 2, x * reset))
