"""SAC, CQL, DDPG, TD3 and CRR, of which only the actor acts."""

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Network
from rlexport.exporter.frontends.rllib.policy_stack.catalog import build_model
from rlexport.exporter.frontends.rllib.policy_stack.exploration import adds_layer_norm
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.model import Model
from rlexport.exporter.frontends.rllib.settings import Settings, activation
from rlexport.exporter.frontends.rllib.shared_layers import GREEDY
from rlexport.exporter.frontends.rllib.versions import DEFAULTS, SAC_ACTOR_DEFAULTS
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.layers import layer_norm
from rlexport.exporter.graph.nodes import Node, apply, cast, flatten, weight
from rlexport.formats.spaces import Box, Discrete, Space

_PREPROCESSOR_WIDTH = 256
_CRR_HIDDENS = [256, 256]
_CRR_TEMPERATURE = "categorical_distribution_temperature"


def sac_distribution(settings: Settings, space: Space) -> ActionDistribution:
    if not isinstance(space, Box | Discrete):
        raise Error(
            "mismatch", f"SAC needs a Box or Discrete action space, not {space}. Check --spaces or --env."
        )
    squashed = isinstance(space, Box) and settings.flag("normalize_actions", inferable=False)
    if squashed and settings.flag("_use_beta_distribution"):
        raise Error("unsupported", "SAC's Beta distribution (_use_beta_distribution) is not supported.")
    return ActionDistribution("squashed-gaussian" if squashed else "gaussian")


def sac(model: Model, inputs: ModelInput, space: Space) -> Network:
    settings = model.context.settings
    distribution = sac_distribution(settings, space)
    kind = settings.rule("sac_actor")
    if kind is None:
        raise Error("unsupported", "SAC is supported from Ray 0.8.3 on.")
    if kind == "model":
        options = [key.removeprefix("model.") for key in DEFAULTS if key.startswith("model.")]
        inherited = (
            {option: model.get(option) for option in options}
            if settings.rule("sac_actor_inherits_model")
            else {}
        )
        # A complete config lacks an option only where the user replaced the whole section.
        defaults = (
            inherited if model.context.stored.config_kind == "merged" else inherited | SAC_ACTOR_DEFAULTS
        )
        actor = replace(model, section="policy_model", defaults=defaults, prefix=r"action_model\.")
        result = build_model(actor, inputs, space, distribution.width(space)).result
    else:
        result = _layered_sac_actor(
            model, inputs, space, distribution.width(space), early=kind == "early layers"
        )
    model.weights.explain(r"(twin_)?q_net\..*|log_alpha|target_entropy", ".*", keep=True)
    return Network(result, distribution=distribution)


def _layered_sac_actor(model: Model, inputs: ModelInput, space: Space, outputs: int, *, early: bool) -> Node:
    settings = model.context.settings
    if settings.flag("use_state_preprocessor"):
        x = build_model(
            model.forcing(no_final_linear=True) if early else model, inputs, space, _PREPROCESSOR_WIDTH
        ).result
    else:
        x = (
            flat_input(inputs)
            if early
            else build_model(model.forcing(fcnet_hiddens=[]), inputs, space, None).result
        )
    sizes, function = (
        ("hidden_layer_sizes", "hidden_activation") if early else ("fcnet_hiddens", "fcnet_activation")
    )
    widths = settings.sizes(f"policy_model.{sizes}", SAC_ACTOR_DEFAULTS["fcnet_hiddens"])
    for at, width in enumerate(widths):
        names = f"actor.head.{at + 1}", rf"action_model\.action_{at}", f"action_{at + 1}"
        x = model.dense(x, *names, width, _activation(model, f"policy_model.{function}", "linear"))
    return model.dense(x, f"actor.head.{len(widths) + 1}", r"action_model\.action_out", "action_out", outputs)


