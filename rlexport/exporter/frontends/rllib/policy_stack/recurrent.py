"""The LSTM and attention (GTrXL) wrappers, and the previous actions that they take."""

from collections.abc import Callable

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.shared_layers import lstm_weights
from rlexport.exporter.frontends.rllib.weights import Slot, tf_name
from rlexport.exporter.graph.distributions import raw_action
from rlexport.exporter.graph.layers import encode_leaf, scalar
from rlexport.exporter.graph.nodes import Node, cast, concat, flatten, take
from rlexport.exporter.graph.recurrent import Gate, Unit, earlier, gtrxl_unit, lstm, window
from rlexport.formats.spaces import Array, Discrete, Leaf, MultiDiscrete, Space, leaves


def previous_actions(space: Space, count: int, *, one_hot: bool = True) -> Node:
    """Return the previous actions, oldest first.

    Before the first step RLlib feeds action 0, so a one-hot has its first entry set.
    """
    parts, padding = [], []
    for path, leaf in leaves(space, sort=True):
        raw = raw_action(path, leaf)
        # RLlib's actions count from 0, whatever `start` is.
        counted = Discrete(leaf.n) if isinstance(leaf, Discrete) else leaf
        parts.append(encode_leaf(raw, counted) if one_hot else flatten(cast(raw)))
        padding.append(_action_zero(leaf) if one_hot else np.zeros(raw.size))
    return earlier(concat(parts), "previous_actions", count, np.concatenate(padding))


def _action_zero(leaf: Leaf) -> Array:
    counts = (
        [leaf.n] if isinstance(leaf, Discrete) else leaf.nvec if isinstance(leaf, MultiDiscrete) else None
    )
    return (
        np.concatenate([np.arange(count) == 0 for count in counts])
        if counts
        else np.zeros(leaf.shape).ravel()
    )


def lstm_wrapper(model: Model, features: Node, reward: Node, action_space: Space, outputs: int) -> Output:
    settings = model.context.settings
    both = model.flag("lstm_use_prev_action_reward")
    inputs = [features]
    if both or model.flag("lstm_use_prev_action"):
        inputs.append(
            flatten(previous_actions(action_space, 1, one_hot=settings.rule("lstm_one_hot_action")))
        )
    if both or model.flag("lstm_use_prev_reward"):
        inputs.append(flatten(reward))
    x, width = concat(inputs), model.size("lstm_cell_size")
    if model.weights.is_torch or settings.rule("keras_lstm"):
        hidden = lstm(x, "actor.lstm", *lstm_weights(model.weights, f"{model.prefix}lstm", x.size, width))
    else:
        hidden = lstm(x, "actor.lstm", *_lstm_cell_weights(model, x.size, width))
    result = model.dense(hidden, "actor.head.0", "_logits_branch", "logits|action", outputs)
    with model.weights.dead(not model.has_value):
        value = model.dense(hidden, "critic.head.0", "_value_branch", "values|value_function", 1)
    return Output(result, scalar(value) if model.has_value else None)


def _lstm_cell_weights(model: Model, inputs: int, width: int) -> tuple[Array, Array, Array]:
    """Return the weights of TensorFlow 1's LSTM cell, in our layout.

    That cell has one kernel, puts the candidate before the forget gate, and adds 1 to that gate.
    """
    kernel = model.weights.take(
        Slot("$^", tf_name("lstm_cell", "kernel"), (4 * width, inputs + width), "tensorflow")
    )
    bias = model.weights.take(Slot("$^", tf_name("lstm_cell", "bias"), (4 * width,)))
    order = np.arange(4 * width).reshape(4, width)[[0, 2, 1, 3]].ravel()
    forget_bias = np.repeat(np.array([0, 1, 0, 0], np.float32), width)
    return kernel[order, :inputs], kernel[order, inputs:], bias[order] + forget_bias


_UNNAMED = r".*/Variable(_\d+)?"
_DENSE = "dense|time_distributed"
_NORM = "layer_normalization"


