"""Which built-in ModelV2 RLlib picks for an observation."""

from dataclasses import replace

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.policy_stack.attention import attention_wrapper
from rlexport.exporter.frontends.rllib.policy_stack.complex_input import complex_input
from rlexport.exporter.frontends.rllib.policy_stack.fully_connected import fully_connected
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.lstm import lstm_wrapper
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.policy_stack.vision import vision
from rlexport.exporter.graph.layers import channels_first, scalar
from rlexport.exporter.graph.nodes import Node, cast, flatten
from rlexport.exporter.graph.transforms import members
from rlexport.formats.spaces import Box, Dict, Space, Tuple, leaves


def build_model(model: Model, inputs: ModelInput, action_space: Space, outputs: int | None) -> Output:
    if model.flag("_use_default_native_models"):
        raise Error(
            "unsupported", "model._use_default_native_models, RLlib's plain Keras models, is not supported."
        )
    wrapper = (
        lstm_wrapper if model.flag("use_lstm") else attention_wrapper if model.flag("use_attention") else None
    )
    if not wrapper:
        return _base(model, inputs, outputs)
    if not outputs:
        raise Error("unsupported", "A recurrent state preprocessor is not supported.")
    if (
        wrapper is lstm_wrapper
        and not model.weights.is_torch
        and not model.context.settings.rule("keras_lstm")
    ):
        return _wrapped_model_v1(model, inputs, action_space, outputs)
    bypassed = wrapper is attention_wrapper and not model.context.settings.rule("attention_sees_features")
    features = _base(replace(model, has_value=False), inputs, None).result
    if bypassed and inputs.whole is not None:
        features = flatten(cast(inputs.whole))
    return wrapper(model, features, inputs.reward, action_space, outputs)


def _wrapped_model_v1(model: Model, inputs: ModelInput, action_space: Space, outputs: int) -> Output:
    """Build a ModelV1 inside a wrapper.

    A ModelV1 keeps no dead value branch, and a separate one is a second network on top of the first.
    """
    if inputs.whole is None or len(inputs.whole.shape) > 2 or model.flag("free_log_std"):
        raise Error(
            "unsupported",
            "Before Ray 0.8.6, TensorFlow's LSTM is not supported on images or with free_log_std.",
        )
    function, widths = model.activation("fcnet_activation"), model.sizes("fcnet_hiddens")
    activated_end = bool(widths) and model.flag("no_final_linear")

    def network(x: Node, name: str, width: int, *, needs_end: bool) -> Node:
        for at, hidden in enumerate(widths[:-1] if activated_end else widths):
            x = model.dense(x, f"{name}.encoder.{at}", "", f"fc{at + 1}", hidden, function)
        with model.weights.dead(not needs_end):
            end = model.dense(
                x, f"{name}.encoder.out", "", "fc_out", width, function if activated_end else "linear"
            )
        return end if needs_end else x

    features = network(flatten(cast(inputs.whole)), "actor", outputs, needs_end=activated_end)
    separate = model.has_value and not model.shares_layers()
    recurrent = replace(model, has_value=model.has_value and not separate)
    output = lstm_wrapper(recurrent, features, inputs.reward, action_space, outputs)
    return (
        Output(output.result, scalar(network(features, "critic", 1, needs_end=True))) if separate else output
    )


def _base(model: Model, inputs: ModelInput, outputs: int | None) -> Output:
    whole = inputs.whole
    stacks = (
        model.get("num_framestacks") not in ("auto", 0, 1, None)
        and whole is not None
        and len(whole.shape) == 2
    )
    if stacks and model.weights.shape_of(rf"{model.prefix}_convs\..*", ".*/conv1/kernel"):
        raise Error(
            "unsupported", "Frame stacking inside the model (model.num_framestacks) is not supported."
        )
    if whole is not None and len(whole.shape) == 3 and isinstance(members(inputs.parts)[0].leaf, Box):
        return vision(model, channels_first(whole), outputs)
    if whole is None or _is_complex(model, inputs):
        return complex_input(model, inputs, outputs)
    return fully_connected(model, whole, outputs)


def _is_complex(model: Model, inputs: ModelInput) -> bool:
    space, parts = inputs.space, members(inputs.parts)
    if isinstance(space, Dict | Tuple):
        grids = [path for path, leaf in leaves(space) if isinstance(leaf, Box) and len(leaf.shape) >= 2]
        distribution = model.context.settings.rule("complex_input") if grids else "never"
        if distribution == "tuples":
            return isinstance(space, Tuple) and any(len(path) == 1 for path in grids)
        return bool(distribution != "never")
    is_vector = isinstance(parts[0].leaf, Box) and len(parts[0].node.shape) == 1
    return not is_vector and model.context.settings.rule("complex_input") == "all but vectors"
