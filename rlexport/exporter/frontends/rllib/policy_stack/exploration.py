"""What an exploration strategy adds to a policy's weights."""

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.safe_load.stubs import class_name

# With exploration off, these all leave the distribution's mode alone.
EXPLORATIONS = {
    "", "StochasticSampling", "EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ", "Random", "GaussianNoise",
    "PerWorkerGaussianNoise", "OrnsteinUhlenbeckNoise", "PerWorkerOrnsteinUhlenbeckNoise", "ParameterNoise",
    "Curiosity", "RE3",
}  # fmt: skip


def exploration(context: Context) -> str:
    """Return the strategy's name, without its module if that is RLlib's."""
    name = class_name(context.settings.get("exploration_config.type")) or ""
    return name.rpartition(".")[2] if name.startswith("ray.rllib.utils.exploration") else name


def adds_layer_norm(context: Context) -> bool:
    if context.settings.flag("parameter_noise"):
        raise Error("unsupported", "The parameter_noise option of Ray before 0.8.5 is not supported.")
    return exploration(context) == "ParameterNoise"


def exploration_tensors(context: Context) -> tuple[str, str]:
    """Return the torch and TensorFlow names that the strategy's own networks may have among the model's weights.

    Only Curiosity adds any: RE3 keeps its encoder outside the model. TensorFlow's names can't be told from a
    model's, so there only the config shows that there are some.
    """
    return r"_curiosity_\w+\..*", ".*" if exploration(context) == "Curiosity" else "$^"