def attention_wrapper(
    model: Model, features: Node, reward: Node, action_space: Space, outputs: int
) -> Output:
    if isinstance(model.context.stored.weights, list):
        raise Error(
            "no-weights",
            "Under eager TensorFlow, RLlib saves only one tensor of each attention gate, as they share a name. "
            "RLlib itself restores the others at random.",
        )
    memory = model.size("attention_memory_inference", inferable=False)
    inputs = [features, *_history(model, reward, action_space, memory)]
    width = model.size("attention_dim")
    x = model.dense(concat(inputs), "actor.gtrxl.input", r"gtrxl\.linear_layer", _DENSE, width)
    for at in range(model.size("attention_num_transformer_units")):
        x = gtrxl_unit(x, f"actor.gtrxl.{at}", _unit(model, at, width), memory)
    model.weights.explain(r".*\._rel_pos_embedding\.inverse_freq", "$^")
    result = model.dense(x, "actor.head.0", "_logits_branch", _DENSE, outputs)
    with model.weights.dead(not model.has_value):
        value = model.dense(x, "critic.head.0", "_value_branch", _DENSE, 1)
    return Output(result, scalar(value) if model.has_value else None)


def _history(model: Model, reward: Node, space: Space, memory: int) -> list[Node]:
    settings = model.context.settings
    actions, rewards = (
        model.size(f"attention_use_n_prev_{name}", least=0) for name in ("actions", "rewards")
    )
    connected = model.context.stored.observation_connectors is not None
    if connected and not settings.rule("connectors_keep_attention_memory"):
        raise Error("unsupported", "Attention with enable_connectors is supported from Ray 2.3 on.")
    if (
        actions
        and isinstance(space, MultiDiscrete)
        and not settings.flag("_disable_action_flattening", False)
    ):
        raise Error(
            "unsupported",
            "Attention over previous MultiDiscrete actions is not supported: RLlib mixes them up.",
        )

    def recent(last: Callable[[int], Node], count: int) -> Node:
        """Return the last `count` values as the model gets them.

        RLlib's connector reads its buffer one step early, and at the buffer's start wraps to the newest.
        """
        if not connected:
            return flatten(last(count))
        if count < max(memory, actions, rewards):
            return flatten(take(last(count + 1), 0, 0, count))
        steps = last(count)
        parts = [take(steps, 0, count - 1, count), *[take(steps, 0, 0, count - 1)] * (count > 1)]
        return flatten(concat(parts, axis=0))

    histories = [
        (lambda count: previous_actions(space, count), actions),
        (lambda count: window(reward, "previous_rewards", count), rewards),
    ]
    return [recent(last, count) for last, count in histories if count]


def _unit(model: Model, at: int, width: int) -> Unit:
    weights, heads, head_width = (
        model.weights,
        model.size("attention_num_heads"),
        model.size("attention_head_dim"),
    )
    attention, mlp = (rf"{model.prefix}gtrxl\.attention_layers\.{2 * at + step}\." for step in (0, 1))
    hidden = model.size("attention_position_wise_mlp_dim")

    def kernel(torch: str, *shape: int) -> Array:
        return weights.layer(rf"{attention}_layer\.{torch}", _DENSE, *shape, bias=False)[0]

    def gate(block: str) -> Gate:
        kernels = [
            weights.take(Slot(rf"{block}_fan_in_layer\._{side}_{part}", _UNNAMED, (width, width), "both"))
            for side in "wu"
            for part in "rzh"
        ]
        return Gate(
            kernels[:3],
            kernels[3:],
            weights.take(Slot(rf"{block}_fan_in_layer\._bias_z", _UNNAMED, (width,))),
        )

    # Arguments are evaluated in the order in which TensorFlow lists the tensors.
    return Unit(
        content_bias=weights.take(Slot(rf"{attention}_layer\._uvar", _UNNAMED, (heads, head_width))),
        position_bias=weights.take(Slot(rf"{attention}_layer\._vvar", _UNNAMED, (heads, head_width))),
        qkv=kernel("_qkv_layer", 3 * heads * head_width, width),
        projection=kernel("_linear_layer", width, heads * head_width),
        position_kernel=kernel("_pos_proj", heads * head_width, width),
        attention_norm=weights.norm(rf"{attention}_layer\._input_layernorm", _NORM, width),
        attention_gate=gate(attention),
        mlp_norm=weights.norm(rf"{mlp}_layer\.0", _NORM, width),
        mlp=[
            weights.layer(rf"{mlp}_layer\.1", _DENSE, hidden, width, bias=not weights.is_torch),
            weights.layer(rf"{mlp}_layer\.2", _DENSE, width, hidden, bias=not weights.is_torch),
        ],
        mlp_gate=gate(mlp),
        epsilon=weights.norm_epsilon,
    )
