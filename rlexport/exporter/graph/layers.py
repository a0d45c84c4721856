"""Network layers. Kernels are [out, in] and [out, in, height, width], whatever trained them."""

import math
from collections.abc import Callable

from rlexport.errors import Error
from rlexport.exporter.graph.nodes import (
    Node,
    apply,
    cast,
    clip,
    concat,
    flatten,
    literal,
    one_hot,
    reshape,
    softmax,
    transpose,
    weight,
)
from rlexport.formats.spaces import Array, Discrete, Leaf, MultiDiscrete
from rlexport.formats.spec import Layer

ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "linear": lambda x: x,
    "tanh": lambda x: apply("Tanh", x),
    "relu": lambda x: apply("Relu", x),
    "elu": lambda x: apply("Elu", x),
    "selu": lambda x: apply("Selu", x),
    "sigmoid": lambda x: apply("Sigmoid", x),
    "softplus": lambda x: apply("Softplus", x),
    "softsign": lambda x: apply("Softsign", x),
    "softmax": softmax,
    "silu": lambda x: x * apply("Sigmoid", x),
    "mish": lambda x: x * apply("Tanh", apply("Softplus", x)),
    "gelu": lambda x: x * (apply("Erf", x / math.sqrt(2)) + 1) * 0.5,
    "relu6": lambda x: clip(x, 0, 6),
    "hardtanh": lambda x: clip(x, -1, 1),
    "hardswish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "leaky_relu_0.01": lambda x: apply("LeakyRelu", x, alpha=0.01),
    "leaky_relu_0.2": lambda x: apply("LeakyRelu", x, alpha=0.2),
}


def shape_mismatch(name: str, found: object, expected: object) -> Error:
    return Error(
        "mismatch",
        f"The weights don't fit: {name} has {found}, but the spaces and settings call for {expected}. "
        "Check the spaces (--spaces, --env) and the settings (--set); a custom model needs --code.",
    )


def finish_layer(x: Node, name: str, kind: str, activation: str | None = None) -> Node:
    """Apply the activation, and list the layer in the spec."""
    x.layer = None  # A layer that is activated later is listed once.
    x = ACTIVATIONS[activation or "linear"](x)
    x.layer = Layer(name, kind, x.shape, activation)
    return x


def linear(x: Node, name: str, kernel: Array, bias: Array | None = None) -> Node:
    if kernel.ndim != 2 or kernel.shape[1] != x.shape[-1]:
        raise shape_mismatch(name, f"the shape {kernel.shape} (outputs, inputs)", f"{x.shape[-1]} inputs")
    offset = _bias(name, bias, len(kernel))
    if len(x.shape) == 1:
        return apply("Gemm", x, weight(f"{name}.weight", kernel), offset, shape=(len(kernel),), transB=1)
    rows = apply("Reshape", x, literal([-1, x.shape[-1]]), shape=x.shape[-1:])
    shape = (*x.shape[:-1], len(kernel))
    return apply("Reshape", linear(rows, name, kernel, bias), literal([-1, *shape]), shape=shape)


def dense(x: Node, name: str, kernel: Array, bias: Array | None, activation: str = "linear") -> Node:
    return finish_layer(linear(x, name, kernel, bias), name, "dense", activation)


def conv(
    x: Node,
    name: str,
    kernel: Array,
    bias: Array | None,
    stride: tuple[int, int],
    pads: list[int],
    activation: str,
) -> Node:
    """Apply a convolution.

    `x` is [channels, height, width], and `pads` is top, left, bottom, right.
    """
    if kernel.ndim != 4 or kernel.shape[1] != x.shape[0]:
        raise shape_mismatch(
            name, f"the shape {kernel.shape} (outputs, inputs, height, width)", f"{x.shape[0]} inputs"
        )
    size = [
        (x.shape[1 + at] + pads[at] + pads[at + 2] - kernel.shape[2 + at]) // stride[at] + 1 for at in (0, 1)
    ]
    if min(size) < 1:
        raise shape_mismatch(
            name, f"a kernel of {kernel.shape[2:]}", f"one that fits an image of {x.shape[1:]}"
        )
    if min(pads) < 0:  # Torch crops where its padding is negative; ONNX's Conv can't.
        margins = literal([0, 0, *pads[:2], 0, 0, *pads[2:]])
        x, pads = apply("Pad", x, margins), [0] * 4
    parameters = weight(f"{name}.weight", kernel), _bias(name, bias, len(kernel))
    y = apply("Conv", x, *parameters, shape=(len(kernel), *size), strides=stride, pads=pads)
    return finish_layer(y, name, "conv", activation)


def channels_first(image: Node) -> Node:
    return transpose(cast(image), 2, 0, 1)


def channels_last(image: Node) -> Node:
    return transpose(image, 1, 2, 0)


def layer_norm(
    x: Node, name: str, scale: Array, bias: Array, epsilon: float, activation: str = "linear"
) -> Node:
    """Normalize over the last axes, as many as `scale` has."""
    if not scale.ndim or scale.shape != x.shape[-scale.ndim :] or bias.shape != scale.shape:
        raise shape_mismatch(name, f"the shape {scale.shape}", x.shape)
    parameters = weight(f"{name}.weight", scale), weight(f"{name}.bias", bias)
    y = apply("LayerNormalization", x, *parameters, axis=-scale.ndim, epsilon=epsilon)
    return finish_layer(y, name, "layer_norm", activation)


def standardize(x: Node, name: str, mean: Array, scale: Array, limit: float | None) -> Node:
    """Subtract the mean, divide by the scale and clip.

    It works in float64, since float32 loses everything on a large mean with a small deviation.
    """
    if mean.size != x.size or scale.size != x.size:
        raise shape_mismatch("the observation filter", f"{mean.size} entries", x.size)
    y = cast(x, "float64") - weight(f"{name}.mean", mean.reshape(x.shape), "float64")
    y = cast(y / weight(f"{name}.scale", scale.reshape(x.shape), "float64"))
    if limit:
        y = clip(y, -limit, limit)
        y.constants["filter_clip"] = float(limit)
    return finish_layer(y, name, "filter")


def encode_leaf(x: Node, leaf: Leaf) -> Node:
    """Return a flat float32 vector: one-hot for a Discrete and for each entry of a MultiDiscrete."""
    if isinstance(leaf, Discrete):
        return one_hot(x, leaf.n, leaf.start)
    if isinstance(leaf, MultiDiscrete):
        return concat(flatten(one_hot(x[at : at + 1], count)) for at, count in enumerate(leaf.nvec))
    return flatten(cast(x))


def scalar(x: Node) -> Node:
    if x.size != 1:
        raise shape_mismatch("the value head", f"{x.size} outputs", 1)
    return reshape(x)


def _bias(name: str, bias: Array | None, width: int) -> Node | None:
    if bias is not None and bias.shape != (width,):
        raise shape_mismatch(name, f"a bias of {bias.shape}", (width,))
    return None if bias is None else weight(f"{name}.bias", bias)
