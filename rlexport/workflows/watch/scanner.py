"""Noticing new checkpoints, and converting each before Tune can delete or overwrite it."""

import itertools
import math
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlexport.errors import Error
from rlexport.exporter.convert import convert
from rlexport.exporter.frontends.rllib.tune.locate import CheckpointInfo
from rlexport.exporter.frontends.rllib.tune.scanning import rank, stamp
from rlexport.exporter.frontends.rllib.tune.scores import iteration_and_metrics
from rlexport.formats.artifact import Artifact
from rlexport.workflows.watch.evaluator import Evaluator
from rlexport.workflows.watch.options import WatchOptions, digest
from rlexport.workflows.watch.state_store import StateStore

# After a failure, which may be a full disk or a flaky simulator. A restart tries again too.
_RETRY_SECONDS = (10, 60, 600)
# For so long after it has lost files, a checkpoint is taken to be in the middle of a deletion.
_DELETION_SECONDS = 5


@dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint's files as they were. Once they change, it is another one with another key."""

    found: CheckpointInfo
    key: str
    written: int
    files: int

    @property
    def name(self) -> str:
        return f"{self.found.trial}/{self.found.path.name}"


@dataclass(frozen=True)
class Candidate:
    reference: CheckpointRef
    artifact: Artifact
    step: int
    tune: dict[str, float]


class Scanner:
    def __init__(
        self,
        options: WatchOptions,
        store: StateStore,
        evaluator: Evaluator,
        scratch: Path,
        warn: Callable[[str], None],
    ) -> None:
        self._options, self._store, self._evaluator, self._warn = options, store, evaluator, warn
        self._key, self._done, self._count = options.key(), set(store.every("checkpoint")), itertools.count()
        self._retries: dict[str, tuple[int, float]] = {}
        self._files: dict[Path, int] = {}  # How many each checkpoint had at the last look.
        self.shrinking: dict[Path, float] = {}  # When each last lost files.
        self.scratch = scratch
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def unseen(self, checkpoints: list[CheckpointInfo]) -> list[CheckpointRef]:
        """Return the new ones: oldest first within a trial, and the trials in the order of writing.

        One that has no files, or has just lost some, may be being deleted, and is left for a later look.
        """
        references, latest = [], dict[str, int]()
        counts, losses, now = self._files, self.shrinking, time.monotonic()
        self._files, self.shrinking = {}, {}
        for found in checkpoints:
            reference = self._reference(found)
            self._files[found.path] = reference.files
            lost = now if reference.files < counts.get(found.path, 0) else losses.get(found.path, -math.inf)
            if now - lost < _DELETION_SECONDS:
                self.shrinking[found.path] = lost
            elif (
                reference.files
                and reference.key not in self._done
                and self._retries.get(reference.key, (0, 0))[1] <= now
            ):
                latest[found.trial] = max(reference.written, latest.get(found.trial, 0))
                references.append((latest[found.trial], reference))
        return [reference for _, reference in sorted(references, key=lambda pair: pair[0])]

    def take(self, reference: CheckpointRef) -> Candidate | None:
        """Convert a checkpoint. Return None if its files changed meanwhile, since a mix of two must never be served."""
        path = reference.found.path
        try:
            iteration, tune = iteration_and_metrics(path)
            artifact = self._convert(path, self.scratch / str(next(self._count)))
        except (Error, OSError):
            if self._reference(reference.found).key == reference.key:
                raise
            return None
        if self._reference(reference.found).key != reference.key:
            shutil.rmtree(artifact)
            return None
        return Candidate(reference, artifact, rank(path) or 0 if iteration is None else iteration, tune)

    def settle(self, reference: CheckpointRef) -> None:
        self._store.put("checkpoint", reference.key, reference.name)
        self._done.add(reference.key)

    def postpone(self, reference: CheckpointRef) -> None:
        failures = self._retries.get(reference.key, (0, 0))[0]
        wait = _RETRY_SECONDS[failures] if failures < len(_RETRY_SECONDS) else math.inf
        self._retries[reference.key] = failures + 1, time.monotonic() + wait

    def _reference(self, found: CheckpointInfo) -> CheckpointRef:
        files = stamp(found.path, deep=True)
        # With no path in it, a key holds where the folder is mounted elsewhere.
        key = digest(self._key, found.trial, found.path.name, [file[1:] for file in files])
        return CheckpointRef(found, key, max((file[2] for file in files), default=0), len(files))

    def _convert(self, checkpoint: Path, target: Path) -> Artifact:
        keywords = self._options.conversion
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: self._warn(str(message))
            try:
                return convert(checkpoint, target, **keywords)
            except Error as error:
                if (
                    error.code != "needs-spaces"
                    or keywords.get("spaces")
                    or not (spaces := self._evaluator.spaces())
                ):
                    raise
                return convert(checkpoint, target, **{**keywords, "spaces": spaces})
