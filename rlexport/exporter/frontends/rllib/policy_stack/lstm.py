"""The LSTM wrapper, and the previous actions that it and the attention wrapper take."""

import numpy as np

from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.shared_layers import lstm_weights
from rlexport.exporter.frontends.rllib.weights import Slot, tf_name
from rlexport.exporter.graph.distributions import raw_action
from rlexport.exporter.graph.layers import encode_leaf, scalar
from rlexport.exporter.graph.nodes import Node, cast, concat, flatten
from rlexport.exporter.graph.recurrent import earlier, lstm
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
