"""`compare`, and holding its figures against the thresholds."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief
from rlexport.formats.spec import Spec
from rlexport.formats.summary import source_rows
from rlexport.storage.paths import StrPath, without_secrets
from rlexport.types import EnvSource
from rlexport.workflows.comparing.options import CompareOptions
from rlexport.workflows.comparing.replay import Replay
from rlexport.workflows.comparing.report import write_report
from rlexport.workflows.comparing.results import Comparison, Returns, Side, share_text
from rlexport.workflows.comparing.returns import play_both, return_notes
from rlexport.workflows.comparing.specs import differences, space_changes
from rlexport.workflows.evaluation.evaluate import read_job
from rlexport.workflows.evaluation.options import Agents
from rlexport.workflows.evaluation.results import mean_text


def compare(
    old: StrPath,
    new: StrPath,
    *,
    on: StrPath | None = None,
    model: str | None = None,
    tolerance: float = 1e-4,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    html: StrPath | None = None,
    env: EnvSource | None = None,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int = 100_000,
    explore: bool = False,
    policy: str | None = None,
    agents: Agents | None = None,
    envs: int | None = None,
    workers: int = 0,
    ray: str | None = None,
    python: StrPath | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
    progress: bool = False,
) -> Comparison:
    """Find how two artifacts differ. A missed threshold raises nothing: see the result's `passed`.

    Args:
        old: An artifact: a folder, an archive or a URL. So is `new`.
        on: A recording of `serve --record`, on whose observations both act.
        model: Whose steps to replay, as NAME or NAME/VERSION, where the recording has several models'.
        tolerance: Continuous actions are equal if no number differs by more.
        min_agreement: Fail if a policy has a smaller share of equal actions.
        max_drop: Fail unless the 95% interval of the new return minus the old rules out a larger drop.
        html: Write a report with plots to this file.
        env: An environment that both play, with the same seeds. It and the rest are as for `evaluate`.
    """
    return run(old, new, CompareOptions.gather(locals()), progress=progress)


def run(old: StrPath, new: StrPath, options: CompareOptions, *, progress: bool = False) -> Comparison:
    for artifact in (old, new):
        if not isinstance(artifact, str | os.PathLike):
            raise Error("bad-argument", f"Expected an artifact's path or URL, but got {brief(artifact)}.")
    before, after = read_job(old, options.evaluation), read_job(new, options.evaluation)
    changes = space_changes(before.spec, after.spec)
    # Other spaces leave nothing to replay. Both may still play one environment, if only one has its wrappers folded in.
    failures = list(changes) if options.has_threshold or options.on is not None else []
    notes = [] if failures else list(changes)
    replay, recorded, returns = Replay(before, after, options.tolerance), {}, None
    if options.on is not None and not failures:
        recorded = replay.add_recording(options.on, options.model)
        _warn_of_skipped(replay, sum(recorded.values()))
    if options.evaluation.env is not None and not failures:
        returns = play_both(before, after, None if changes or recorded else replay, progress)
        notes += return_notes(returns)
    if policies := replay.agreements():
        notes += replay.notes()
    if options.min_agreement is not None:
        failures += _agreement_failures(replay, options.min_agreement)
    if options.max_drop is not None and returns:
        failures += _drop_failures(returns, options.max_drop)
    steps = sum(part.steps for part in policies.values())
    if options.min_agreement is not None and not (steps or failures):
        raise Error("mismatch", "No agent acted in the episodes, so --min-agreement can't be checked.")
    result = Comparison(
        steps=steps,
        agreement=sum(round(part.agreement * part.steps) for part in policies.values()) / steps
        if steps
        else None,
        failures=failures,
        notes=notes,
        old=_side(old, before.spec),
        new=_side(new, after.spec),
        differences=differences(before.spec, after.spec),
        spaces_changed=bool(changes),
        tolerance=options.tolerance,
        recorded=recorded,
        skipped=dict(replay.skipped),
        policies=policies,
        returns=returns,
    )
    if options.html is not None:
        write_report(result, Path(options.html), options.has_threshold)
    return result


def _warn_of_skipped(replay: Replay, recorded: int) -> None:
    """Log what is left out, for the caller who reads nothing but `agreement` or the exit status."""
    if skipped := {cause: count for cause, count in replay.skipped.items() if cause != "retry"}:
        logging.getLogger("rlexport").warning(
            "The agreement leaves out %d of the recording's %d steps, which can't be replayed (%s).",
            *(sum(skipped.values()), recorded, ", ".join(skipped)),
        )


def _agreement_failures(replay: Replay, least: float) -> list[str]:
    """Each policy must reach the share, so that a busy one hides no other."""
    failures = [
        f"The policy {brief(name)} has equal actions on {share_text(part.agreement)} of its steps, "
        f"below --min-agreement {least:g}."
        for name, part in replay.agreements().items()
        if part.agreement < least
    ]
    return failures + [
        f"Every step of the policy {brief(name)} was skipped, so --min-agreement can't be checked for it."
        for name in replay.unreplayed()
    ]


def _drop_failures(returns: Returns, most: float) -> list[str]:
    """The interval's lower end must be `-most` or more, so that too few episodes fail rather than pass."""
    parts = {f"The return of the policy {brief(name)}": part for name, part in returns.policies.items()}
    failures = []
    for subject, part in {"The return": returns, **parts}.items():
        if part.ci95 is None:
            failures.append(
                f"{subject} is known for one episode, too few for --max-drop. Try more --episodes."
            )
        elif part.ci95[0] < -most:
            verdict = (
                f"which is a drop of more than --max-drop {most:g}."
                if part.ci95[1] < -most
                else f"which does not rule out a drop of more than --max-drop {most:g}. More --episodes narrow that."
            )
            failures.append(f"{subject} changes by {mean_text(part.differences)}, {verdict}")
    return failures


def _side(artifact: StrPath, spec: Spec) -> Side:
    return Side(without_secrets(os.fspath(artifact)), spec.id, dict(source_rows(spec.source))["source"])
