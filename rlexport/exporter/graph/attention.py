"""One step of a gated Transformer-XL unit (GTrXL; Parisotto and others, 2019)."""

import math
from dataclasses import dataclass

import numpy as np

from rlexport.exporter.graph.layers import finish_layer, layer_norm, linear, shape_mismatch
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    reduce,
    reshape,
    softmax,
    split,
    take,
    transpose,
    weight,
)
from rlexport.exporter.graph.recurrent import window
from rlexport.formats.spaces import Array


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
