"""Artifacts made from a description, for spaces and numbers that no fixture has."""

import numpy as np

from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.layers import dense, encode_leaf
from rlexport.exporter.graph.nodes import concat
from rlexport.exporter.graph.transforms import observation_input
from rlexport.exporter.graph.writing import seal, write_graphs
from rlexport.formats.spaces import leaves
from rlexport.formats.spec import Source


def linear_policy(folder, observation_space, action_space, bias, *, name=None, **details):
    """An artifact with one `linear_ir`. `name` stands for any foreign name."""
    policy = linear_ir(observation_space, action_space, bias, **details)
    return artifact_of(folder, {name or "default_policy": policy}, name)


def linear_ir(observation_space, action_space, bias, *, slope=0.0, rule=None, **facts):
    """Its distribution's inputs are `bias + slope * sum(observation)`."""
    features = concat(
        encode_leaf(observation_input(path, leaf), leaf) for path, leaf in leaves(observation_space)
    )
    kernel = np.full((len(bias), features.size), np.reshape(slope, (-1, 1)), np.float32)
    dist_inputs = dense(features, "actor.head", kernel, np.array(bias, np.float32))
    return PolicyIR(observation_space, action_space, dist_inputs, None, rule or ActionDistribution(), **facts)


def artifact_of(folder, policies, env=None):
    source = Source("checkpoint", "module", "PPO", "torch", env=env)
    folder.mkdir(parents=True)
    seal(folder, write_graphs(folder, ArtifactIR(source, policies)))
    return folder
