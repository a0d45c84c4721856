"""What a comparison found."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rlexport.workflows.evaluation.results import mean_interval, mean_text

Measure = Literal["probability", "dist_inputs", "action"]
# Why a step is skipped: the key in the result, and the words for it.
SKIP_CAUSES = {
    "retry": "the step was answered more than once, and counts once",
    "no-policy": "the artifacts don't have the step's policy",
    "no-state": "a policy has a memory, and the caller passed no state, so the step's place is unknown",
    "no-start": "a policy has a memory, and the episode's first step is missing",
    "gap": "a policy has a memory, and an earlier step of the episode is missing",
    "fork": "a policy has a memory, and the episode went on from one state in several ways",
    "no-reward": "a policy uses the previous reward, and the caller left one out",
}


@dataclass(frozen=True)
class Side:
    """One of the two artifacts."""

    path: str
    id: str
    source: str


@dataclass(frozen=True)
class Difference:
    """A line of `rlexport inspect` on which the artifacts differ. The text is empty for one that lacks it."""

    policy: str
    field: str
    old: str
    new: str


@dataclass(frozen=True)
class Disagreement:
    """A step on which the two act differently."""

    difference: float
    old: Any
    new: Any
    recorded: Any
    observation: Any  # None for a large one.
    episode: str | None
    agent: str | None
    step: int | None
    time: float | None
    request_id: str | None


@dataclass(frozen=True)
class Agreement:
    """How alike the two act as one policy."""

    steps: int
    agreement: float
    measure: Measure  # What the differences are of.
    mean_difference: float
    largest_difference: float
    histogram: list[int]  # The steps in each of equal parts from 0 to the largest difference.
    worst_steps: list[Disagreement]


@dataclass(frozen=True, repr=False)
class Returns:
    """The returns of both, in pairs with one seed."""

    seeds: list[int]
    old: list[float]
    new: list[float]
    policies: "dict[str, Returns]"  # In a multi-agent environment: each policy's, averaged over its agents.

    @property
    def differences(self) -> list[float]:
        return [new - old for old, new in zip(self.old, self.new, strict=True)]

    @property
    def mean_difference(self) -> float:
        """The new artifact's mean return minus the old one's."""
        return statistics.fmean(self.differences)

    @property
    def ci95(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the mean difference, by Student's t. None for a single pair."""
        return mean_interval(self.differences)

    def to_dict(self) -> dict[str, Any]:
        return {
            "mean_difference": self.mean_difference,
            "ci95": list(self.ci95) if self.ci95 else None,
            **vars(self),
            "policies": {name: part.to_dict() for name, part in self.policies.items()},
        }

    def __repr__(self) -> str:
        return f"<Returns: a difference of {mean_text(self.differences)} over {len(self.seeds)} episodes>"


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found.

    Attributes:
        steps, agreement: On how many steps both acted, and the share with equal actions. 0 and None without steps.
        failures, notes: A sentence for each missed threshold, and for what limits the figures.
        old, new: Each one's `path`, `id` and `source`.
        differences: The lines of `rlexport inspect` that differ, each with `policy`, `field`, `old` and `new`.
        spaces_changed: Whether the new one lacks a policy or has other spaces.
        tolerance: As given.
        recorded: The recording's chosen steps, by MODEL/VERSION.
        skipped: Those that were not replayed, by cause: `no-start`, `gap`, `no-state`, `no-reward`, `fork` (the
            episode went on in several ways), `no-policy`, or `retry` (the same step again).
        policies: For each: `steps`, `agreement`, `mean_difference`, `largest_difference`, a `histogram` of 20 bins up
            to that, and up to 10 `worst_steps`. Its `measure` says what a difference is of: the chosen actions'
            `probability`, Q-values as `dist_inputs`, or the `action`.
        returns: None without `env`. Else `mean_difference`, its `ci95` by Student's t over the pairs, the lists
            `seeds`, `old` and `new`, and the same for each of its `policies`.
    """

    steps: int
    agreement: float | None
    failures: list[str]
    notes: list[str]
    old: Side
    new: Side
    differences: list[Difference]
    spaces_changed: bool
    tolerance: float
    recorded: dict[str, int]
    skipped: dict[str, int]
    policies: dict[str, Agreement]
    returns: Returns | None

    @property
    def passed(self) -> bool:
        """Whether no threshold was missed."""
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """Return what `rlexport compare --json` prints."""
        fields = msgspec.to_builtins({**vars(self), "returns": self.returns and self.returns.to_dict()})
        return {"steps": self.steps, "agreement": self.agreement, "passed": self.passed, **fields}

    def __repr__(self) -> str:
        parts = ["passed" if self.passed else "failed"]
        if self.agreement is not None:
            parts.append(f"equal actions on {share_text(self.agreement)} of {self.steps} steps")
        if self.skipped:
            parts.append(f"{sum(self.skipped.values())} steps skipped")
        if self.returns:
            parts.append(f"return {mean_text(self.returns.differences)} against the old one's")
        return f"<Comparison: {', '.join(parts)}>"


def share_text(share: float) -> str:
    """Return a percentage, rounded down so that only full agreement reads as 100%."""
    return f"{int(share * 10_000 + 1e-9) / 100:g}%"
