"""Notes on the files that a conversion passes over: those of an earlier save, and damaged optional ones.

RLlib never clears a folder before it saves there. Each layout's reader takes what the last save's own records
list, as RLlib's restore does, and reports the rest as `Checkpoint.leftovers`.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rlexport.errors import brief, listing
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    is_damaged,
    load_optional,
    state_file,
    state_files,
)
from rlexport.exporter.frontends.rllib.checkpoint.markers import as_count
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint


def existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def leftover_notes(checkpoint: Checkpoint) -> Iterator[str]:
    folder = checkpoint.path
    if checkpoint.leftovers:
        names = sorted({path.relative_to(folder).as_posix() for path in checkpoint.leftovers})
        yield (
            "The folder was saved to more than once. These are not part of the save that RLlib restores, and "
            f"were left out: {listing(names)}. A policy's folder among them converts if you give its path."
        )
    stems = ("algorithm_state", "policy_state", "module_state") if folder.is_dir() else ()
    if stem := next((stem for stem in stems if len(state_files(folder, stem)) > 1), None):
        taken = state_file(folder, stem)
        assert taken
        others = " or ".join(_with_iteration(file) for file in state_files(folder, stem) if file != taken)
        yield (
            f"The folder was saved to in more than one format. RLlib restores {_with_iteration(taken)} and not "
            f"{others}, and so does this conversion. For the other, convert a copy without the *{taken.suffix} "
            "states."
        )


def _with_iteration(file: Path) -> str:
    iteration = as_count(load_optional(file).get("training_iteration"))
    return file.name if iteration is None else f"{file.name} (iteration {iteration})"


def damage_notes(files: Iterable[Path]) -> Iterator[str]:
    """Name those of these optional files that exist and can't be read."""
    for file in filter(Path.exists, files):
        if is_damaged(file):
            yield f"{brief(file.name)} is damaged or can't be read, so what it records was not used."
