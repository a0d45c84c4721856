"""VisionNetwork."""

from dataclasses import replace

from rlexport.exporter.frontends.rllib.policy_stack.inference import stored_convolutions
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.shared_layers import ConvFilter, conv_filters
from rlexport.exporter.graph.layers import channels_last, conv, scalar, shape_mismatch
from rlexport.exporter.graph.nodes import Node, flatten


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
