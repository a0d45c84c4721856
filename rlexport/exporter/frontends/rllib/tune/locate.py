"""From a trial, an experiment or any folder above them to the one checkpoint to read, or why there is none."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.rllib.checkpoint.files import COPY_AGAIN, quoted, wrap_errors
from rlexport.exporter.frontends.rllib.checkpoint.markers import tune_metadata
from rlexport.exporter.frontends.rllib.checkpoint.recognize import (
    EXPECTED,
    foreign_folder,
    named_checkpoint,
    whole_checkpoint,
)
from rlexport.exporter.frontends.rllib.tune.results import registered_results, results_of
from rlexport.exporter.frontends.rllib.tune.scanning import (
    Stamp,
    checkpoints_by_trial,
    finished,
    folders_below,
    rank,
    stamp,
    unfinished_because,
)
from rlexport.exporter.frontends.rllib.tune.scores import iteration_and_metrics
from rlexport.exporter.frontends.rllib.tune.trials import is_trial
from rlexport.formats.folders import model_name
from rlexport.storage.archives import archive_stem

# The mean return, under each name that releases have given it.
RETURNS = ("env_runners/episode_return_mean", "env_runners/episode_reward_mean", "episode_reward_mean")
# The environment steps of the whole run, likewise.
_STEPS = ("num_env_steps_sampled_lifetime", "env_runners/num_env_steps_sampled_lifetime", "timesteps_total")


@dataclass(frozen=True)
class CheckpointInfo:
    trial: str  # The trial's folder, relative to the searched one; its bare name where it is not below that.
    path: Path
    iteration: int | None
    metrics: dict[str, float]  # Finite numbers under flat `a/b` keys. Empty where the files don't tell.


@dataclass(frozen=True)
class Choice:
    path: Path
    facts: dict[str, Any]  # What `score_facts` gives, if a metric chose it.
    notes: list[str]  # On the checkpoints that were not considered.


def list_checkpoints(path: Path) -> list[CheckpointInfo]:
    """Return the finished checkpoints at or below a path, trial by trial, oldest first."""
    with wrap_errors(path):
        return _finished(*_search(path))


def _finished(root: Path, trials: dict[Path, list[Path]]) -> list[CheckpointInfo]:
    return [
        CheckpointInfo(_name(trial, root), checkpoint, *_describe(checkpoint))
        for trial, series in trials.items()
        for checkpoint in finished(series)
    ]


def locate(path: Path) -> Path:
    """Return the latest checkpoint of the only trial."""
    with wrap_errors(path):
        root, trials = _search(path)
        if not trials:
            raise no_checkpoint(root)
        if len(trials) > 1:
            names = [_name(trial, root) for trial in trials]
            metrics = _describe(next(iter(trials.values()))[0])[1]
            example = next((name for name in RETURNS if name in metrics), "METRIC")
            raise Error(
                "bad-argument",
                f"{quoted(root)} holds checkpoints of {len(trials)} trials: {listing(names)}. "
                f"Give one trial's folder, or choose by a metric: --best {example}. "
                "`rlexport inspect` lists the checkpoints with their scores.",
            )
        series = next(iter(trials.values()))
        every = set(series)
        return _latest(root, [item for item in series if every.isdisjoint(item.parents)])


def choose(path: Path, *, best: str | None = None, mode: str = "max") -> Choice:
    """Return the best checkpoint of all trials by a metric, or without one what `locate` finds.

    Of equal scores, the checkpoint that has trained longest wins.
    """
    with wrap_errors(path):
        if best is None:
            chosen = locate(path)
            return Choice(chosen, {}, [*_nested_notes(chosen), *_later_notes(path, chosen)])
        root, trials = _search(path)
        if not (found := _finished(root, trials)):
            raise no_checkpoint(root)
        metric = full_name(best, {name for item in found for name in item.metrics})
        sign = 1 if mode == "max" else -1
        scored = [item for item in found if metric in item.metrics]
        top = max(scored, key=lambda item: (sign * item.metrics[metric], item.iteration or 0))
        facts = score_facts(top.trial, top.metrics, (metric, top.metrics[metric]))
        unread = [item for series in trials.values() for item in series[len(finished(series)) :]]
        return Choice(top.path, facts, [*_unscored_notes(found), *_unfinished_notes(root, unread)])


def score_facts(trial: str, metrics: dict[str, float], score: tuple[str, float] | None) -> dict[str, Any]:
    """Return the fields of an artifact's source that say how good its checkpoint was."""
    facts: dict[str, Any] = {"trial": model_name(Path(trial))}
    if steps := next(filter(None, map(metrics.get, _STEPS)), None):
        facts["steps"] = int(steps)
    if score and math.isfinite(score[1]):
        facts |= {"metric": score[0], "score": float(score[1])}
    return facts