def ddpg(model: Model, inputs: ModelInput, space: Space) -> Network:
    context, settings, weights = model.context, model.context.settings, model.weights
    if not is_vector(space):
        raise Error("mismatch", f"DDPG needs a flat Box action space, not {space}. Check --spaces or --env.")
    legacy = not settings.rule("ddpg_model_v2")
    if not settings.flag("use_state_preprocessor"):
        x = flat_input(inputs)
    elif legacy:
        raise Error("unsupported", "DDPG's use_state_preprocessor is supported from Ray 0.8.5 on.")
    else:
        x = build_model(model.forcing(no_final_linear=True), inputs, space, _PREPROCESSOR_WIDTH).result
    widths = settings.sizes("actor_hiddens")
    for at, width in enumerate(widths):
        names = (
            f"actor.head.{at}",
            rf"policy_model\.action_{at}",
            "policy/dense" if legacy else f"actor_hidden_{at}",
        )
        x = model.dense(x, *names, width, _activation(model, "actor_hidden_activation", "relu"))
        if adds_layer_norm(context):
            scale, bias = weights.norm(rf"policy_model\.LayerNorm_A_{at}", f"LayerNorm_{at}", width)
            x = layer_norm(x, f"actor.head.{at}.norm", scale, bias, weights.norm_epsilon)
    if widths or weights.is_torch or legacy:
        names = (
            f"actor.head.{len(widths)}",
            r"policy_model\.action_out",
            "policy/dense" if legacy else "actor_out",
        )
        x = model.dense(x, *names, space.shape[0])
    low, high = (bound.astype(space.dtype) for bound in space.bounds())
    if np.isfinite(high - low).any():
        x = apply("Sigmoid", x * 2) * weight("actor.squash.range", high - low) + weight(
            "actor.squash.low", low
        )
    weights.explain(r"policy_model\.action_out_squashed\..*|low_action|action_range", "$^")
    weights.explain(r"(twin_)?q_model\..*", ".*", keep=True)
    return Network(x, distribution=ActionDistribution("deterministic"))


def crr(model: Model, inputs: ModelInput, space: Space) -> Network:
    """Build CRR's actor: dense layers on the flat observation, whatever the model config says."""
    context, settings = model.context, model.context.settings
    if not (isinstance(space, Discrete) or is_vector(space)):
        raise Error(
            "mismatch",
            f"CRR needs a Discrete or a flat Box action space, not {space}. Check --spaces or --env.",
        )
    for wrapper in ("use_lstm", "use_attention"):
        if model.flag(wrapper):
            raise Error("unsupported", f"CRR with model.{wrapper} is not supported: RLlib gives it no state.")
    x, widths = flat_input(inputs), settings.sizes("actor_hiddens", _CRR_HIDDENS)
    for at, width in enumerate(widths):
        names = f"actor.head.{at}", rf"actor_model\.actor_hidden_{at}", "$^"
        x = model.dense(x, *names, width, context.activation("actor_hidden_activation", "relu"))
    x = model.dense(
        x, f"actor.head.{len(widths)}", r"actor_model\.actor_out", "$^", ActionDistribution().width(space)
    )
    model.weights.explain(r"(twin_)?q_model\..*", "$^", keep=True)
    # A temperature leaves the likeliest action alone. It changes the samples, so the artifact then draws none.
    is_tempered = isinstance(space, Discrete) and settings.number(_CRR_TEMPERATURE, 1.0) != 1
    return Network(x, distribution=GREEDY if is_tempered else ActionDistribution())


def is_vector(space: Space) -> TypeGuard[Box]:
    return isinstance(space, Box) and space.is_float and len(space.shape) == 1


def _activation(model: Model, key: str, fallback: str) -> str:
    """Return an actor's activation.

    Under TensorFlow these actors look the name up in tf.nn, and fall back in silence where it is not there.
    """
    value = model.context.settings.get(key, "relu", inferable=False)
    if not model.weights.is_torch and isinstance(value, str) and (value == "linear" or not value.islower()):
        return fallback
    return activation(key, value)


def flat_input(inputs: ModelInput) -> Node:
    if inputs.whole is None:
        raise Error("unsupported", f"This algorithm can't take {inputs.space} with the preprocessor off.")
    return flatten(cast(inputs.whole))
