"""`convert`: read, describe, build."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlexport.exporter.building.description import Description
from rlexport.exporter.building.writing import seal, write_graphs
from rlexport.exporter.describing.context import Hints
from rlexport.exporter.describing.describe import describe
from rlexport.exporter.describing.settings import flatten_settings
from rlexport.exporter.reading.locate import locate, passed_over_notes
from rlexport.exporter.reading.read import read_checkpoint
from rlexport.exporter.reading.source import fetched
from rlexport.formats.artifact import Artifact, is_artifact
from rlexport.formats.errors import Error, brief
from rlexport.formats.paths import local_path
from rlexport.formats.spec import Source
from rlexport.formats.staging import staged

ASSUMPTION_WARNING = "rlexport assumes"
NOTE_WARNING = "rlexport notes"


def convert(
    checkpoint: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    policies: str | int | Sequence[str | int] | None = None,
    spaces: Any = None,
    env: Any = None,
    settings: Mapping[str, Any] | None = None,
    agents: Mapping[Any, str] | None = None,
    code: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    best: str | None = None,
    mode: str = "max",
    strict: bool = False,
    overwrite: bool = False,
) -> Artifact:
    """Convert a checkpoint, a trial or an experiment into an artifact. Nothing in the files is run.

    Args:
        checkpoint: A file, a folder, an archive or an fsspec URL; or a Keras model, saved or live.
        output: The artifact's folder. By default it is named after the run, in the current folder.
        policies: The policies to convert. By default, all.
        spaces: For a checkpoint that records none: {"observation": space, "action": space}, or that by
            policy id, or a JSON file with either. A space is in the spec's form, or Gymnasium's.
        env: An environment or its id, in place of `spaces`. If the observation is a Dict, it is reset and
            stepped once, to see the order of the keys.
        settings: RLlib config that the files lack or get wrong, nested as RLlib nests it.
        agents: The policy of each agent.
        code: The file or module that defines a custom model, with `:Name` where there is a choice. It is run.
        python: The interpreter or environment to run `code` in. By default, this one.
        best: Take the checkpoint with the best value of this Tune metric.
        mode: Whether the best is the "max" or the "min".
        strict: Refuse, in place of assuming what the files don't record.
        overwrite: Replace an artifact at `output`.
    """
    hints = make_hints(
        policies=policies, spaces=spaces, env=env, settings=settings, agents=agents, code=code, python=python
    )
    hints = dataclasses.replace(hints, strict=strict)
    target = None if output is None else local_path(output, "The output")
    is_live = hasattr(checkpoint, "layers") and callable(checkpoint)
    with nullcontext() if is_live else fetched(checkpoint) as root:
        if root and is_artifact(root):
            raise Error("bad-argument", f"{checkpoint} is an artifact already. Load or serve it as it is.")
        path = root and locate(root, best=best, mode=mode)
        if root and path and not is_keras_file(path):
            description = _describe_checkpoint(root, path, best, hints)
        else:
            from rlexport.exporter.describing.keras_models import describe_keras

            description = describe_keras(path or checkpoint, hints)
        _report_assumptions(description, strict)
        target = target or _default_output(description.source, path)
        if path:
            require_outside(path, target)
        with staged(target, overwrite=overwrite) as stage:
            draft = write_graphs(stage, description)
            del description  # It holds the whole checkpoint, and probing needs the memory.
            seal(stage, draft)
    return Artifact(target)


def _describe_checkpoint(root: Path, path: Path, best: str | None, hints: Hints) -> Description:
    checkpoint = read_checkpoint(path)
    checkpoint.notes += passed_over_notes(root, path, best)
    description = describe(checkpoint, hints)
    for note in description.source.notes or ():
        warnings.warn(f"{NOTE_WARNING}: {note}", stacklevel=3)
    return description


def make_hints(
    *, policies: Any, spaces: Any, env: Any, settings: Any, agents: Any, code: Any, python: Any
) -> Hints:
    for name, value in (("settings", settings), ("agents", agents)):
        if value is not None and not isinstance(value, Mapping):
            raise Error("bad-argument", f"{name} must be a dict, not {brief(value)}.")
    for name, value in (("code", code), ("python", python)):
        if not isinstance(value, str | os.PathLike | None):
            raise Error("bad-argument", f"{name} must be a path or a name, not {brief(value)}.")
        if value is not None:
            local_path(value, f"--{name}")
    if not isinstance(policies, str | int | Iterable | None):
        raise Error("bad-argument", f"policies must be a list of ids, not {brief(policies)}.")
    if not isinstance((settings or {}).get("ray_version", ""), str):
        raise Error("bad-argument", 'ray_version must be text, such as "1.10": as a number, that is 1.1.')
    if spaces is not None and env is not None:
        raise Error("bad-argument", "Give the spaces or an environment, not both.")
    return Hints(
        policies=[str(policies)]
        if isinstance(policies, str | int)
        else [str(name) for name in policies or []],
        spaces=spaces,
        env=env,
        settings=flatten_settings(settings or {}),
        agents={str(agent): str(policy) for agent, policy in (agents or {}).items()},
        code=code,
        python=python,
    )


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() in (".keras", ".h5", ".hdf5") and path.is_file()


def _default_output(source: Source, checkpoint: Path | None) -> Path:
    """Such as ppo-cartpole-v1. A checkpoint's own name, such as checkpoint_000012, says too little."""
    env = (source.env or "policy").rpartition(".")[2]
    name = re.sub(r"[^a-z0-9]+", "-", f"{source.algorithm}-{env}".lower()).strip("-")
    if checkpoint and Path.cwd().is_relative_to(checkpoint.resolve()):
        return checkpoint.resolve().parent / name  # The checkpoint itself is never changed.
    return Path(name)


def require_outside(checkpoint: Path, target: Path) -> None:
    inner, outer = target.resolve(), checkpoint.resolve()
    if inner.is_relative_to(outer) or outer.is_relative_to(inner):
        raise Error(
            "bad-argument",
            f"The output {target} and the checkpoint {checkpoint} lie one inside the other, and a checkpoint is "
            "never changed. Choose another output with -o.",
        )


def _report_assumptions(description: Description, strict: bool) -> None:
    every = dict.fromkeys(item for policy in description.policies.values() for item in policy.assumptions)
    lines = "".join(f"\n  {item.message} Settle it with {item.settle}" for item in every)
    if every and strict:
        raise Error("strict", f"The conversion would rest on assumptions:{lines}")
    if every:
        warnings.warn(f"{ASSUMPTION_WARNING} what the checkpoint does not record:{lines}", stacklevel=3)
