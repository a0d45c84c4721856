"""DQN and its variants, and SimpleQ."""

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Network
from rlexport.exporter.frontends.rllib.policy_stack.catalog import build_model
from rlexport.exporter.frontends.rllib.policy_stack.exploration import adds_layer_norm
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.model import Model
from rlexport.exporter.frontends.rllib.settings import Settings
from rlexport.exporter.frontends.rllib.shared_layers import GREEDY, action_count, q_network
from rlexport.exporter.frontends.rllib.weights import Slot, kernel_name
from rlexport.exporter.graph.layers import dense, layer_norm
from rlexport.exporter.graph.nodes import Node
from rlexport.formats.spaces import Array, Space

_DEFAULT_WIDTH = 256


def simple_q(model: Model, inputs: ModelInput, space: Space) -> Network:
    settings, actions = model.context.settings, action_count(space)
    if hiddens := settings.sizes("hiddens") if settings.rule("simple_q_has_head") else []:
        scores = build_model(model.forcing(no_final_linear=True), inputs, space, _DEFAULT_WIDTH).result
        for at, width in enumerate(hiddens):
            scores = model.dense(scores, f"advantage.{at}", "", f"q_hidden_{at}", width, "relu")
        scores = model.dense(scores, f"advantage.{len(hiddens)}", "", "q_out", actions)
    else:
        scores = build_model(model, inputs, space, actions).result
    model.weights.explain("$^", ".*", keep=True)  # The target network.
    return Network(scores, distribution=GREEDY)


def dqn(model: Model, inputs: ModelInput, space: Space) -> Network:
    settings, weights = model.context.settings, model.weights
    actions, hiddens, atoms = action_count(space), settings.sizes("hiddens"), settings.size("num_atoms")
    noisy, dueling = settings.flag("noisy"), settings.flag("dueling")
    if weights.is_torch and atoms > 1:
        _require_softmax_over_atoms(settings, dueling)
    if noisy:
        model.context.notes.deviate(
            "RLlib draws new noise for the noisy layers even with exploration off. Here it is zero."
        )
    width = ([_DEFAULT_WIDTH, *model.sizes("fcnet_hiddens")])[-1] if hiddens else actions
    features = build_model(
        model.forcing(no_final_linear=True) if hiddens else model, inputs, space, width
    ).result

    heads = weights.mark()
    if weights.shape_of(kernel_name(r"advantage_module\.Q")):  # The first torch DQN, without dueling.
        return Network(
            model.dense(features, "advantage.0", r"advantage_module\.Q", "", actions), distribution=GREEDY
        )
    advantages = _hidden_layers(model, features, "A", hiddens, noisy)
    if noisy or hiddens or weights.shape_of(kernel_name(r"advantage_module\.A")):
        names = f"advantage.{len(hiddens)}", r"advantage_module\.A", "output" if noisy else "dense"
        advantages = _layer(model, advantages, *names, actions * atoms, "linear", noisy)
    state_value = None
    if dueling:
        state_value = _hidden_layers(model, features, "V", hiddens, noisy)
        names = f"state_value.{len(hiddens)}", r"value_module\.V", "dueling_output" if noisy else "dense"
        if weights.is_torch and not settings.rule("torch_dqn_state_value_follows_options"):
            state_value = _layer(model, state_value, *names, 1, "linear", False)
        elif noisy or hiddens or not weights.is_torch:
            state_value = _layer(model, state_value, *names, atoms, "linear", noisy)
    if isinstance(model.context.stored.weights, np.ndarray):
        weights.add_target(heads if settings.rule("flat_dqn_has_heads_first") else None)
    weights.explain("$^", ".*", keep=True)  # The target network.
    low, high = (settings.number(key, inferable=atoms == 1) for key in ("v_min", "v_max"))
    return q_network(advantages, state_value, actions, (low, high, atoms))


def _require_softmax_over_atoms(settings: Settings, dueling: bool) -> None:
    over_batch = settings.rule("torch_dqn_softmax_over_batch")
    if over_batch == "always" or (over_batch == "if dueling" and dueling):
        raise Error(
            "unsupported",
            "This release's distributional DQN (num_atoms) in torch takes its softmax over the batch, not over "
            "the atoms. For one observation it gives every action the same Q-value, whatever it has learned.",
        )


def _hidden_layers(model: Model, x: Node, side: str, widths: list[int], noisy: bool) -> Node:
    name, module = ("advantage", "advantage_module") if side == "A" else ("state_value", "value_module")
    normed = not noisy and adds_layer_norm(model.context)
    for at, width in enumerate(widths):
        named = f"hidden_{at}" if side == "A" else f"dueling_hidden_{at}"
        tensorflow = named if noisy or (side == "A" and not normed) else "dense"
        x = _layer(
            model, x, f"{name}.{at}", rf"{module}\.dueling_{side}_{at}", tensorflow, width, "relu", noisy
        )
        if normed:
            scale, bias = model.weights.norm(
                rf"{module}\.LayerNorm_{side}_{at}", "layer_normalization", width
            )
            x = layer_norm(x, f"{name}.{at}.norm", scale, bias, model.weights.norm_epsilon)
    return x


def _layer(
    model: Model, x: Node, name: str, torch: str, tensorflow: str, width: int, function: str, noisy: bool
) -> Node:
    if not noisy:
        return model.dense(x, name, torch, tensorflow, width, function)

    if model.weights.is_torch and not model.weights.has(rf"{torch}\.w", "", True):
        raise Error(
            "no-weights",
            "This release did not save torch's noisy layers. RLlib itself restores them at random.",
        )

    def take(torch_part: str, tf_part: str, *shape: int) -> Array:
        names = rf"{torch}\.{torch_part}", rf"(.*/)?{tensorflow}_{tf_part}(_\d+)?"
        return model.weights.take(Slot(*names, shape, "both" if len(shape) == 2 else "neither"))

    take("sigma_w", "sigma_w", width, x.size)
    take("sigma_b", "sigma_b", width)
    return dense(x, name, take("w", "fc_w", width, x.size), take("b", "fc_b", width), function)
