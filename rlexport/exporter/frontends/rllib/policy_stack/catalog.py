"""RLlib's default ModelV2s, and which of them it picks for an observation."""

from dataclasses import replace

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.policy_stack.inference import stored_convolutions
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.policy_stack.recurrent import attention_wrapper, lstm_wrapper
from rlexport.exporter.frontends.rllib.shared_layers import ConvFilter, conv_filters
from rlexport.exporter.frontends.rllib.weights import Slot
from rlexport.exporter.graph.layers import channels_first, channels_last, conv, scalar, shape_mismatch
from rlexport.exporter.graph.nodes import Node, cast, concat, flatten, repeat_rows, weight
from rlexport.exporter.graph.transforms import Feature, encoded, members, observed
from rlexport.formats.spaces import Box, Dict, Discrete, Leaf, MultiDiscrete, Space, Tuple, leaves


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


def fully_connected(model: Model, x: Node, outputs: int | None) -> Output:
    """Build RLlib's FullyConnectedNetwork.

    Without `outputs`, the result is the last hidden layer.
    """
    weights, settings = model.weights, model.context.settings
    own = model.sizes("fcnet_hiddens")
    hiddens = own + model.sizes("post_fcnet_hiddens")
    activated_end = bool(outputs) and model.flag("no_final_linear", inferable=weights.is_torch)
    function = "linear"
    if hiddens or activated_end:
        knows_post = settings.rule("post_fcnet") if not own else False
        function = model.activation("post_fcnet_activation" if knows_post else "fcnet_activation")

    log_std = None
    if outputs and model.flag("free_log_std") and _frees_log_std(model):
        outputs //= 2
        log_std = weights.take(
            Slot(rf"{model.prefix}_append_free_log_std\.log_std", r"(.*/)?log_std(_\d+)?", (outputs,))
        )

    start, x = weights.mark(), flatten(cast(x))
    features, widths = x, hiddens[:-1] if activated_end else hiddens
    for at, width in enumerate(widths):
        names = f"actor.{model.part}.{at}", rf"_hidden_layers\.{at}", f"fc_{at + 1}|fc{at + 1}"
        features = model.dense(features, *names, width, function)
    result = features
    if outputs and activated_end:
        at = len(widths)
        result = model.dense(
            features, f"actor.{model.part}.{at}", rf"_hidden_layers\.{at}", "fc_out", outputs, function
        )
        features = result if weights.is_torch or not settings.rule("keras_models") else features
    elif outputs:
        result = model.dense(features, "actor.head.0", "_logits", "fc_out", outputs)
    if log_std is not None:
        result = concat([result, repeat_rows(weight("actor.log_std", log_std), result)])

    middle, shared = weights.mark(), model.shares_layers()
    with weights.dead(not model.has_value):
        if not shared:
            features = x
            for at, width in enumerate(hiddens):
                names = (
                    f"critic.{model.part}.{at}",
                    rf"_value_branch_separate\.{at}",
                    f"fc_value_{at + 1}|fc{at + 1}",
                )
                features = model.dense(features, *names, width, function)
        value = model.dense(features, "critic.head.0", "_value_branch", "value_out|value_function|fc_out", 1)
    if not shared:
        weights.interleave(start, middle, lead=-1 if log_std is not None else 0)
    return Output(result, scalar(value) if model.has_value else None)


def _frees_log_std(model: Model) -> bool:
    settings = model.context.settings
    if not model.weights.is_torch and not settings.rule("keras_models"):
        raise Error("unsupported", "free_log_std is not supported in this release's ModelV1 networks.")
    return bool(settings.rule("free_log_std_in_model_v2"))


