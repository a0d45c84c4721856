"""The steps before and after the network, which all frontends share.

A transform takes features, which are graph nodes with their spaces, nested as the observation or the action is.
It returns new ones. A frontend lists the transforms that training applied, in their order.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.graph.distributions import raw_action
from rlexport.exporter.graph.layers import encode_leaf
from rlexport.exporter.graph.nodes import (
    Node,
    cast,
    clip,
    concat,
    flatten,
    graph_input,
    reshape,
    transpose,
    weight,
)
from rlexport.exporter.graph.recurrent import earlier, previous_reward, window
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import (
    Box,
    Dict,
    Discrete,
    KeyPath,
    Leaf,
    Space,
    Tuple,
    leaves,
    nest,
    tensor_dtype,
)


@dataclass(frozen=True)
class Feature:
    node: Node
    leaf: Leaf
    bounds: tuple[Node, Node] | None = None  # A Box action's, as weights that its transforms share.


Features: TypeAlias = "Feature | dict[str, Features] | tuple[Features, ...]"
Transform: TypeAlias = Callable[[Features], Features]


class FeatureDict(dict[str, Features]):
    """A Dict's features in the order of its space, where code that iterates over the dict may get another.

    `source` is the path of the environment's dict that decides that order. `order` is known once code made the dict.
    """

    def __init__(
        self, items: Mapping[str, Features], source: KeyPath | None = None, order: tuple[str, ...] = ()
    ) -> None:
        super().__init__(items)
        self.source, self.order = source, order


def apply_transforms(features: Features, transforms: Iterable[Transform]) -> Features:
    for transform in transforms:
        features = transform(features)
    return features


def observed(space: Space) -> Features:
    features: Features = nest(space, (Feature(observation_input(*item), item[1]) for item in leaves(space)))
    return features


def numbers(node: Node) -> Feature:
    """Return a computed tensor, as an unbounded Box."""
    return Feature(node, Box(node.shape, "float64" if node.dtype == "float64" else "float32"))


def members(features: Features, *, sort: bool = True) -> list[Feature]:
    """Return the leaves, by sorted key as RLlib's tree functions have them, or in the space's own order."""
    if isinstance(features, Feature):
        return [features]
    items = features
    if isinstance(features, dict):
        items = tuple(features[key] for key in (sorted(features) if sort else features))
    assert isinstance(items, tuple)
    return [member for item in items for member in members(item, sort=sort)]


def space_of(features: Features) -> Space:
    if isinstance(features, dict):
        return Dict({key: space_of(item) for key, item in features.items()})
    return Tuple(tuple(map(space_of, features))) if isinstance(features, tuple) else features.leaf


def map_features(features: Features, change: Callable[[Feature], Feature]) -> Features:
    if isinstance(features, dict):
        changed = copy(features)
        changed.update({key: map_features(item, change) for key, item in features.items()})
        return changed
    if isinstance(features, tuple):
        return tuple(map_features(item, change) for item in features)
    return change(features)


def encoded(feature: Feature, *, respects_start: bool = False) -> Node:
    """Return a flat float32 vector, one-hot where the space is discrete."""
    if isinstance(feature.leaf, Discrete) and feature.leaf.start and not respects_start:
        raise Error(
            "unsupported",
            f"The observation {feature.leaf} is not supported: this RLlib ignores `start` when it makes it one-hot.",
        )
    return encode_leaf(feature.node, feature.leaf)


def observation_input(path: KeyPath, leaf: Leaf) -> Node:
    return graph_input(tensor_name("observation", path), leaf.shape, tensor_dtype(leaf))


# Observation transforms.


def flatten_observation(features: Features) -> Features:
    """Join the members by sorted key, with the discrete ones one-hot."""
    return numbers(concat(encoded(member) for member in members(features)))


def concatenate(features: Features, dtype: str) -> Features:
    """Join the members as they are, in the space's own order."""
    return numbers(concat(flatten(cast(member.node, dtype)) for member in members(features, sort=False)))


def stack_frames(image: Feature, count: int) -> Features:
    """Join the last `count` images along their channels, which come last."""
    height, width, channels = image.node.shape
    frames = window(cast(image.node), "frames", count)
    return numbers(reshape(transpose(frames, 1, 2, 0, 3), height, width, count * channels))


def previous_actions_and_rewards(action_space: Space, actions: int, rewards: int) -> dict[str, Feature]:
    """Return that many of each, oldest first. Before the first step, a one-hot action is all zeros."""
    history = {}
    if actions:
        parts = []
        for at, (path, leaf) in enumerate(leaves(action_space, sort=True)):
            action = encode_leaf(
                raw_action(path, leaf), Discrete(leaf.n) if isinstance(leaf, Discrete) else leaf
            )
            parts.append(flatten(earlier(action, f"previous_actions.{at}", actions)))
        history["actions"] = numbers(concat(parts))
    if rewards:
        history["rewards"] = numbers(window(previous_reward(), "previous_rewards", rewards))
    return history


# Action transforms.


def send_action(
    raw: Mapping[str, Node], space: Space, transforms: Iterable[Transform], sent_space: Space
) -> dict[str, Node]:
    """Return what the environment receives of the policy's own output, by each leaf's name in the graph."""
    named = {tensor_name("action", path): leaf for path, leaf in leaves(space)}
    features = nest(space, (_action_feature(raw[name], name, leaf) for name, leaf in named.items()))
    sent = members(apply_transforms(features, transforms), sort=False)
    names = [tensor_name("action", path) for path, _ in leaves(sent_space)]
    return {
        name: cast(item.node, tensor_dtype(item.leaf)) if isinstance(item.leaf, Box) else item.node
        for name, item in zip(names, sent, strict=True)
    }


def clip_action(features: Features) -> Features:
    """Clip each Box to its bounds."""
    return map_features(
        features, lambda item: replace(item, node=clip(item.node, *item.bounds)) if item.bounds else item
    )


def unsquash_action(features: Features, shifts_integers: bool = True) -> Features:
    """Rescale each bounded Box from [-1, 1] to its bounds. An integer Box's choice is shifted by its lower bound."""

    def unsquash(item: Feature) -> Feature:
        if not (item.bounds and isinstance(item.leaf, Box) and item.leaf.is_bounded):
            return item
        low, high = item.bounds
        if item.leaf.dtype in ("float32", "float64"):
            return replace(item, node=clip((item.node + 1) * (high - low) / 2 + low, low, high))
        return replace(item, node=item.node + low) if shifts_integers and not item.leaf.is_float else item

    return map_features(features, unsquash)


def _action_feature(raw: Node, name: str, leaf: Leaf) -> Feature:
    if not isinstance(leaf, Box):
        return Feature(raw, leaf)
    dtype, (low, high) = (
        "float64" if leaf.dtype == "float64" or not leaf.is_float else "float32",
        leaf.bounds(),
    )
    with np.errstate(over="ignore"):
        bounds = weight(f"{name}.low", low, dtype), weight(f"{name}.high", high, dtype)
    return Feature(cast(raw, dtype), leaf, bounds)
