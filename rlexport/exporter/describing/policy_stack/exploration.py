"""What an exploration strategy adds to a policy's weights."""

from rlexport.exporter.describing.context import Context
from rlexport.exporter.describing.weights import Weights
from rlexport.exporter.reading.records import class_name
from rlexport.formats.errors import Error

# With exploration off, these all leave the distribution's mode alone.
EXPLORATIONS = {
    "", "StochasticSampling", "EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ", "Random", "GaussianNoise",
    "PerWorkerGaussianNoise", "OrnsteinUhlenbeckNoise", "PerWorkerOrnsteinUhlenbeckNoise", "ParameterNoise",
    "Curiosity", "RE3",
}  # fmt: skip


def exploration(context: Context) -> str:
    """The strategy's name, without its module if that is RLlib's."""
    name = class_name(context.settings.get("exploration_config.type")) or ""
    return name.rpartition(".")[2] if name.startswith("ray.rllib.utils.exploration") else name


def adds_layer_norm(context: Context) -> bool:
    if context.settings.flag("parameter_noise"):
        raise Error("unsupported", "The parameter_noise option of Ray before 0.8.5 is not supported.")
    return exploration(context) == "ParameterNoise"


def explain_exploration(context: Context, weights: Weights) -> None:
    weights.explain(r"_curiosity_\w+\..*", ".*" if exploration(context) in ("Curiosity", "RE3") else "$^")
