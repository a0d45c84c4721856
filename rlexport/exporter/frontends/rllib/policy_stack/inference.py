"""The settings that named weights show, for checkpoints that record no config."""

import re
from itertools import count, takewhile
from typing import Any

from rlexport.exporter.frontends.rllib.algorithms import Family
from rlexport.exporter.frontends.rllib.weights import NamedWeights, Weights, kernel_name, tf_name
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.formats.spaces import Array, Box, Discrete, Space

_BUILT_IN = re.compile(
    r"(^|\.)(_hidden_layers|_logits|_convs|_value_branch|action_model|policy_model|advantage_module|lstm)\."
    r"|/(fc_?\d+|fc_out|conv\d+|conv_out|value_out|actor_out|action_out|logits)(_\d+)?/"
)


class _Layers:
    def __init__(self, tensors: dict[str, Array], is_torch: bool) -> None:
        self.weights = NamedWeights(tensors, is_torch)

    def shape(self, torch: str, tensorflow: str) -> tuple[int, ...]:
        """Return a layer's outputs and inputs, or () if there is no such layer."""
        shape = self.weights.shape_of(kernel_name(torch), tf_name(tensorflow, "kernel")) or ()
        return shape[:2] if self.weights.is_torch else shape[::-1][:2]

    def widths(self, torch: str, tensorflow: str, first: int = 0) -> list[int]:
        """Return the widths of the layers that these names number. TensorFlow's count from `first`."""
        shapes = (self.shape(torch.format(at), tensorflow.format(at + first)) for at in count())
        return [shape[0] for shape in takewhile(bool, shapes)]

    def has(self, torch: str, tensorflow: str) -> bool:
        return self.weights.has(torch, tensorflow, False)


def has_rllib_names(tensors: dict[str, Array]) -> bool:
    """Return whether any tensor is named as those of a built-in ModelV2 are."""
    return any(_BUILT_IN.search(str(name)) for name in tensors)


def stored_convolutions(weights: Weights, prefix: str = "") -> list[tuple[int, int, int]]:
    """Return the channels, kernel height and kernel width of a vision network's filters, where names show them."""
    names = ((kernel_name(rf"{prefix}_convs\.{at}"), tf_name(f"conv{at + 1}", "kernel")) for at in count())
    shapes = [*takewhile(lambda shape: len(shape) == 4, (weights.shape_of(*pair) or () for pair in names))]
    last = weights.shape_of("$^", tf_name("conv_out", "kernel")) or ()
    if len(last) == 4 and last[:2] != (1, 1):  # With no_final_linear, TensorFlow's last filter has this name.
        shapes.append(last)
    return [
        (shape[0], shape[2], shape[3]) if weights.is_torch else (shape[3], shape[0], shape[1])
        for shape in shapes
    ]


def infer_settings(tensors: dict[str, Array], is_torch: bool, family: Family, space: Space) -> dict[str, Any]:
    layers = _Layers(tensors, is_torch)
    if layers.has(r"gtrxl\..*", ".*/mha_1/.*"):
        return {"model.use_attention": True} | _with_prefix("model", _model(tensors, is_torch, ""))
    if family == "ddpg":
        return {
            "actor_hiddens": layers.widths(r"policy_model\.action_{}", "actor_hidden_{}"),
            **_noise(layers),
        }
    if family == "sac":
        if widths := layers.widths(r"action_model\.action_{}", "action_{}", first=1):
            return {"policy_model.fcnet_hiddens": widths, "policy_model.hidden_layer_sizes": widths}
        return {
            f"policy_model.{key}": value
            for key, value in _model(tensors, is_torch, r"action_model\.").items()
        }
    model = _model(tensors, is_torch, "") | _lstm(layers, space)
    found = {}
    if family == "dqn":
        found = _q_heads(layers, space) | _noise(layers)
        if found["hiddens"] and not model["use_lstm"]:
            # The trunk's activated last layer is not among TensorFlow's numbered ones.
            model["fcnet_hiddens"] += [] if is_torch else layers.shape("$^", "fc_out|conv_out")[:1]
            model["no_final_linear"] = True
        elif found["hiddens"]:
            model["no_final_linear"] = True
    if model.get("no_final_linear") and is_torch and family != "dqn":
        model["fcnet_hiddens"][-1:] = (
            layers.widths(r"_value_branch_separate\.{}", "")[-1:] or model["fcnet_hiddens"][-1:]
        )
    return found | _with_prefix("model", model)


def _with_prefix(section: str, options: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in options.items()}


