"""ComplexInputNetwork: a network for each member of the observation, then one over them all."""

from dataclasses import replace

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.policy_stack.fully_connected import fully_connected
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.policy_stack.vision import vision
from rlexport.exporter.graph.layers import channels_first, scalar
from rlexport.exporter.graph.nodes import Node, concat
from rlexport.exporter.graph.transforms import Feature, encoded, members, observed
from rlexport.formats.spaces import Box, Discrete, Leaf, MultiDiscrete

# TensorFlow lists the members' weights in this order.
_KINDS = ("cnn", "one_hot", "flatten")


def complex_input(model: Model, inputs: ModelInput, outputs: int | None) -> Output:
    # RLlib hands each inner network a config with a few options only.
    inner = replace(model, has_value=False).forcing(
        post_fcnet_hiddens=[], post_fcnet_activation=None, vf_share_layers=False
    )
    kinds = [_kind(member.leaf) for member in members(observed(inputs.space))]
    parts = members(inputs.parts)
    as_built = [_kind(member.leaf) for member in members(observed(inputs.space), sort=False)]
    if as_built != kinds and not model.context.settings.rule("sorts_dict_spaces"):
        raise Error(
            "unsupported",
            f"This release gives the members of the unsorted {inputs.space} to the wrong networks.",
        )
    results = {
        at: _member(
            replace(inner, prefix=rf"{model.prefix}{kinds[at]}_{at}\.", part=f"member.{at}"),
            kinds[at],
            parts[at],
        )
        for at in sorted(range(len(parts)), key=lambda at: _KINDS.index(kinds[at]))
    }
    model.weights.explain(rf"{model.prefix}(cnns|one_hot|flatten)\.\d+\..*", "$^")  # Each is saved twice.

    post = model.sizes("post_fcnet_hiddens")
    options = {
        "fcnet_hiddens": post,
        "fcnet_activation": model.activation("post_fcnet_activation") if post else None,
    }
    stack = replace(inner, prefix=rf"{model.prefix}post_fc_stack\.").forcing(**options)
    features = fully_connected(stack, concat(results[at] for at in range(len(parts))), None).result
    if not outputs:
        return Output(features, None)
    result = model.dense(features, "actor.head.0", "logits_layer", "logits", outputs)
    with model.weights.dead(not model.has_value):
        value = model.dense(features, "critic.head.0", "value_layer", "value_out", 1)
    return Output(result, scalar(value) if model.has_value else None)


def _kind(leaf: Leaf) -> str:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return "one_hot"
    return "cnn" if isinstance(leaf, Box) and len(leaf.shape) == 3 else "flatten"


def _member(model: Model, kind: str, feature: Feature) -> Node:
    settings = model.context.settings
    if kind == "cnn":
        return vision(model, channels_first(feature.node), None).result
    if not settings.rule("complex_input_has_subnetworks"):
        return encoded(feature)
    if (
        model.weights.is_torch
        and model.sizes("fcnet_hiddens")
        and not settings.rule("torch_saves_subnetworks")
    ):
        raise Error(
            "no-weights",
            "This release's torch ComplexInputNetwork neither trained nor saved the layers for its vector inputs, "
            "so RLlib itself restores them at random.",
        )
    return fully_connected(model, encoded(feature), None).result
