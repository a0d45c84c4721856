"""Observation filters, under each of the field names that releases have used."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.stored import Filter
from rlexport.exporter.safe_load.arrays import as_array
from rlexport.exporter.safe_load.limits import Budget
from rlexport.exporter.safe_load.stubs import Stub, kind_of

_PACKAGE = "ray.rllib.utils.filter."
_STATISTICS = ("running_stats", "rs")
_COUNT = ("num_pushes", "_n")
_MEAN = ("mean_array", "_M")
_SUM_OF_SQUARES = ("sum_sq_diff_array", "std_array", "_S")  # `std_array` never held a deviation.
_DEMEAN = ("demean", "de_mean_to_zero")
_DESTD = ("destd", "de_std_to_one")
_CLIP = ("clip", "clip_by_value")


def read_filter(stored: object) -> Filter | None:
    """Read a pickled filter object. None means that it changes nothing."""
    name = stored.name if isinstance(stored, Stub) else None
    if stored is None or name == f"{_PACKAGE}NoFilter":
        return None
    if isinstance(stored, Stub) and name in (
        f"{_PACKAGE}MeanStdFilter",
        f"{_PACKAGE}ConcurrentMeanStdFilter",
    ):
        return read_filter_state(stored.attributes)
    raise Error(
        "unsupported",
        f"The observation filter {kind_of(stored)} is not supported. Only RLlib's MeanStdFilter is.",
    )


def read_filter_state(fields: dict[Any, Any]) -> Filter:
    """Read a MeanStdFilter's attributes, or the state that a connector makes of them."""
    budget = Budget("a filter")
    leaves = list(_leaves(_field(fields, _STATISTICS), budget, 0))
    counts = {int(_field(leaf, _COUNT)) for leaf in leaves}
    if len(counts - {0}) > 1:  # A leaf that the filter passes through counts nothing.
        raise ValueError("its parts have seen different numbers of observations")
    means, sums = [], []
    for leaf in leaves:
        means.append(as_array(_field(leaf, _MEAN)))
        sums.append(as_array(_field(leaf, _SUM_OF_SQUARES)))
        budget.count(max(means[-1].size, sums[-1].size))
    if [mean.shape for mean in means] != [total.shape for total in sums]:
        raise ValueError("its means and its sums of squares differ in shape")
    if not all(np.isfinite(array).all() for array in means + sums):
        raise Error(
            "not-finite",
            "The observation filter's statistics hold NaN or infinity: the environment gave such an "
            "observation in training. Use an earlier checkpoint.",
        )
    clip = _field(fields, _CLIP)
    return Filter(
        count=max(counts),
        means=means,
        sums_of_squares=sums,
        demean=bool(_field(fields, _DEMEAN)),
        destd=bool(_field(fields, _DESTD)),
        clip=float(clip) if clip else None,  # RLlib takes 0 for no clipping too.
    )


def _field(fields: dict[Any, Any], names: tuple[str, ...]) -> Any:
    return fields[next((name for name in names if name in fields), names[0])]


def _leaves(stored: Any, budget: Budget, depth: int) -> Iterator[dict[Any, Any]]:
    budget.visit(depth)
    if isinstance(stored, Stub):
        yield stored.attributes
    elif isinstance(stored, dict) and "num_pushes" in stored and "mean_array" in stored:
        yield stored
    elif isinstance(stored, dict | list | tuple):
        for item in [stored[key] for key in sorted(stored)] if isinstance(stored, dict) else stored:
            yield from _leaves(item, budget, depth + 1)
    else:
        raise ValueError(f"its statistics are stored as {kind_of(stored)}")
