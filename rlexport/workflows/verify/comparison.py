"""An artifact's answers beside RLlib's."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.formats.spaces import Array, Box, Space, leaves
from rlexport.runtime.local import LocalPolicy
from rlexport.runtime.probes import TOLERANCE, row_differences


@dataclass(frozen=True)
class Comparison:
    steps: int
    equal_actions: int
    differences: dict[str, float]  # The largest in each output that both sides gave.
    first_mismatch: str | None
    varies: bool  # Where RLlib answers the same to everything, many a wrong artifact would agree.


def compare(
    policy: LocalPolicy, space: Space, episodes: list[dict[str, Any]], answers: list[list[dict[str, Any]]]
) -> Comparison:
    gaps: dict[str, list[float]] = defaultdict(list)
    first, theirs = None, []
    for where, ours, answer in _steps(policy, episodes, answers):
        found = {"action": _numbers(ours.action, space), "dist_inputs": ours.dist_inputs, "value": ours.value}
        expected = {**answer, "action": _numbers(answer["action"], space)}
        theirs.append(np.concatenate([expected["action"], expected.get("dist_inputs", [])]))
        for name in [name for name in found if name in expected and found[name] is not None]:
            gaps[name].append(
                _difference(
                    np.ravel(found[name]), expected[name], exact=name == "action" and _is_whole(space)
                )
            )
            if gaps[name][-1] > TOLERANCE and first is None:
                shown = [np.array2string(np.ravel(side[name]), threshold=8) for side in (found, expected)]
                first = f"{where}: {name} is {shown[0]}, and RLlib's is {shown[1]}"
    return Comparison(
        steps=len(theirs),
        equal_actions=sum(gap <= TOLERANCE for gap in gaps["action"]),
        differences={name: max(every) for name, every in gaps.items()},
        first_mismatch=first,
        varies=any(_difference(row, theirs[0], exact=False) > 10 * TOLERANCE for row in theirs),
    )


def _steps(
    policy: LocalPolicy, episodes: list[dict[str, Any]], answers: list[list[dict[str, Any]]]
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for number, (script, rows) in enumerate(zip(episodes, answers, strict=True), 1):
        episode, rewards = policy.episode(), [None, *script["rewards"][:-1]]
        for step, (obs, reward, row) in enumerate(zip(script["observations"], rewards, rows, strict=True), 1):
            yield f"episode {number}, step {step}", episode.decide(obs, reward), row


def _is_whole(space: Space) -> bool:
    return not any(isinstance(leaf, Box) and leaf.is_float for _, leaf in leaves(space))


def _numbers(action: Any, space: Space) -> Array:
    parts = []
    for path, _ in leaves(space):
        part = action
        try:
            for key in path:
                part = part[key]
        except (LookupError, TypeError):
            raise Error(
                "mismatch", f"The artifact's actions are {space}, and RLlib's are nested otherwise."
            ) from None
        parts.append(np.ravel(part).astype(np.float64))
    return np.concatenate(parts)


def _difference(found: Array, expected: Array, *, exact: bool) -> float:
    if found.shape != expected.shape:
        return np.inf
    if exact:
        return float(np.abs(found - expected).max())
    return float(row_differences(found[None], expected[None].astype(np.float64))[0])
