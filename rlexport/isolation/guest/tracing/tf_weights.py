"""Which stored array belongs to which TensorFlow variable."""

from __future__ import annotations

import re
from typing import Any, Dict, List, Tuple

from rlexport.isolation.guest.tracing.messages import TraceRequest
from rlexport.isolation.guest.tracing.traceable import weights_mismatch

_Pairs = List[Tuple[Any, Any]]
_Groups = Dict[str, List[Tuple[str, Any]]]
_OPTIMIZER = re.compile(r".*/(Adam|RMSProp|Momentum)(_\d+)?")


def match(candidates: list[list[Any]], request: TraceRequest, scope: str) -> _Pairs:
    """Pair the first list of variables that fits. Only spare arrays may be left over."""
    weights, spare = request.weights, re.compile(request.spare)
    problems: list[str] = []
    for variables in candidates:
        for pairing in (_by_position,) if isinstance(weights, list) else (_by_name, _by_rank):
            named = [(_short(getattr(item, "path", item.name), re.escape(scope)), item) for item in variables]
            pairs, left = pairing(named, _stored(request))
            found = [f"the checkpoint lacks {name!r}" for name, _, array in pairs if array is None]
            found += [
                f"{name!r} is {array.shape} in the checkpoint and {tuple(variable.shape)} in the model"
                for name, variable, array in pairs
                if array is not None and array.shape != tuple(variable.shape)
            ]
            # Single numbers are the algorithm's coefficients and counters.
            found += [
                f"the model lacks {name!r}"
                for name, array in left
                if array.ndim and not spare.fullmatch(name)
            ]
            if not found:
                return [(variable, array) for _, variable, array in pairs]
            problems = found if not problems or len(found) < len(problems) else problems
    raise weights_mismatch(problems)


def _stored(request: TraceRequest) -> list[tuple[str, Any]]:
    weights = request.weights
    if isinstance(weights, list):
        return [(f"tensor {at}", array) for at, array in enumerate(weights)]
    scope = re.escape(request.policy_id) + r"(_wk\d+)?(_\d+)?"
    stored = [(_short(name, scope), array) for name, array in weights.items()]
    return [(name, array) for name, array in stored if not _OPTIMIZER.fullmatch(name)]


def _short(name: str, scope: str) -> str:
    return re.sub(f"^({scope}/)+|:0$", "", name)


def _by_position(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    arrays = [array for _, array in stored] + [None] * len(variables)
    return [(*item, array) for item, array in zip(variables, arrays)], stored[len(variables) :]


def _by_name(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    left = dict(stored)
    return [(name, variable, left.pop(name, None)) for name, variable in variables], list(left.items())


def _by_rank(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    """Pair variables with stored arrays by the order of their names' counters.

    The counter in `dense_7` depends on what was built before, but its order does not.
    """
    pairs, groups = [], _grouped(stored)
    for key, own in _grouped(variables).items():
        theirs = groups.pop(key) if len(groups.get(key, ())) == len(own) else []
        pairs += _by_position(own, theirs)[0]
    return pairs, [item for group in groups.values() for item in group]


def _grouped(items: list[Any]) -> _Groups:
    groups: _Groups = {}
    for item in sorted(items, key=lambda item: _counters(item[0])):
        groups.setdefault(re.sub(r"(_\d+)+(?=/|$)", "", item[0]), []).append(item)
    return groups


def _counters(name: str) -> list[list[int]]:
    ends = (re.search(r"(_\d+)*$", part) for part in name.split("/"))
    return [[int(number) for number in end[0].split("_")[1:]] for end in ends if end]
