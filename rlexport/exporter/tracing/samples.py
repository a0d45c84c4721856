"""Inputs to check a trace on: observations of every kind, after the steps that come before the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlexport.exporter.graph.lowering import in_order
from rlexport.exporter.graph.nodes import Node
from rlexport.exporter.tracing.evaluation import NodeRunner
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Leaf, Space, leaves
from rlexport.formats.spaces.sampling import sample_leaf
from rlexport.isolation.guest.tracing.nests import Path

_MOST_ROWS, _FEWEST_ROWS = 96, 24
_MOST_NUMBERS = 2**21
_NO_REAL_BOUND = 1e6


def draw_samples(inputs: Mapping[Path, Node], observations: Space, actions: Space) -> dict[Path, Array]:
    random = np.random.default_rng(0)
    numbers = sum(node.size for node in inputs.values())
    rows = int(np.clip(_MOST_NUMBERS // numbers, _FEWEST_ROWS, _MOST_ROWS))
    spaces = {tensor_name("observation", path): leaf for path, leaf in leaves(observations)}
    runner = NodeRunner(inputs)
    feed = {}
    for node in runner.inputs:
        if node.name in spaces:
            feed[node.name] = _varied(spaces[node.name], random, rows)
        elif node.name == "state.previous_actions":
            drawn = [
                sample_leaf(leaf, random, rows).reshape(rows, -1) for _, leaf in leaves(actions, sort=True)
            ]
            feed[node.name] = np.resize(np.concatenate(drawn, axis=1), (rows, *node.shape)).astype(node.dtype)
        else:
            feed[node.name] = random.normal(size=(rows, *node.shape)).astype(node.dtype)
    samples = runner.run(feed)
    for path, node in inputs.items():
        # What a filter makes of arbitrary observations may be far from all that the model ever saw.
        if any(item.layer and item.layer.kind == "filter" for item in in_order([node], {})):
            samples[path][::2] = random.normal(size=samples[path][::2].shape)
    return samples


def _varied(leaf: Leaf, random: np.random.Generator, rows: int) -> Array:
    """Each row is of one kind. A mask is a Box that is always at its bounds, and a board one of whole numbers."""
    usual = sample_leaf(leaf, random, rows)
    if not isinstance(leaf, Box):
        return usual
    low, high = leaf.bounds()
    low = np.maximum(low, 0) if leaf.dtype.startswith("uint") else low
    lowest, highest = (np.where(np.abs(bound) < _NO_REAL_BOUND, bound, usual) for bound in (low, high))
    corners = np.where(random.random(usual.shape) < 0.5, lowest, highest)
    normal = random.normal(size=usual.shape)
    kinds: list[Any] = [usual, usual, corners, corners, lowest, highest, 0 * normal, (3 * normal).round()]
    kinds += [np.abs(usual), -np.abs(usual), normal / 10, normal, 10 * normal, 100 * normal]
    chosen = np.stack([kinds[kind][row] for row, kind in enumerate(random.integers(len(kinds), size=rows))])
    varied: Array = np.clip(chosen if leaf.is_float else chosen.round(), low, high).astype(usual.dtype)
    return varied
