"""The classes in `ray.rllib.examples` that people train with as they are. They convert with no code."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.module_stack.networks import module_network
from rlexport.exporter.frontends.rllib.notes import EXAMPLES
from rlexport.exporter.frontends.rllib.policy_stack.catalog import fully_connected
from rlexport.exporter.frontends.rllib.policy_stack.exploration import exploration_tensors
from rlexport.exporter.frontends.rllib.policy_stack.model import Model
from rlexport.exporter.frontends.rllib.shared_layers import conv_filters, lstm_weights
from rlexport.exporter.frontends.rllib.weights import Weights
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.layers import channels_first, conv, dense, scalar, shape_mismatch
from rlexport.exporter.graph.nodes import Node, apply, cast, elementwise, flatten
from rlexport.exporter.graph.recurrent import lstm
from rlexport.exporter.graph.transforms import Feature, Features
from rlexport.exporter.safe_load.stubs import class_name
from rlexport.formats.spaces import Box, Dict, Discrete, Space

_TINY_FILTERS = [[16, 4, 2, "same"], [32, 4, 2, "same"], [256, 11, 1, "valid"]]
Builder = Callable[[Context, Weights, Features, Space], Network]


def example_network(context: Context) -> Builder | None:
    """Return what builds the policy's network, if that is one of these classes under a policy gradient."""
    stored, settings = context.stored, context.settings
    name = stored.module_class or class_name(settings.get("model.custom_model", None)) or ""
    build = _BUILDERS.get(name.rpartition(".")[2]) if name.startswith(EXAMPLES) else None
    if not build or FAMILIES.get(settings.algorithm) not in ("actor-critic", "policy-gradient"):
        return None
    if stored.module_class:
        is_plain = (stored.catalog_class or "ray.rllib.algorithms.").startswith("ray.rllib.algorithms.")
    else:
        is_plain = not any(
            settings.get(f"model.{key}", None) for key in ("use_lstm", "use_attention", "custom_action_dist")
        )
    return build if is_plain else None


def with_mask(context: Context, observed: Space, acted: Space) -> Space:
    """Return the environment's space. A masking module that was saved alone records only its `observations`."""
    is_inner = example_network(context) is _masking_module and not isinstance(observed, Dict)
    if is_inner and isinstance(acted, Discrete) and context.stored.observation_connectors is None:
        return Dict({"action_mask": Box((acted.n,), "float32", 0, 1), "observations": observed})
    return observed


def _mask_and_rest(features: Features) -> tuple[Node, Feature]:
    mask, rest = (
        features.get(key) if isinstance(features, dict) else None for key in ("action_mask", "observations")
    )
    if not (isinstance(mask, Feature) and isinstance(rest, Feature) and isinstance(rest.leaf, Box)):
        raise Error(
            "mismatch",
            "Ray's action-masking class takes a Dict of `action_mask` and a Box of `observations`. "
            "Give those spaces with --spaces or --env.",
        )
    return flatten(cast(mask.node)), rest


def _masked(logits: Node, mask: Node, is_torch: bool) -> Node:
    if mask.shape != logits.shape:
        raise shape_mismatch("action_mask", f"the shape {mask.shape}", logits.shape)
    least = -3.4e38 if is_torch else float(np.finfo(np.float32).min)
    return logits + elementwise("Max", apply("Log", mask), least)


def _masking_module(context: Context, weights: Weights, features: Features, space: Space) -> Network:
    mask, rest = _mask_and_rest(features)
    network = module_network(context, weights, rest, space)
    return replace(network, dist_inputs=_masked(network.dist_inputs, mask, weights.is_torch))


def _masking_model(context: Context, weights: Weights, features: Features, space: Space) -> Network:
    mask, rest = _mask_and_rest(features)
    has_value = FAMILIES[context.settings.algorithm] == "actor-critic"
    model = Model(context, weights, has_value, prefix=r"internal_model\.")
    output = fully_connected(model, rest.node, ActionDistribution().width(space))
    weights.explain(*exploration_tensors(context))
    if context.settings.algorithm == "APPO":
        weights.explain("$^", ".*", keep=True)  # The target network.
    is_off = context.settings.flag("model.custom_model_config.no_masking", False)
    return Network(output.result if is_off else _masked(output.result, mask, weights.is_torch), output.value)


def _input(features: Features, rank: int) -> Node:
    if not isinstance(features, Feature) or len(features.node.shape) != rank:
        raise Error("mismatch", f"This module takes a Box with {rank} axes. Check --spaces or --env.")
    return cast(features.node)


def _value(weights: Weights, x: Node) -> Node | None:
    if not weights.has(r"_values\..*", "", True):  # An EnvRunner's copy may lack it.
        return None
    return scalar(dense(x, "critic.head.0", *weights.layer("_values", "", 1, x.size)))


def _lstm_module(context: Context, weights: Weights, features: Features, space: Space) -> Network:
    x, settings = _input(features, 1), context.settings
    x = lstm(
        x, "actor.lstm", *lstm_weights(weights, "_lstm", x.size, settings.size("model.lstm_cell_size", 256))
    )
    for at, width in enumerate(settings.sizes("model.dense_layers", [128, 128])):
        x = dense(x, f"actor.encoder.{at}", *weights.layer(rf"_fc_net\.{2 * at}", "", width, x.size), "relu")
    weights.explain(r"_old_.*", "$^")
    head = weights.layer("_pi_head", "", ActionDistribution().width(space), x.size)
    return Network(dense(x, "actor.head.0", *head), _value(weights, x))


def _tiny_cnn(context: Context, weights: Weights, features: Features, space: Space) -> Network:
    x, settings, index = channels_first(_input(features, 3)), context.settings, 0
    stated = settings.get("model.conv_filters") or _TINY_FILTERS
    for at, item in enumerate(conv_filters(settings, "model.conv_filters", stated, x.shape[1:])):
        index += item.padded  # torch numbers the padding and the activations too.
        layer = weights.layer(rf"_base_cnn_stack\.{index}", "", item.channels, x.shape[0], *item.kernel)
        x = conv(
            x, f"actor.encoder.conv.{at}", *layer, item.stride, item.pads(x.shape[1:], may_crop=True), "relu"
        )
        index += 2
    weights.explain(r"_target_.*", "$^")
    x = flatten(x)
    head = weights.layer(r"_logits\.1", "", ActionDistribution().width(space), x.size)
    return Network(dense(x, "actor.head.0", *head), _value(weights, x))


_BUILDERS: dict[str, Builder] = {
    "ActionMaskingTorchRLModule": _masking_module,
    "ActionMaskModel": _masking_model,
    "TorchActionMaskModel": _masking_model,
    "LSTMContainingRLModule": _lstm_module,
    "LSTMContainingRLModuleWithTargetNetwork": _lstm_module,
    "TinyAtariCNN": _tiny_cnn,
}
