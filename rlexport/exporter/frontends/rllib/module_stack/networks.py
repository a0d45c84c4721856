"""Each family of algorithms as an RLModule."""

from collections.abc import Callable

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES, Family
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.module_stack.dreamer import dreamer
from rlexport.exporter.frontends.rllib.module_stack.parts import Parts
from rlexport.exporter.frontends.rllib.shared_layers import action_count, q_network
from rlexport.exporter.frontends.rllib.weights import Weights
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.layers import scalar
from rlexport.exporter.graph.nodes import Node
from rlexport.exporter.graph.transforms import Feature, Features
from rlexport.formats.spaces import Box, Discrete, MultiDiscrete, Space


def _actor_critic(parts: Parts, x: Node, space: Space) -> Network:
    weights, width, gaussian = parts.weights, ActionDistribution().width(space), isinstance(space, Box)
    if weights.has(r"_?encoder\.(net|tokenizer)\..*", "", parts.context.settings.algorithm == "BC"):
        features = parts.encoder(x, "actor", "_?encoder")
        return Network(parts.action_head(features, "(_pi_head|pi)", width, gaussian=gaussian))
    shared = parts.context.settings.flag("model.vf_share_layers")
    features = critic_features = parts.encoder(x, "actor", r"encoder\.(actor_encoder|encoder)")
    if weights.has(r"encoder\.critic_encoder\..*", "", not shared):
        critic_features = parts.encoder(x, "critic", r"encoder\.critic_encoder")
    dist_inputs = parts.action_head(features, "pi", width, gaussian=gaussian)
    # An EnvRunner's copy has no value head.
    value = (
        scalar(parts.head(critic_features, "critic.head", "vf", 1))
        if weights.has(r"vf\..*", "", True)
        else None
    )
    weights.explain(
        r"_?old_(encoder|pi)\..*", ".*" if parts.context.settings.algorithm == "APPO" else "$^", keep=True
    )
    return Network(dist_inputs, value)


def _dqn(parts: Parts, x: Node, space: Space) -> Network:
    settings, actions = parts.context.settings, action_count(space)
    atoms = settings.size("model.num_atoms", 1)
    features = parts.encoder(x, "actor", "encoder")
    advantages = parts.head(features, "advantage", "af", actions * atoms)
    state_value = (
        parts.head(features, "state_value", "vf", 1) if settings.flag("model.dueling", True) else None
    )
    parts.weights.explain(r"_?target_.*|(af|vf|encoder)_target\..*|target_encoder\..*", "$^", keep=True)
    parts.weights.explain(r".*\.(weight|bias)_(sigma|epsilon)", "$^")  # Noisy layers are quiet in inference.
    support = settings.number("model.v_min", -10.0), settings.number("model.v_max", 10.0), atoms
    return q_network(
        advantages,
        state_value,
        actions,
        support,
        settings.rule("module_dueling_axis") if atoms > 1 else "actions",
    )


def _sac(parts: Parts, x: Node, space: Space) -> Network:
    # With exploration off, this stack takes the Gaussian's mean and skips the tanh.
    distribution = ActionDistribution("squashed-gaussian", squashes_mode=False)
    dist_inputs = parts.action_head(
        parts.encoder(x, "actor", "pi_encoder"), "pi", distribution.width(space), gaussian=False
    )
    parts.weights.explain(r"(target_)?(qf|vf)\w*\..*", "$^", keep=True)
    return Network(dist_inputs, distribution=distribution)


_NETWORKS: dict[Family, Callable[[Parts, Node, Space], Network]] = {
    "actor-critic": _actor_critic,
    "dqn": _dqn,
    "sac": _sac,
    "dreamer": dreamer,
}


def module_network(context: Context, weights: Weights, features: Features, space: Space) -> Network:
    algorithm = context.settings.algorithm
    if FAMILIES[algorithm] not in _NETWORKS:
        raise Error("unsupported", f"{algorithm} is not supported as an RLModule.")
    if not isinstance(features, Feature) or isinstance(features.leaf, Discrete | MultiDiscrete):
        raise Error(
            "unsupported", "RLlib's default encoders take a Box, and no connector makes this observation one."
        )
    return _NETWORKS[FAMILIES[algorithm]](Parts(context, weights), features.node, space)
