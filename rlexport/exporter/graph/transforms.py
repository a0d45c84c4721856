"""Observations on their way to the network: graph nodes, nested as their space is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from rlexport.errors import Error
from rlexport.exporter.graph.ir import observation_input
from rlexport.exporter.graph.layers import encode_leaf
from rlexport.exporter.graph.nodes import Node
from rlexport.formats.spaces import Box, Discrete, Leaf, Space, leaves, nest


@dataclass(frozen=True)
class Feature:
    node: Node
    leaf: Leaf


Features: TypeAlias = "Feature | dict[str, Features] | tuple[Features, ...]"


def observed(space: Space) -> Features:
    features: Features = nest(space, (Feature(observation_input(*item), item[1]) for item in leaves(space)))
    return features


def numbers(node: Node) -> Feature:
    """A computed tensor, as an unbounded Box."""
    return Feature(node, Box(node.shape, "float64" if node.dtype == "float64" else "float32"))


def members(features: Features, *, sort: bool = True) -> list[Feature]:
    """The leaves, by sorted key as RLlib's tree functions have them, or in the space's own order."""
    if isinstance(features, Feature):
        return [features]
    items = features
    if isinstance(features, dict):
        items = tuple(features[key] for key in (sorted(features) if sort else features))
    assert isinstance(items, tuple)
    return [member for item in items for member in members(item, sort=sort)]


def map_features(features: Features, change: Callable[[Feature], Feature]) -> Features:
    if isinstance(features, dict):
        return {key: map_features(item, change) for key, item in features.items()}
    if isinstance(features, tuple):
        return tuple(map_features(item, change) for item in features)
    return change(features)


def encoded(feature: Feature, *, respects_start: bool = False) -> Node:
    """A flat float32 vector, one-hot where the space is discrete."""
    if isinstance(feature.leaf, Discrete) and feature.leaf.start and not respects_start:
        raise Error(
            "unsupported",
            f"The observation {feature.leaf} is not supported: this RLlib ignores `start` when it makes it one-hot.",
        )
    return encode_leaf(feature.node, feature.leaf)
