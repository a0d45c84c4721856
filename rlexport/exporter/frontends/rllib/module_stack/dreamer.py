"""DreamerV3's acting path: the recurrent world model, then the actor (Hafner and others, 2023)."""

import math

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Network
from rlexport.exporter.frontends.rllib.module_stack.parts import NORM_EPSILON, Parts
from rlexport.exporter.frontends.rllib.shared_layers import ConvFilter
from rlexport.exporter.frontends.rllib.weights import Slot, Weights, kernel_name
from rlexport.exporter.graph.distributions import raw_action
from rlexport.exporter.graph.layers import (
    channels_first,
    channels_last,
    conv,
    dense,
    encode_leaf,
    layer_norm,
    shape_mismatch,
)
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    argmax,
    cast,
    concat,
    flatten,
    one_hot,
    reshape,
    softmax,
    split,
)
from rlexport.exporter.graph.recurrent import earlier, memory
from rlexport.formats.spaces import Array, Box, Discrete, Space

_WORLD = r"world_model\."
_CONVOLUTIONS = 4
_UNIFORM_SHARE = 0.01
_STD_RANGE = (0.1, 1.0)


def dreamer(parts: Parts, x: Node, space: Space) -> Network:
    weights = parts.weights
    if not weights.is_torch:
        raise Error(
            "unsupported", "DreamerV3 is supported in torch, from Ray 2.49 on, and not in TensorFlow."
        )
    if not isinstance(space, Box | Discrete):
        raise Error("mismatch", f"DreamerV3 needs a Box or Discrete action space, not {space}.")
    parts.context.notes.deviate(
        "RLlib samples DreamerV3's latent state even with exploration off. Here it is the mode."
    )

    first_hidden, first_latent = _initial_state(weights)
    hidden, latent = memory("hidden", first_hidden), memory("latent", first_latent.ravel())
    action = encode_leaf(raw_action((), space), Discrete(space.n) if isinstance(space, Discrete) else space)
    previous = concat([latent, flatten(earlier(action, "previous_actions", 1))])
    hidden.next = _gru(
        weights, _mlp(weights, previous, "world.input", rf"{_WORLD}sequence_model\.pre_gru_layer"), hidden
    )

    seen = _mlp(
        weights, concat([_encode(parts, cast(x)), hidden.next]), "world.posterior", f"{_WORLD}posterior_mlp"
    )
    torch = rf"{_WORLD}posterior_representation_layer\.z_generating_layer"
    logits = dense(seen, "world.latent", *weights.layer(torch, "", first_latent.size, seen.size))
    latent.next = flatten(one_hot(argmax(reshape(logits, *first_latent.shape)), len(first_latent)))

    features = concat([hidden.next, latent.next])
    scores = _mlp(weights, features, "actor.head", r"actor\.mlp")
    if isinstance(space, Discrete):
        dist_inputs = apply("Log", softmax(scores) * (1 - _UNIFORM_SHARE) + _UNIFORM_SHARE / space.n)
    else:
        low, high = _STD_RANGE
        std = (
            apply("Sigmoid", _mlp(weights, features, "actor.std", r"actor\.std_mlp") + 2) * (high - low) + low
        )
        dist_inputs = concat([apply("Tanh", scores), apply("Log", std)])
    # Second names, and statistics.
    weights.explain(r"dreamer_model\..*|(en|de)coder\..*|actor\.ema_.*", "$^")
    weights.explain(rf"critic\..*|{_WORLD}(decoder|reward_predictor|continue_predictor)\..*", "$^", keep=True)
    return Network(dist_inputs)