def _nested_notes(chosen: Path) -> Iterator[str]:
    inside = [item for series in _search(chosen)[1].values() for item in series if chosen in item.parents]
    if inside:
        names = [item.relative_to(chosen).as_posix() for item in reversed(inside)]
        yield (
            f"The checkpoint's folder holds {len(inside)} more, which may be later. Newest first: "
            f"{listing(names, 4)}. Give one of them, or convert them all with --all."
        )


def _later_notes(path: Path, chosen: Path) -> Iterator[str]:
    root, trials = _search(path)
    others = [item for series in trials.values() for item in series if chosen not in (item, *item.parents)]
    if unnumbered := [item for item in others if rank(item) is None]:
        yield (
            f"The names of {listing(_name(item, root) for item in unnumbered)} don't tell whether they are later, "
            "so they were passed over. To convert one, give its path."
        )
    later = [item for item in others if (rank(item) or 0) > (rank(chosen) or 0)]
    yield from _unfinished_notes(root, later)


def _unfinished_notes(root: Path, checkpoints: list[Path]) -> Iterator[str]:
    if cause := next(filter(None, map(unfinished_because, checkpoints)), None):
        names = listing(_name(item, root) for item in checkpoints)
        yield f"Passed over as unfinished or damaged: {names}. {cause}"


def _unscored_notes(found: list[CheckpointInfo]) -> Iterator[str]:
    folders = {folder for item in found if not item.metrics for folder in item.path.parents[:2]}
    if damaged := sorted(folder.name for folder in folders if results_of(folder).is_damaged()):
        yield (
            f"--best passed over checkpoints without a result, and one of them may be the best: result.json "
            f"is damaged or can't be read in {listing(damaged)}."
        )


def _search(path: Path) -> tuple[Path, dict[Path, list[Path]]]:
    if not path.exists():
        raise no_checkpoint(path)
    root = Path(os.path.abspath(path))
    whole, only = whole_checkpoint(root)
    return root, checkpoints_by_trial(named_checkpoint(root) if only else whole)


def _name(trial: Path, root: Path) -> str:
    return trial.relative_to(root).as_posix() if root in trial.parents else trial.name


def _latest(root: Path, series: list[Path]) -> Path:
    if len(series) == 1:
        return series[0]
    ranks = [number for checkpoint in series if (number := rank(checkpoint)) is not None]
    if len(ranks) < 2 or ranks[-1] == ranks[-2]:
        names = [checkpoint.relative_to(root).as_posix() for checkpoint in series]
        raise Error(
            "bad-argument",
            f"{quoted(root)} holds {len(series)} checkpoints whose names don't tell the latest: "
            f"{listing(names)}. Give the one to convert.",
        )
    newest = series[-1]
    # One that Tune did finish was damaged later. Reading it says how, where skipping it would hide that.
    if tune_metadata(newest) or newest.name in registered_results(newest.parent):
        return newest
    return (finished(series) or series)[-1]


def _describe(checkpoint: Path) -> tuple[int | None, dict[str, float]]:
    known = _remembered(checkpoint, stamp(checkpoint, deep=False))
    if not known or not known[0][1]:  # Its result may not have been written yet.
        known[:] = [iteration_and_metrics(checkpoint)]
    return known[0][0], dict(known[0][1])


