"""Both artifacts playing the same seeds."""

import math
import statistics
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from rlexport.errors import Error, brief
from rlexport.formats.recording import Step
from rlexport.workflows.comparing.replay import Replay
from rlexport.workflows.comparing.results import Returns
from rlexport.workflows.evaluation.evaluate import play_all
from rlexport.workflows.evaluation.results import Score
from rlexport.workflows.evaluation.rollout import Job

_WAITING_STEPS = 4096  # Episodes are replayed together once they have this many.


def play_both(old: Job, new: Job, replay: Replay | None, progress: bool) -> Returns:
    """Return the paired returns. `replay` gets the episodes that the old artifact plays."""
    before, after = _scores("OLD", old, replay, progress), _scores("NEW", new, None, progress)
    seeds = [int(old.options.seed) + score.episode for score in before]
    # An agent counts under its old policy on both sides, so that each difference is of the same agents.
    policy_of = {
        agent: name for score in [*after, *before] for agent, name in score.policies.items() if agent
    }
    parts = {}
    for name in sorted(set(policy_of.values())):
        part = Returns([], [], [], {})
        for seed, scores in zip(seeds, zip(before, after, strict=True), strict=True):
            first, second = (_mean_of(score, policy_of, name) for score in scores)
            if first is not None and second is not None:
                part.seeds.append(seed)
                part.old.append(first)
                part.new.append(second)
        parts[name] = part
        if not part.seeds:
            raise Error(
                "mismatch",
                f"The agents of the policy {brief(name)} never acted under both artifacts with one seed, so their "
                "returns can't be paired. Try more --episodes.",
            )
    totals = ([math.fsum(score.returns.values()) for score in scores] for scores in (before, after))
    return Returns(seeds, next(totals), next(totals), parts)


def return_notes(returns: Returns) -> list[str]:
    notes = [
        f"The policy {brief(name)} acted on both sides in only {len(part.seeds)} of {len(returns.seeds)} episodes."
        for name, part in returns.policies.items()
        if len(part.seeds) < len(returns.seeds)
    ]
    if len(returns.policies) == 1 and len({*returns.old, *returns.new}) == 1:
        notes.append(
            "One policy plays every agent, and the summed return never varies. If the agents play against each "
            "other, that says nothing of which artifact is better."
        )
    return notes


def _scores(label: str, job: Job, replay: Replay | None, progress: bool) -> list[Score]:
    scores = []
    waiting: list[list[Step]] = []
    with closing(_labelled(label, replace(job, keep_steps=replay is not None), progress)) as played:
        for score in played:
            scores.append(score._replace(steps=()))
            waiting += score.steps
            if replay and (len(scores) == job.options.episodes or sum(map(len, waiting)) >= _WAITING_STEPS):
                replay.add(waiting)
                waiting = []
    return sorted(scores, key=lambda score: score.episode)


def _labelled(label: str, job: Job, progress: bool) -> Generator[Score]:
    try:
        yield from play_all(job, progress)
    except Error as error:
        raise Error(error.code, f"With {label}: {error}") from error


def _mean_of(score: Score, policy_of: dict[str, str], name: str) -> float | None:
    returns = [score.returns[agent] for agent in score.policies if policy_of[agent] == name]
    return statistics.fmean(returns) if returns else None