def _initial_state(weights: Weights) -> tuple[Array, Array]:
    """Return the learned initial state, computed in float64 so that rounding to float32 hides how processors differ."""

    def take(torch: str) -> Array:
        return weights.take(Slot(_WORLD + torch, "", _shape(weights, _WORLD + torch))).astype(np.float64)

    hidden = np.tanh(take("initial_h"))
    mlp, output = (
        r"dynamics_predictor\.mlp\._net\.",
        r"dynamics_predictor\.representation_layer\.z_generating_layer\.",
    )
    x = take(rf"{mlp}0\.weight") @ hidden
    x = (x - x.mean()) / np.sqrt(x.var() + NORM_EPSILON) * take(rf"{mlp}1\.weight") + take(rf"{mlp}1\.bias")
    logits = take(f"{output}weight") @ (x * (1 + np.tanh(x / 2)) / 2) + take(f"{output}bias")
    classes = math.isqrt(logits.size)  # Every model size has as many categoricals as classes.
    return hidden.astype(np.float32), np.eye(classes, dtype=np.float32)[
        logits.reshape(classes, classes).argmax(axis=1)
    ]


def _encode(parts: Parts, x: Node) -> Node:
    weights, symlog = parts.weights, parts.context.settings.get("model.symlog_obs")
    if len(x.shape) == 1 if symlog == "auto" else symlog:
        x = apply("Sign", x) * apply("Log", apply("Abs", x) + 1)
    if len(x.shape) != 3:
        return _mlp(weights, flatten(x), "world.encoder", f"{_WORLD}encoder")
    for at in range(_CONVOLUTIONS):
        x, torch = channels_first(x), rf"{_WORLD}encoder\.cnn_stack\.net\.0\.cnn\."
        item = ConvFilter(_shape(weights, kernel_name(f"{torch}{4 * at + 1}"))[0], (4, 4), (2, 2))
        kernel, _ = weights.layer(
            f"{torch}{4 * at + 1}", "", item.channels, x.shape[0], *item.kernel, bias=False
        )
        x = conv(
            x,
            f"world.encoder.{at}",
            kernel,
            None,
            item.stride,
            item.pads(x.shape[1:], may_crop=True),
            "linear",
        )
        norm = weights.norm(rf"{torch}{4 * at + 2}\.layer_norm", "", item.channels)
        x = layer_norm(channels_last(x), f"world.encoder.{at}.norm", *norm, NORM_EPSILON, "silu")
    return flatten(x)


def _mlp(weights: Weights, x: Node, name: str, torch: str) -> Node:
    """Apply blocks of dense, norm and SiLU, and perhaps a plain dense layer at the end."""
    at = 0
    while shape := weights.shape_of(kernel_name(rf"{torch}\._net\.{3 * at}")):
        normed = weights.has(rf"{torch}\._net\.{3 * at + 1}\.weight", "", False)
        x = dense(
            x,
            f"{name}.{at}",
            *weights.layer(rf"{torch}\._net\.{3 * at}", "", shape[0], x.size, bias=not normed),
        )
        if normed:
            norm = weights.norm(rf"{torch}\._net\.{3 * at + 1}", "", x.size)
            x = layer_norm(x, f"{name}.{at}.norm", *norm, NORM_EPSILON, "silu")
        at += 1
    if not at:
        raise shape_mismatch("the checkpoint", f"no layers for {name}", "some")
    return x


def _gru(weights: Weights, x: Node, hidden: Node) -> Node:
    torch, width = rf"{_WORLD}sequence_model\.gru_unit\.", 3 * hidden.size
    gates = dense(
        concat([hidden, x]),
        "world.gru",
        *weights.layer(f"{torch}linear", "", width, hidden.size + x.size, bias=False),
    )
    reset, candidate, update = split(
        layer_norm(gates, "world.gru.norm", *weights.norm(f"{torch}layer_norm", "", width), NORM_EPSILON), 3
    )
    update = apply("Sigmoid", update - 1)
    return update * apply("Tanh", apply("Sigmoid", reset) * candidate) + (1 - update) * hidden


def _shape(weights: Weights, torch: str) -> tuple[int, ...]:
    shape = weights.shape_of(torch)
    if not shape:
        raise shape_mismatch("the checkpoint", f"no tensor {torch}".replace("\\", ""), "one")
    return shape
