"""The connectors that prepare observations as the artifact does, and the filter's statistics."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.formats.spaces import Box
from rlexport.workflows.warm_start.source import SourcePolicy

FILTER = "MeanStdFilter"
EPSILON = 1e-6  # What today's filter adds to the standard deviation. Before Ray 1.10 it was 1e-8.


def filter_names(source: SourcePolicy) -> list[str]:
    """Return the filter layers' names: "filter" for one tensor, else one for each Box of a nested observation."""
    return [layer.name for layer in source.spec.layers if layer.kind == "filter"]


def connector_plan(source: SourcePolicy) -> list[tuple[str, dict[str, Any]]]:
    """Return each connector's class name and arguments, in order."""
    space, names = source.spec.observation_space, filter_names(source)
    is_vector = isinstance(space, Box) and len(space.shape) == 1 and space.dtype == "float32"
    plan: list[tuple[str, dict[str, Any]]] = [] if is_vector else [("FlattenObservations", {})]
    if names:
        # A filter on a Box goes first too: flattening would round a float64 observation before it.
        is_first = names != ["filter"] or (isinstance(space, Box) and space.is_float)
        plan.insert(0 if is_first else len(plan), (FILTER, _filter_arguments(source)))
    return plan


def build_connectors(plan: list[tuple[str, dict[str, Any]]]) -> Any:
    """Return the function that makes the connectors.

    RLlib stores it with the config. It is pickled by value, so that checkpoints need no rlexport.
    """

    def connectors(env: Any = None, spaces: Any = None, device: Any = None) -> list[Any]:
        module = import_module("ray.rllib.connectors.env_to_module")
        return [getattr(module, name)(**arguments) for name, arguments in plan]

    return connectors


def load_filter(source: SourcePolicy, pipeline: Any, agents: list[Any]) -> None:
    """Put the statistics into a pipeline's filter, for these agents. A lone agent's id is None."""
    names = filter_names(source)
    found = [connector for connector in pipeline.connectors if type(connector).__name__ == FILTER]
    if len(found) != bool(names):
        raise Error(
            "mismatch",
            f"The artifact has {'a' if names else 'no'} {FILTER}, and the algorithm's connectors have {len(found)}.",
        )
    for connector in found:
        connector.get_state()  # It makes its filters on first use.
        for agent in agents:
            parts = import_module("tree").flatten(connector._filters[agent].running_stats)
            for index, statistics in enumerate(parts):
                name = "filter" if len(parts) == 1 else f"filter.{index}"
                if name in names and source.weights[f"{name}.mean"].size == statistics.mean_array.size:
                    _load_statistics(source, name, statistics)


def _load_statistics(source: SourcePolicy, name: str, statistics: Any) -> None:
    count, shape = int(source.training["filter.count"].item()), statistics.mean_array.shape
    squares = source.training[f"{name}.sum_of_squares"].astype(np.float64)
    if _filter_arguments(source)["de_std_to_one"]:  # The same divisor, whatever the old release added.
        squares = np.maximum(source.weights[f"{name}.scale"] - EPSILON, 0) ** 2 * max(count - 1, 0)
    statistics.num_pushes, statistics.sum_sq_diff_array = count, squares.reshape(shape)
    statistics.mean_array = source.training[f"{name}.mean"].astype(np.float64).reshape(shape)
    # What runners add to the shared statistics. They have seen nothing yet, and count on from this mean.
    statistics.num_pushes_delta, statistics.sum_sq_diff_delta_array = 0, np.zeros(shape)
    statistics.mean_delta_array = statistics.mean_array.copy()


def _filter_arguments(source: SourcePolicy) -> dict[str, Any]:
    names, weights = filter_names(source), source.weights
    return {
        "de_mean_to_zero": all(
            np.array_equal(weights[f"{name}.mean"].ravel(), source.training[f"{name}.mean"].ravel())
            for name in names
        ),
        "de_std_to_one": any((weights[f"{name}.scale"] != 1).any() for name in names),
        "clip_by_value": source.constants.get("filter_clip", math.inf),
    }
