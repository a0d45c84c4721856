"""MeanStdFilter, frozen at the checkpoint's statistics."""

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.stored import Filter
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.settings import Settings
from rlexport.exporter.graph.layers import shape_mismatch, standardize
from rlexport.exporter.graph.nodes import cast
from rlexport.exporter.graph.transforms import Feature, Features, map_features, members, numbers
from rlexport.formats.spaces import Array, Box, Discrete, MultiDiscrete


def apply_filter(
    features: Features, stored: Filter, context: Context, training: dict[str, Array], name: str = "filter"
) -> Features:
    """Apply a stored MeanStdFilter, and put into `training` what it needs to go on learning."""
    settings, every = context.settings, members(features)
    if len(every) != len(stored.means):
        raise shape_mismatch("the observation filter", f"{len(stored.means)} parts", len(every))
    if stored.count == 1:
        raise Error(
            "no-weights", "The saved MeanStdFilter has seen one observation, which gives no deviation."
        )
    if stored.count == 0 and settings.is_given("observation_filter"):
        if settings.stated("observation_filter") == "NoFilter":
            return features
    elif stored.count == 0:
        context.notes.assume(
            "The saved MeanStdFilter has seen no observations, so it only multiplies them hugely, as it would in "
            "RLlib. That is useless: the run was offline, or the workers' statistics were never merged. "
            "observation_filter=NoFilter leaves it out.",
            "--set observation_filter=MeanStdFilter",
        )
    training[f"{name}.count"] = np.array(stored.count, np.int64)
    filtered: dict[int, Feature] = {}
    for index, (feature, mean, squares) in enumerate(
        zip(every, stored.means, stored.sums_of_squares, strict=True)
    ):
        if not isinstance(feature.leaf, Discrete | MultiDiscrete):
            part = name if len(every) == 1 else f"{name}.{index}"
            training |= {f"{part}.mean": mean, f"{part}.sum_of_squares": squares}
            filtered[id(feature)] = _filter_leaf(feature, part, stored, mean, squares, settings)
    return map_features(features, lambda feature: filtered.get(id(feature), feature))


def _filter_leaf(
    feature: Feature, name: str, stored: Filter, mean: Array, squares: Array, settings: Settings
) -> Feature:
    if not (np.isfinite(mean).all() and np.isfinite(squares).all() and (squares >= 0).all()):
        raise Error(
            "not-finite",
            "The observation filter's statistics hold NaN or infinity. Convert an earlier checkpoint.",
        )
    variance = squares / max(stored.count - 1, 1)
    scale = np.sqrt(variance.astype(settings.rule("filter_variance_dtype"))) + settings.rule("filter_epsilon")
    node = standardize(
        feature.node,
        name,
        mean if stored.demean else np.zeros_like(mean),
        scale if stored.destd else np.ones_like(scale),
        stored.clip,
    )
    leaf = feature.leaf
    if not (isinstance(leaf, Box) and leaf.is_float) and settings.rule("filter_keeps_dtype"):
        if isinstance(leaf, Box) and not leaf.dtype.startswith("int"):
            raise Error(
                "unsupported",
                f"MeanStdFilter on {leaf} is not supported: RLlib casts the result back to {leaf.dtype}, "
                "and what that makes of a negative number depends on the processor.",
            )
        node = cast(cast(node, "int64"))  # RLlib casts back, and so drops the fraction.
    elif isinstance(leaf, Box) and leaf.dtype == "float16" and settings.rule("filter_keeps_dtype"):
        node = cast(cast(node, "float16"))
    return numbers(node)
