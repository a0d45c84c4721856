"""From the episodes' scores to the result that the user gets."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlexport.formats.recording import Step
from rlexport.isolation.guest.envs.adapters import SINGLE_AGENT

# Student's t at 97.5% for 1 to 4 degrees of freedom. From 5 on, the series in `_student` is good to 0.001.
_STUDENT = (12.7062047, 4.3026527, 3.1824463, 2.7764451)


class Score(NamedTuple):
    episode: int
    returns: dict[str, float]  # By agent, as are `info` and `policies`.
    length: int
    capped: bool
    info: dict[str, dict[str, Sequence[float]]]  # Each field's sum, count and last value.
    policies: dict[str, str]
    steps: Sequence[list[Step]] = ()  # Each agent's episodes, where the job keeps them.


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What an evaluation found. Every list has one entry for each episode, in the order of their seeds.

    Attributes:
        returns, lengths: A return is the sum of all agents' rewards, as in RLlib.
        capped: How many episodes `max_steps` cut off.
        info: For each number in the steps' `info`, nested ones as `a/b`: its `mean` over an episode and its `last`
            value, each averaged over the episodes.
        policies: The same for each policy. Its return is the mean of its agents'.
        agents: The policy that played each agent of a multi-agent environment.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    info: dict[str, dict[str, float]]
    policies: "dict[str, Evaluation]"
    agents: dict[str, str]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def ci95(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the mean return, by Student's t. None for a single episode."""
        return mean_interval(self.returns)

    @property
    def mean_length(self) -> float:
        return statistics.fmean(self.lengths)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rlexport eval --json` prints."""
        return {
            "episodes": len(self.returns),
            "mean_return": self.mean_return,
            "ci95": list(self.ci95) if self.ci95 else None,
            "mean_length": self.mean_length,
            **vars(self),
            "policies": {name: part.to_dict() for name, part in self.policies.items()},
        }

    def __repr__(self) -> str:
        return f"<Evaluation: return {return_text(self)} over {len(self.returns)} episodes>"


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the mean, by Student's t. None for fewer than two values."""
    count = len(values)
    if count < 2:
        return None
    mean, margin = statistics.fmean(values), _student(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return mean - margin, mean + margin


def return_text(result: Evaluation) -> str:
    return mean_text(result.returns)


def mean_text(values: Sequence[float]) -> str:
    interval = mean_interval(values)
    margin = f" (95% CI {interval[0]:.5g} to {interval[1]:.5g})" if interval else ""
    return f"{statistics.fmean(values):.5g}{margin}"


def summarize(scores: Iterable[Score]) -> Evaluation:
    ordered = sorted(scores, key=lambda score: score.episode)
    mapping = {agent: policy for score in ordered for agent, policy in score.policies.items()}
    return Evaluation(
        [math.fsum(score.returns.values()) for score in ordered],
        [score.length for score in ordered],
        sum(score.capped for score in ordered),
        _info(fields for score in ordered for fields in score.info.values()),
        {policy: _part(ordered, policy) for policy in sorted(set(mapping.values()))},
        {agent: policy for agent, policy in sorted(mapping.items()) if agent != SINGLE_AGENT},
    )


def _part(scores: list[Score], policy: str) -> Evaluation:
    """Return one policy's part of the result, over the episodes in which it acted."""
    played = [
        (score, agents)
        for score in scores
        if (agents := [agent for agent, name in score.policies.items() if name == policy])
    ]
    return Evaluation(
        [statistics.fmean(score.returns[agent] for agent in agents) for score, agents in played],
        [score.length for score, _ in played],
        sum(score.capped for score, _ in played),
        _info(score.info.get(agent, {}) for score, agents in played for agent in [*agents, "__common__"]),
        {},
        {agent: policy for _, agents in played for agent in agents if agent != SINGLE_AGENT},
    )


def _info(tallies: Iterable[dict[str, Sequence[float]]]) -> dict[str, dict[str, float]]:
    by_field: dict[str, list[Sequence[float]]] = {}
    for fields in tallies:
        for name, tally in fields.items():
            by_field.setdefault(name, []).append(tally)
    return {
        name: {
            "mean": statistics.fmean(total / count for total, count, _ in found),
            "last": statistics.fmean(last for _, _, last in found),
        }
        for name, found in sorted(by_field.items())
    }


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    # The Cornish-Fisher expansion around the normal quantile.
    terms = (1.9599640, 2.3722712, 2.8224986, 2.5558497, 1.5895341)
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
