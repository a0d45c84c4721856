"""An LSTM's tensors, which both of RLlib's stacks take from their framework."""

from rlexport.exporter.describing.weights import Slot, Weights, tf_name
from rlexport.formats.spaces import Array


def lstm_weights(weights: Weights, torch: str, inputs: int, width: int) -> tuple[Array, Array, Array]:
    def take(torch_part: str, tf_part: str, *shape: int) -> Array:
        names = rf"{torch}\.{torch_part}_l0", tf_name("lstm_cell|lstm", tf_part)
        return weights.take(Slot(*names, shape, "tensorflow" if len(shape) == 2 else "neither"))

    kernel = take("weight_ih", "kernel", 4 * width, inputs)
    recurrent = take("weight_hh", "recurrent_kernel", 4 * width, width)
    bias = take("bias_ih", "bias", 4 * width)
    return kernel, recurrent, bias + take("bias_hh", "", 4 * width) if weights.is_torch else bias