def vision(model: Model, image: Node, outputs: int | None) -> Output:
    """Build RLlib's VisionNetwork.

    `image` has its channels first. Without `outputs`, the result is the flat features.
    """
    weights, settings, is_torch = model.weights, model.context.settings, model.weights.is_torch
    stated = model.get("conv_filters", inferable=False)
    stored = [] if settings.recorded else stored_convolutions(weights, model.prefix)
    filters = conv_filters(settings, f"{model.section}.conv_filters", stated, image.shape[1:], stored)
    filters[-1] = replace(filters[-1], padded=False)
    always_relu = is_torch and not settings.rule("torch_vision_has_activation")
    function = "relu" if always_relu else model.activation("conv_activation")
    post = model.sizes("post_fcnet_hiddens")
    post_function = model.activation("post_fcnet_activation") if post else "linear"
    activated_end = bool(outputs) and model.flag("no_final_linear", inferable=is_torch)
    activated_end = activated_end and (not is_torch or settings.rule("torch_vision_has_no_final_linear"))

    start, count = weights.mark(), len(filters)
    names = [f"conv{at + 1}" for at in range(count - 1)] + [
        "conv_out|fc_out" if activated_end else f"conv{count}|fc1"
    ]
    own = (
        [*filters[:-1], replace(filters[-1], channels=outputs)]
        if outputs and activated_end and not post
        else filters
    )
    x = _stack(model, image, f"actor.{model.part}", "_convs", names, own, function)
    if outputs and x.shape[1:] != (1, 1):
        raise shape_mismatch("the last convolution", f"an output of {x.shape[1:]}", "(1, 1)")
    result = features = flatten(x if is_torch else channels_last(x))

    # (torch name, TensorFlow name, width, activation) of each dense layer that follows.
    layers: list[tuple[str, str, int, str]] = []
    if outputs and activated_end and post:
        widths = [*post[:-1], outputs]
        layers = [
            (rf"_convs\.{count + at}", f"post_fcnet_{at}", n, post_function) for at, n in enumerate(widths)
        ]
    elif outputs and not activated_end:
        layers = [
            (rf"_convs\.{count + 1 + at}", f"post_fcnet_{at}", n, post_function) for at, n in enumerate(post)
        ]
        layers.append(("_logits", f"post_fcnet_{len(post)}", outputs, "linear"))
        layers[0] = (layers[0][0], "conv_out|fc2", *layers[0][2:])
    elif not outputs and not is_torch:
        layers = [("", f"post_fcnet_{at}", width, post_function) for at, width in enumerate(post)]
    for at, layer in enumerate(layers):
        features, result = result, model.dense(result, f"actor.{model.part}.dense.{at}", *layer)
    if not outputs or (is_torch and activated_end):
        features = result

    middle, shared = weights.mark(), model.shares_layers()
    with weights.dead(not model.has_value):
        if shared:
            value = model.dense(features, "critic.head.0", "_value_branch", "value_out|value_function", 1)
        else:
            value = _separate_value(model, image, filters, function)
    if not shared:
        # A squeeze follows the value branch; without `outputs`, a flatten is inside the policy's.
        weights.interleave(start, middle, lead=1, gap_after=0 if outputs else count)
    return Output(result, scalar(value) if model.has_value else None)


def _separate_value(model: Model, image: Node, filters: list[ConvFilter], function: str) -> Node:
    count = len(filters)
    names = [f"conv_value_{at + 1}|conv{at + 1}" for at in range(count - 1)] + [f"conv_value_{count}|fc1"]
    x = _stack(model, image, f"critic.{model.part}", "_value_branch_separate", names, filters, function)
    last = (
        model.context.settings.rule("torch_vision_value_activation") if model.weights.is_torch else "linear"
    )
    kernel, bias = model.weights.layer(
        rf"{model.prefix}_value_branch_separate\.{count}", "conv_value_out|fc2", 1, x.shape[0], 1, 1
    )
    return conv(x, "critic.head.0", kernel, bias, (1, 1), [0, 0, 0, 0], last)


def _stack(
    model: Model,
    x: Node,
    name: str,
    torch: str,
    tensorflow: list[str],
    filters: list[ConvFilter],
    function: str,
) -> Node:
    for at, (layer, item) in enumerate(zip(tensorflow, filters, strict=True)):
        kernel, bias = model.weights.layer(
            rf"{model.prefix}{torch}\.{at}", layer, item.channels, x.shape[0], *item.kernel
        )
        pads = item.pads(x.shape[1:], may_crop=model.weights.is_torch)
        x = conv(x, f"{name}.conv.{at}", kernel, bias, item.stride, pads, "linear")
        x = model.activate(x, f"{name}.conv.{at}", "conv", rf"{torch}\.{at}", function)
    return x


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
