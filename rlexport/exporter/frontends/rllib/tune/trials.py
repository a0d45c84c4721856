"""What the trial's folder adds to a checkpoint that does not describe itself."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlexport.exporter.frontends.rllib.checkpoint.configs import read_config
from rlexport.exporter.frontends.rllib.checkpoint.files import load_optional, subfolders
from rlexport.exporter.frontends.rllib.checkpoint.leftovers import damage_notes
from rlexport.exporter.frontends.rllib.checkpoint.markers import iteration_in_name
from rlexport.exporter.frontends.rllib.tune.results import results_of, trial_entry
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.storage import fetching
from rlexport.storage.paths import StrPath

TRIAL_FILES = ("result.json", "params.json", "params.pkl")
# A repository may have a params.json of its own. RLlib's has at least one of these.
_RLLIB_KEYS = frozenset(
    {"env", "env_config", "framework", "multiagent", "num_gpus", "num_workers", "train_batch_size"}
)
_NAME_IN_FOLDER = re.compile(r"(APEX_DDPG|APEX_QMIX|[A-Za-z][A-Za-z0-9]*)_.*\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d")


@dataclass(frozen=True)
class TrialFacts:
    config: dict[str, Any] = field(default_factory=dict)
    kind: Literal["merged", "overrides"] | None = None
    source: Literal[".tune_metadata", "result.json", "params.pkl", "params.json"] | None = None
    pickled: dict[str, Any] = field(default_factory=dict)  # params.pkl, which keeps spaces that JSON loses.
    algorithm_names: list[str] = field(default_factory=list)
    is_own: bool = True  # Whether the config is shown to be that of the run that wrote the checkpoint.


def is_trial(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TRIAL_FILES)


def own_result(trial: Path | None, metadata: dict[Any, Any]) -> dict[str, Any]:
    """Return the result that was reported for the very weights that this .tune_metadata describes.

    Population Based Training copies checkpoints between trials and repeats iteration numbers. The total
    training time is copied along, and is unique.
    """
    seconds, last = metadata.get("time_total"), metadata.get("last_result")
    if not isinstance(seconds, float):
        return {}
    if (
        isinstance(last, dict)
        and isinstance(reported := last.get("time_total_s"), float)
        and reported == seconds
    ):
        return last
    if trial is None:
        return {}
    if rows := results_of(trial).where("time_total_s", float(seconds)):
        return rows[-1]
    for donor in filter(is_trial, subfolders(trial.parent) if _was_cloned(trial) else ()):
        if rows := results_of(donor).where("time_total_s", float(seconds)):
            return rows[-1]
    return {}


def _was_cloned(trial: Path) -> bool:
    """Return whether the trial's neighbours may have given it checkpoints."""
    return any(any(trial.parent.glob(pattern)) for pattern in ("experiment_state*.json", "pbt_*.txt"))


def trial_of(checkpoint: Path, metadata: dict[Any, Any]) -> Path | None:
    """Return the folder of Tune's files for this checkpoint, unless they are those of another run."""
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    run = metadata.get("experiment_id")
    for candidate in filter(is_trial, (folder, folder.parent)):
        runs = results_of(candidate).values("experiment_id")
        if runs and isinstance(run, str):
            if run in runs or own_result(candidate, {"time_total": metadata.get("time_total")}):
                return candidate
        elif (candidate == folder or "checkpoint" in folder.name.lower()) and _reaches(candidate, checkpoint):
            return candidate
    return None


def _reaches(trial: Path, checkpoint: Path) -> bool:
    """Return whether the trial's results reach the iteration in the checkpoint file's name."""
    iterations = [int(text) for text in results_of(trial).values("training_iteration") if text.isdecimal()]
    return not iterations or max(iterations) >= (iteration_in_name(checkpoint) or 0)


def trial_facts(checkpoint: Path, metadata: dict[Any, Any]) -> TrialFacts:
    trial = trial_of(checkpoint, metadata)
    last = metadata.get("last_result")
    in_metadata = _config(last.get("config") if isinstance(last, dict) else None)
    if trial is None:
        return (
            TrialFacts(in_metadata, "merged", ".tune_metadata") if _is_merged(in_metadata) else TrialFacts()
        )
    pickled, names = _config(load_optional(trial / "params.pkl")), _algorithm_names(trial)
    if _is_merged(in_metadata):
        return TrialFacts(in_metadata, "merged", ".tune_metadata", agreeing(pickled, in_metadata), names)
    own, results = own_result(trial, metadata), results_of(trial)
    of_run = results.where("experiment_id", str(metadata.get("experiment_id")), last=1)
    reported = _config((own or (of_run[0] if of_run else results.latest())).get("config"))
    if _is_merged(reported):
        return TrialFacts(reported, "merged", "result.json", agreeing(pickled, reported), names, bool(own))
    if reported:  # The trainable was a function, which may have given RLlib any config.
        return TrialFacts(algorithm_names=names)
    if _RLLIB_KEYS & pickled.keys():
        return TrialFacts(pickled, "overrides", "params.pkl", pickled, names, is_own=False)
    if _RLLIB_KEYS & (written := _config(load_optional(trial / "params.json"))).keys():
        return TrialFacts(written, "overrides", "params.json", {}, names, is_own=False)
    return TrialFacts(algorithm_names=names)


def agreeing(params: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return params.pkl's content, or nothing if the run's own config shows that it is another run's."""

    def contradicts(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return any(contradicts(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
        return type(ours) is type(theirs) and isinstance(ours, str | int) and ours != theirs

    # A scheduler changes others, such as the batch size, within one run.
    fixed = ("env", "env_config", "framework", "model", "observation_filter")
    return {} if any(contradicts(params.get(key), config.get(key)) for key in fixed) else params


def trial_notes(checkpoint: Path, metadata: dict[Any, Any], facts: TrialFacts) -> Iterator[str]:
    """Name the trial's files that are damaged, or that are another run's."""
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    yield from damage_notes(
        [checkpoint.with_name(f"{checkpoint.name}.tune_metadata"), folder / ".tune_metadata"]
    )
    trial = trial_of(checkpoint, metadata)
    if trial is None:
        if any(results_of(candidate).values("experiment_id") for candidate in (folder, folder.parent)):
            yield "The result.json and params.* beside the checkpoint are not shown to be its run's, and were not used."
        return
    yield from damage_notes([trial / "params.pkl", trial / "params.json"])
    if facts.source in (None, "params.pkl", "params.json") and results_of(trial).is_damaged():
        yield "'result.json' is damaged or can't be read, so what it records was not used."
    if facts.kind == "merged" and not facts.pickled and load_optional(trial / "params.pkl"):
        yield "The params.* beside the checkpoint are another run's, and were not used."


def _config(stored: object) -> dict[str, Any]:
    return read_config(stored) if isinstance(stored, dict | Stub) else {}


def _is_merged(config: dict[str, Any]) -> bool:
    model = config.get("model")
    return isinstance(model, dict) and "fcnet_activation" in model and "observation_filter" in config


def _algorithm_names(trial: Path) -> list[str]:
    in_folder = _NAME_IN_FOLDER.match(trial.name)
    names = [trial_entry(trial).trainable_name, in_folder[1] if in_folder else None]
    return list(dict.fromkeys(filter(None, names)))


def fetched(source: StrPath) -> AbstractContextManager[Path]:
    return fetching.fetched(source, beside=("{}.tune_metadata", ".tune_metadata", *TRIAL_FILES))
