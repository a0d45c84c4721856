"""The metrics that were reported for the very weights in a checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlexport.exporter.frontends.rllib.checkpoint.configs import plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.files import subfolders
from rlexport.exporter.frontends.rllib.checkpoint.markers import as_count, stored_iteration, tune_metadata
from rlexport.exporter.frontends.rllib.checkpoint.recognize import number_in
from rlexport.exporter.frontends.rllib.tune.results import registered_results, results_of
from rlexport.exporter.frontends.rllib.tune.trials import own_result, trial_of


def iteration_and_metrics(checkpoint: Path) -> tuple[int | None, dict[str, float]]:
    """Return a checkpoint's iteration and metrics.

    There are no metrics where the files don't tie a result to this checkpoint: never those of other weights.
    """
    metadata = tune_metadata(checkpoint)
    trial = trial_of(checkpoint, metadata)
    if metadata:
        return as_count(metadata.get("iteration")), _flat(own_result(trial, metadata))
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    result = registered_results(folder.parent).get(folder.name, {})
    if "training_iteration" not in result and trial:
        result = next(iter(results_of(trial).where("checkpoint_dir_name", folder.name, last=1)), result)
    if "training_iteration" in result:
        return as_count(result["training_iteration"]), _flat(result)
    iteration = stored_iteration(checkpoint)
    if trial and iteration is not None:
        result = _result_at(iteration, checkpoint, trial) or result
    return iteration, _flat(result)


def _result_at(iteration: int, checkpoint: Path, trial: Path) -> dict[str, Any]:
    """Return the result of this iteration that belongs to the checkpoint.

    A trial that was restored or cloned repeats iterations. Its results and checkpoints keep one order.
    """
    if checkpoint.is_file() and any(trial.parent.glob("pbt_*.txt")):
        return {}  # It may be a copy from another trial, which only its lost .tune_metadata would show.
    rows = results_of(trial).where("training_iteration", iteration)
    if len(rows) == 1:
        return rows[0]
    twins = [folder for folder in subfolders(trial) if rows and stored_iteration(folder) == iteration]
    twins.sort(key=lambda folder: number_in(folder.name) or 0)
    return rows[twins.index(checkpoint)] if checkpoint in twins and len(twins) == len(rows) else {}


def _flat(result: dict[str, Any]) -> dict[str, float]:
    return dict(_numbers(plain_dict({key: value for key, value in result.items() if key != "config"}), ""))


def _numbers(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"[:500] if isinstance(key, str | int) else None
        if name and isinstance(value, dict):
            yield from _numbers(value, f"{name}/")
        elif name and type(value) in (int, float) and abs(value) < 1e300:  # Nor NaN.
            yield name, value
