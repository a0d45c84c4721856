"""A comparison as text, which the terminal and the report both show."""

import statistics
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rlexport.errors import brief
from rlexport.formats.summary import Rows
from rlexport.workflows.comparing.results import SKIP_CAUSES, Comparison, Disagreement, share_text
from rlexport.workflows.evaluation.results import mean_text


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def summary_rows(result: Comparison) -> Rows:
    sides = {"old": result.old, "new": result.new}
    rows = [(label, f"{side.path} (id {side.id}): {side.source}") for label, side in sides.items()]
    rows.append(("spaces", "changed" if result.spaces_changed else "fit"))
    if result.recorded:
        rows.append(
            ("recording", ", ".join(f"{count:,} steps of {name}" for name, count in result.recorded.items()))
        )
    rows += [("skipped", f"{count:,}: {SKIP_CAUSES[cause]}") for cause, count in result.skipped.items()]
    if result.agreement is not None:
        steps = f"{result.steps:,} steps" + ("" if result.recorded else " that OLD played")
        continuous = any(part.measure == "action" for part in result.policies.values())
        within = f", continuous ones within {result.tolerance:g}" if continuous else ""
        rows.append(("equal actions", f"{share_text(result.agreement)} of {steps}{within}"))
    if result.returns:
        rows.append(("return", f"changes by {mean_text(result.returns.differences)}"))
    return rows + [("note", note) for note in result.notes]


def verdict(result: Comparison, has_threshold: bool) -> str:
    if result.failures:
        return "Failed."
    return "Passed." if has_threshold else "No threshold was given: --min-agreement and --max-drop set them."


def spec_table(result: Comparison) -> Table:
    rows = [(item.policy, item.field, item.old or "-", item.new or "-") for item in result.differences]
    return Table(("policy", "differs in", "old", "new"), list(rows))


def action_table(result: Comparison) -> Table:
    return Table(
        ("policy", "steps", "equal actions", "difference in", "mean", "largest"),
        [
            (
                name,
                f"{part.steps:,}",
                share_text(part.agreement),
                part.measure,
                f"{part.mean_difference:.3g}",
                f"{part.largest_difference:.3g}",
            )
            for name, part in result.policies.items()
        ],
    )


def worst_table(result: Comparison, each: int | None = None) -> Table:
    return Table(
        ("policy", "worst steps", "difference", "old", "new"),
        [
            (name, _place(step), f"{step.difference:.3g}", _action_text(step.old), _action_text(step.new))
            for name, part in result.policies.items()
            for step in part.worst_steps[:each]
        ],
    )


def return_table(result: Comparison) -> Table:
    returns = result.returns
    parts = [("summed", returns), *returns.policies.items()] if returns else []
    return Table(
        ("return", "episodes", "old", "new", "new minus old"),
        [
            (
                name if returns and returns.policies else "mean",
                f"{len(part.seeds):,}",
                f"{statistics.fmean(part.old):.5g}",
                f"{statistics.fmean(part.new):.5g}",
                mean_text(part.differences),
            )
            for name, part in parts
        ],
    )


def _place(step: Disagreement) -> str:
    fields = {"episode": step.episode, "agent": step.agent, "step": step.step, "request": step.request_id}
    parts = [f"{name} {brief(value, 48)}" for name, value in fields.items() if value is not None]
    if step.time and step.request_id is None and step.step is None and 0 < step.time < 2**35:
        parts.append(datetime.fromtimestamp(step.time, UTC).isoformat(timespec="milliseconds"))
    return ", ".join(parts)


def _action_text(action: Any) -> str:
    return brief(_rounded(action), 60)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