@lru_cache(maxsize=10_000)
def _remembered(_checkpoint: Path, _stamp: Stamp) -> list[tuple[int | None, dict[str, float]]]:
    """Return a slot for what is known of these very files, so that polling a long run reads only what is new."""
    return []


def full_name(metric: str, names: set[str]) -> str:
    """Return a metric's full name.

    The end of a nested name will do, where only one has it.
    """
    slashed = metric.replace(".", "/").strip("/")
    for matches in (
        {metric} & names,
        {slashed} & names,
        {name for name in names if name.endswith(f"/{slashed}")},
    ):
        if len(matches) == 1:
            return matches.pop()
        if matches:
            raise Error(
                "bad-argument", f"{brief(metric)} could be {listing(sorted(matches))}. Give it in full."
            )
    if not names:
        raise Error(
            "not-found",
            "No results are recorded for these checkpoints, so none can be chosen as the best. --best needs "
            "the trial folders with a result.json that can be read. Give one checkpoint instead.",
        )
    import difflib

    near = difflib.get_close_matches(slashed[:200], sorted(names), 4, 0.4)
    offered = dict.fromkeys([*(name for name in RETURNS if name in names), *near] or sorted(names))
    raise Error(
        "not-found",
        f"No checkpoint has a finite value for the metric {brief(metric)}. Try {listing(offered)}.",
    )


_TURN_ON = (
    "To save checkpoints, give Tune's RunConfig `checkpoint_config=CheckpointConfig(checkpoint_frequency=10, "
    "checkpoint_at_end=True)`, give `tune.run` `checkpoint_freq=10, checkpoint_at_end=True`, or call "
    "`algorithm.save()`."
)


def no_checkpoint(path: Path) -> Error:
    """Return why no finished checkpoint is listed at this path."""
    if not path.exists():
        link = " It is a link to something that is gone." if path.is_symlink() else ""
        return Error("not-found", f"There is no file or folder {quoted(path)}.{link}")
    for series in checkpoints_by_trial(path).values():
        return unfinished_because(series[-1]) or Error("io", f"{quoted(path)} has just changed. Try again.")
    names = sorted(os.listdir(path))
    if not names:
        return Error("not-found", f"{quoted(path)} is an empty folder. {EXPECTED}")
    if error := foreign_folder(path, names):
        return error
    folders = [folder for folder, _ in folders_below(path)]
    for folder in folders:
        if (folder / ".is_checkpoint").exists() or any(folder.glob("*.tune_metadata")):
            return Error(
                "corrupt", f"{quoted(folder)} has Tune's marker files, but no state of RLlib's. {COPY_AGAIN}"
            )
    trials = [folder for folder in folders if is_trial(folder) or (folder / "error.txt").is_file()]
    if trials or any(path.glob("experiment_state*.json")):
        crash = next(filter(None, map(_crash, trials)), "")
        return Error("no-weights", f"The run in {quoted(path)} has saved no checkpoint. {crash}{_TURN_ON}")
    archives = [name for name in names if archive_stem(name)]
    advice = f"If it is in {listing(archives, 3)}, give that archive." if archives else EXPECTED
    return Error(
        "not-found", f"There is no checkpoint in {quoted(path)}, which holds {listing(names, 5)}. {advice}"
    )


def _crash(trial: Path) -> str:
    """Return a sentence on the error that ended a trial, from its traceback, or ""."""
    file = trial / "error.txt"
    with suppress(OSError, IndexError):
        if file.is_file():
            with file.open("rb") as stream:
                stream.seek(max(0, stream.seek(0, io.SEEK_END) - 2**14))
                lines = stream.read().decode(errors="replace").strip().splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line.partition(":")[0]), lines[-1])
            return f"It crashed with {brief(cause.strip(), 300)} (see {quoted(file)}). "
    return ""
