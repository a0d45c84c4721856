"""Everything that remembers: state, sliding windows and recurrent cells."""

import numpy as np

from rlexport.exporter.graph.layers import finish_layer, linear, shape_mismatch
from rlexport.exporter.graph.nodes import Node, apply, concat, graph_input, reshape, split, take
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