def _model(tensors: dict[str, Array], is_torch: bool, prefix: str) -> dict[str, Any]:
    if not is_torch:  # The first network ends with its value layer. Critics and targets reuse its names.
        names = list(tensors)
        end = next((at for at, name in enumerate(names) if "value_out/" in name), len(names))
        tensors = {name: tensors[name] for name in names[: end + 4]}
    layers = _Layers(tensors, is_torch)
    found: dict[str, Any] = {
        "fcnet_hiddens": layers.widths(prefix + r"_hidden_layers\.{}", "fc_{0}(?!_)|fc{0}(?!_)", first=1),
        "free_log_std": layers.has(prefix + r"_append_free_log_std\..*", r"(.*/)?log_std"),
    }
    if is_torch:
        found["no_final_linear"] = not layers.has(prefix + r"(_logits|_logits_branch|logits_layer)\..*", "")
    for option, part in (("fcnet_activation", "_hidden_layers"), ("conv_activation", "_convs")):
        if layers.has(rf"{prefix}{part}\.0\._model\.\d\._beta", "$^"):  # The slope of RLlib's own Swish.
            found[option] = "swish"
    if filters := len(stored_convolutions(layers.weights, prefix)):
        found["post_fcnet_hiddens"] = _after_convolutions(
            layers, prefix, filters, found.get("no_final_linear")
        )
    return found


def _after_convolutions(
    layers: _Layers, prefix: str, filters: int, no_final_linear: bool | None
) -> list[int]:
    """Return the widths of the hidden dense layers that follow a vision network's filters."""
    if not layers.weights.is_torch:
        post = layers.widths("$^{}", "post_fcnet_{}", first=1)
        # With any such layers, conv_out is the first, and the last one gives the outputs.
        return (
            [*layers.shape("$^", "conv_out")[:1], *post[:-1]]
            if post
            else layers.widths("$^{}", "post_fcnet_{}")
        )
    first = filters if no_final_linear else filters + 1  # A Flatten lies between them otherwise.
    shapes = (layers.shape(rf"{prefix}_convs\.{at}", "") for at in count(first))
    return [shape[0] for shape in takewhile(bool, shapes)]


def _lstm(layers: _Layers, space: Space) -> dict[str, Any]:
    shape = layers.weights.shape_of(r"lstm\.weight_ih_l0", tf_name("lstm_cell|lstm", "kernel"))
    if not shape or len(shape) != 2:
        return {"use_lstm": False}
    gates, inputs = shape if layers.weights.is_torch else shape[::-1]
    extra = inputs - (layers.widths(r"_hidden_layers\.{}", "fc_{}", first=1) or [inputs])[-1]
    action = ActionDistribution("deterministic").width(space)
    found = {"use_lstm": True, "lstm_cell_size": gates // 4}
    # One more input could be the reward or a one-number action: the user must say which.
    if extra != 1 or action != 1:
        found |= {"lstm_use_prev_action": extra > 1, "lstm_use_prev_reward": extra in (1, action + 1)}
    if extra == 2 and not isinstance(space, Box) and action > 2:
        found["lstm_use_prev_reward"] = True  # Before one-hot actions, the two came only together.
    return found


def _q_heads(layers: _Layers, space: Space) -> dict[str, Any]:
    weights = layers.weights
    noisy = layers.has(r".*\.sigma_w", ".*_sigma_w")
    if noisy:
        biases = (
            weights.shape_of(rf"advantage_module\.dueling_A_{at}\.b", f".*/hidden_{at}_fc_b")
            for at in count()
        )
        hiddens = [shape[0] for shape in takewhile(bool, biases) if shape]
        outputs = weights.shape_of(r"advantage_module\.A\.b", ".*/output_fc_b") or ()
        dueling = layers.has(r"value_module\..*", ".*/dueling_output_fc_b")
    else:
        hiddens = layers.widths(r"advantage_module\.dueling_A_{}", "hidden_{}")
        outputs = layers.shape(r"advantage_module\.A", "dense") if hiddens else ()
        # TensorFlow has one dense_N for the advantages and more for the state value, all twice for the target.
        dueling = weights.count(r"value_module\..*", tf_name("dense", "kernel")) > (
            0 if weights.is_torch or not hiddens else 2
        )
    atoms = outputs[0] // space.n if outputs and isinstance(space, Discrete) else 1
    return {"noisy": noisy, "hiddens": hiddens, "dueling": dueling, "num_atoms": max(atoms, 1)}


def _noise(layers: _Layers) -> dict[str, Any]:
    normed = layers.has(r".*\.LayerNorm_.*", ".*/(LayerNorm|layer_normalization).*")
    return {"exploration_config.type": "ParameterNoise"} if normed else {}
