"""Which connectors ran, and in which order, in Ray 2.33 to 2.38, whose pipelines don't list them.

Each folder records the space that its connector takes. So a connector ran if another one takes its result,
and else its folder is left from an earlier save.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import COPY_AGAIN, quoted
from rlexport.formats.spaces import Box, Leaf, flat_size

FILTER = "MeanStdFilter"
_FLATTEN, _HISTORY, _STACK = "FlattenObservations", "PrevActionsPrevRewards", "FrameStacking"
_ENLARGING = {_STACK, _HISTORY}
_OPTIONAL = {FILTER, _FLATTEN, *_ENLARGING}


@dataclass(frozen=True)
class ConnectorFolder:
    path: Path
    is_custom: bool
    takes: list[Leaf]  # The leaves of its observation space, or of every agent's.

    @property
    def is_optional(self) -> bool:
        """Whether only the user's config adds it. Every save writes the others again."""
        return self.is_custom or self.path.name in _OPTIONAL


def without_leftovers(
    saved: list[ConnectorFolder], given: list[Leaf], *, has_own: bool, is_multi_agent: bool
) -> list[ConnectorFolder]:
    """Return the folders that the last save may have written, but for the filter's, which `filter_ran` judges.

    `given` is what the pipeline takes, and `has_own` is whether the config adds connectors to the usual ones.
    """
    stale = {FILTER} if is_multi_agent else {FILTER, "AgentToModuleMapping"}
    live = [item for item in saved if item.path.name not in stale and (has_own or not item.is_optional)]
    if not any(item.is_custom for item in live):
        results = [_size(item.takes) for item in live if not item.is_optional]
        if results and max(results) == _size(given):
            live = [item for item in live if item.path.name not in _ENLARGING]
    if not any(_has_bound(item.takes, math.inf) for item in saved if item.path.name != _FLATTEN):
        live = [item for item in live if item.path.name != _FLATTEN]  # Its result has no bounds.
    return live


def filter_ran(
    folder: Path, clip: float | None, others: list[ConnectorFolder], given: list[Leaf], *, has_own: bool
) -> bool | None:
    """Return whether a filter is of the last save, or None if it is likely and the files can't tell.

    Its result is bounded by its clip value. That shows nothing where the observation has such bounds anyway.
    """
    bound = clip or math.inf
    optional = {item.path.name for item in others if item.is_optional}
    if any(_has_bound(item.takes, bound) for item in others):
        if not (_has_bound(given, bound) or (not clip and optional)):
            return True
        if clip and any(_has_bound(item.takes, bound) for item in others if not item.is_optional):
            optional.discard(_FLATTEN)  # Without a filter after it, no bounds would reach the module.
        return None if optional else has_own  # The config's own connectors can then be only the filter.
    if {_FLATTEN, _HISTORY} <= optional:
        # The filter may have fed one of two FlattenObservations, which share a folder.
        raise Error(
            "unsupported",
            f"The files don't tell whether {quoted(folder)} is left from an earlier save. If the last run had "
            "no MeanStdFilter, convert a copy without that folder.",
        )
    return False


def in_running_order(live: list[ConnectorFolder], given: list[Leaf], clip: float | None) -> list[Path]:
    """Return the folders, with RLlib's optional connectors first and as they ran. `clip` is the filter's."""
    steps = {item.path.name: item for item in live if item.is_optional and not item.is_custom}
    order = [_HISTORY, _FLATTEN, _STACK]
    first = {name for name, item in steps.items() if Counter(item.takes) == Counter(given)}
    if FILTER in steps:
        takes = steps[FILTER].takes
        is_last = any(
            _has_bound(item.takes, clip or math.inf) and _shapes(item.takes) == _shapes(takes)
            for item in live
            if not item.is_optional
        )
        is_early = FILTER in first or (_HISTORY in steps and _size(takes) == _size(given))
        order.insert(0 if is_early else 2 if is_last else 1, FILTER)
    if _HISTORY in steps and not first & {FILTER, _HISTORY}:
        order.insert(0, _FLATTEN)  # Two of a class share a folder.
    others = [item.path for item in live if item.path.name not in steps]
    return [steps[name].path for name in order if name in steps] + others


def require_no_lost_filter(pipeline: Path, live: list[ConnectorFolder], given: list[Leaf]) -> None:
    """Refuse a pipeline that lacks its filter's folder, although a connector takes a filter's clipped result."""
    taken = _clip_values(leaf for item in live for leaf in item.takes)
    if taken - _clip_values(given) and not any(item.is_custom for item in live):
        raise Error(
            "corrupt", f"{quoted(pipeline)} had a MeanStdFilter, whose folder is missing. {COPY_AGAIN}"
        )


def _size(leaves: Iterable[Leaf]) -> int:
    return sum(map(flat_size, leaves))


def _shapes(leaves: Iterable[Leaf]) -> list[tuple[int, ...]]:
    return sorted(leaf.shape for leaf in leaves)


def _has_bound(leaves: Iterable[Leaf], bound: float) -> bool:
    boxes = (leaf for leaf in leaves if isinstance(leaf, Box))
    return any(np.allclose(np.abs(box.bounds()), bound if box.is_float else np.floor(bound)) for box in boxes)


def _clip_values(leaves: Iterable[Leaf]) -> set[float]:
    """Return each c for which one of these is a Box from -c to c."""
    bounds = (leaf.bounds() for leaf in leaves if isinstance(leaf, Box))
    sizes = (np.unique([-low, high]) for low, high in bounds)
    return {float(size[0]) for size in sizes if len(size) == 1 and np.isfinite(size[0])}
