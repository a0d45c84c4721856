"""`convert`: a frontend turns the source into IR, which is then lowered and written."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlexport.errors import Error
from rlexport.exporter.frontends.registry import find_frontend
from rlexport.exporter.frontends.rllib.tune.trials import fetched
from rlexport.exporter.graph.ir import ArtifactIR
from rlexport.exporter.graph.writing import seal, write_graphs
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.artifact import Artifact, is_artifact, staged
from rlexport.formats.spec import Source
from rlexport.storage.paths import StrPath, without_secrets
from rlexport.storage.stores import Location, Place, as_source, output_place, place_of
from rlexport.types import Env, EnvSource, KerasModel, Spaces

ASSUMPTION_WARNING = "rlexport assumes"
NOTE_WARNING = "rlexport notes"


def convert(
    checkpoint: StrPath | KerasModel,
    output: StrPath | None = None,
    *,
    policies: str | int | Sequence[str | int] | None = None,
    spaces: Spaces | None = None,
    env: str | Env | None = None,
    settings: Mapping[str, Any] | None = None,
    agents: Mapping[Any, str] | None = None,
    code: StrPath | Sequence[StrPath] | None = None,
    wrappers: EnvSource | None = None,
    after: str | None = None,
    python: StrPath | None = None,
    best: str | None = None,
    mode: str = "max",
    strict: bool = False,
    overwrite: bool = False,
) -> Artifact:
    """Convert a checkpoint, a trial or an experiment into an artifact. Nothing in the files is run.

    Args:
        checkpoint: A file, a folder, an archive or an fsspec URL; or a Keras model, saved or live.
        output: The artifact's folder or URL. By default it is named after the run, in the current folder.
        policies: The policies to convert. By default, all.
        spaces: For a checkpoint that records none: {"observation": space, "action": space}, or that by
            policy id, or a JSON file with either. A space is in the spec's form, or Gymnasium's.
        env: An environment or its id, instead of `spaces`. If the observation is a Dict, it is reset and
            stepped once, to see the order of the keys.
        settings: RLlib config that the files lack or get wrong, nested as RLlib nests it.
        agents: The policy of each agent.
        code: Files, packages or project folders with the custom models and connectors. `:Name` after one picks
            a class. The code is run.
        wrappers: The training environment, as `evaluate` takes it. Its wrappers become part of the artifact,
            which then takes the bare environment's observations.
        after: A connector, preprocessor or wrapper. The artifact begins after it, and takes its output.
        python: The interpreter or environment to run `code` and `wrappers` in. By default, this one.
        best: Take the checkpoint with the best value of this Tune metric.
        mode: Whether the best is the "max" or the "min".
        strict: Refuse, instead of assuming what the files don't record.
        overwrite: Replace an artifact at `output`.
    """
    return convert_source(checkpoint, output, ConvertOptions.gather(locals()))


def convert_source(checkpoint: Any, output: StrPath | Location | None, options: ConvertOptions) -> Artifact:
    target = None if output is None else output_place(output, "The output")
    with (
        fetched(checkpoint)
        if isinstance(checkpoint, str | os.PathLike)
        else nullcontext(checkpoint) as source
    ):
        if isinstance(source, Path) and is_artifact(source):
            shown = without_secrets(os.fspath(checkpoint))
            raise Error("bad-argument", f"{shown} is an artifact already. Load or serve it as it is.")
        ir = find_frontend(source).load(source, options)
        _report(ir, options.strict)
        target = target or _default_output(ir.source, ir.path)
        if ir.path:
            require_outside(_original(ir.path, source, checkpoint), target)
        with staged(target, overwrite=options.overwrite) as stage:
            draft = write_graphs(stage, ir)
            del ir  # It holds the whole checkpoint, and probing needs the memory.
            seal(stage, draft)
    return Artifact(as_source(target))


def _original(path: Path, copy: Any, given: Any) -> Place:
    """Return where a path in the source's local copy lies in its store, if it came from one."""
    place = place_of(given, "Reading") if isinstance(copy, Path) else path
    if isinstance(place, Path):
        return path
    return place / "/".join(path.relative_to(copy).parts) if path.is_relative_to(copy) else place


def _default_output(source: Source, checkpoint: Path | None) -> Path:
    """Return a folder named after the run, such as ppo-cartpole-v1.

    A checkpoint's own name, such as checkpoint_000012, says too little.
    """
    env = (source.env or "policy").rpartition(".")[2]
    name = re.sub(r"[^a-z0-9]+", "-", f"{source.algorithm}-{env}".lower()).strip("-")
    if checkpoint and Path.cwd().is_relative_to(checkpoint.resolve()):
        return checkpoint.resolve().parent / name  # The checkpoint itself is never changed.
    return Path(name)


def require_outside(checkpoint: Place, target: Place) -> None:
    one, other = (
        place.resolve() if isinstance(place, Path) else Path(str(place)) for place in (target, checkpoint)
    )
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise Error(
            "bad-argument",
            f"The output {target} and the checkpoint {checkpoint} lie one inside the other, and a checkpoint is "
            "never changed. Choose another output with -o.",
        )


def _report(ir: ArtifactIR, strict: bool) -> None:
    """Warn the caller of `convert` of the notes and the assumptions, or with `strict` refuse the latter."""
    for note in ir.source.notes or ():
        warnings.warn(f"{NOTE_WARNING}: {note}", stacklevel=4)
    every = dict.fromkeys(item for policy in ir.policies.values() for item in policy.assumptions)
    lines = "".join(f"\n  {item.message} Settle it with {item.settle}" for item in every)
    if every and strict:
        raise Error("strict", f"The conversion would rest on assumptions:{lines}")
    if every:
        warnings.warn(f"{ASSUMPTION_WARNING} what the checkpoint does not record:{lines}", stacklevel=4)
