"""RLlib's names for activations. Some mean different functions in torch and TensorFlow."""

from rlexport.errors import Error, brief
from rlexport.exporter.graph.layers import ACTIVATIONS
from rlexport.exporter.safe_load.stubs import class_name

_ALIASES = {
    "swish": "silu",
    "identity": "linear",
    "leakyrelu": "leaky_relu_0.01",  # torch.nn.LeakyReLU
    "leaky_relu": "leaky_relu_0.2",  # tf.nn.leaky_relu
}
_FRAMEWORK_MODULES = (
    "torch.nn.modules.",
    "tensorflow.python.ops.",
    "keras.activations.",
    "keras.src.activations.",
)


def activation(key: str, value: object) -> str:
    """Return our name for a config's activation, which is a name, or a framework's own class or function."""
    if value is None:
        return "linear"
    name = class_name(value) or ""
    if name.startswith(_FRAMEWORK_MODULES):
        name = name.rpartition(".")[2]
    name = _ALIASES.get(name.lower(), name.lower())
    if name not in ACTIVATIONS:
        raise Error(
            "unsupported",
            f"The activation {brief(value)} is not supported. If it equals one of "
            f"{', '.join(ACTIVATIONS)}, say so with --set {key}=NAME.",
        )
    return name
