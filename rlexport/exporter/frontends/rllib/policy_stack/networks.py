"""Each family of algorithms on the Policy stack."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES, Family
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.policy_stack.catalog import build_model
from rlexport.exporter.frontends.rllib.policy_stack.continuous_control import crr, ddpg, sac
from rlexport.exporter.frontends.rllib.policy_stack.exploration import exploration_tensors
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.maddpg import maddpg
from rlexport.exporter.frontends.rllib.policy_stack.model import Model
from rlexport.exporter.frontends.rllib.policy_stack.q_learning import dqn, simple_q
from rlexport.exporter.frontends.rllib.weights import Weights
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.formats.spaces import Box, Space, leaves

# A flat vector holds whatever the loss touched, in an order that is known only for these.
_KNOWN_WHEN_FLAT = ("PPO", "PG", "A2C", "A3C", "DQN", "APEX", "ES", "ARS")


def _policy_gradient(model: Model, inputs: ModelInput, space: Space) -> Network:
    output = build_model(model, inputs, space, ActionDistribution().width(space))
    return Network(output.result, output.value)


def _actor_critic(model: Model, inputs: ModelInput, space: Space) -> Network:
    network = _policy_gradient(replace(model, has_value=True), inputs, space)
    if model.context.settings.algorithm == "APPO":
        model.weights.explain("$^", ".*", keep=True)  # The target network.
    return network


def _evolution(model: Model, inputs: ModelInput, space: Space) -> Network:
    if not all(isinstance(leaf, Box) and leaf.is_float for _, leaf in leaves(space)):
        model.context.notes.deviate(
            "RLlib samples this algorithm's discrete actions even in evaluation. Here it is the likeliest."
        )
    distribution = ActionDistribution("deterministic")
    if not isinstance(space, Box) and any(
        isinstance(leaf, Box) and leaf.is_float for _, leaf in leaves(space)
    ):
        model.context.notes.deviate(
            "RLlib samples a Gaussian for each Box inside a nested action. Here it is the mean."
        )
        distribution = ActionDistribution()
    return Network(
        build_model(model, inputs, space, distribution.width(space)).result, distribution=distribution
    )


_NETWORKS: dict[Family, Callable[[Model, ModelInput, Space], Network]] = {
    "actor-critic": _actor_critic,
    "policy-gradient": _policy_gradient,
    "dqn": dqn,
    "simple-q": simple_q,
    "sac": sac,
    "ddpg": ddpg,
    "crr": crr,
    "maddpg": maddpg,
    "evolution": _evolution,
}


def policy_network(context: Context, weights: Weights, inputs: ModelInput, space: Space) -> Network:
    algorithm = context.settings.algorithm
    if FAMILIES[algorithm] not in _NETWORKS:
        raise Error("unsupported", f"{algorithm} is not supported in a Policy checkpoint.")
    if isinstance(context.stored.weights, np.ndarray) and algorithm not in _KNOWN_WHEN_FLAT:
        raise Error(
            "unsupported", f"{algorithm} is not supported in the flat weight vectors of Ray before 0.7.7."
        )
    network = _NETWORKS[FAMILIES[algorithm]](Model(context, weights), inputs, space)
    # Value layers that nothing reads: under a wrapper, in a member's network, or in an algorithm with no value.
    weights.explain(r"(.*\.)?(_value_branch(_separate)?|value_layer)\..*", "$^")
    weights.explain(*exploration_tensors(context))
    return network
