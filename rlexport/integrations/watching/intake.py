"""Noticing new checkpoints, and converting each before Tune can delete or overwrite it."""

import itertools
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlexport.exporter.convert import convert
from rlexport.exporter.reading.locate import Found, list_checkpoints
from rlexport.exporter.reading.scanning import rank, stamp
from rlexport.exporter.reading.scores import iteration_and_metrics
from rlexport.formats.artifact import Artifact
from rlexport.formats.errors import Error
from rlexport.integrations.watching.judging import Judge
from rlexport.integrations.watching.ledger import Ledger
from rlexport.integrations.watching.plan import Plan, digest

# After a failure, which may be a full disk or a flaky simulator. A restart tries again too.
_RETRY_SECONDS = (10, 60, 600)


@dataclass(frozen=True)
class Sighting:
    """A checkpoint's files as they were. Once they change, it is another one with another key."""

    found: Found
    key: str
    written: int

    @property
    def name(self) -> str:
        return f"{self.found.trial}/{self.found.path.name}"


@dataclass(frozen=True)
class Candidate:
    sighting: Sighting
    artifact: Artifact
    step: int
    tune: dict[str, float]


class Intake:
    def __init__(self, plan: Plan, ledger: Ledger, judge: Judge, warn: Callable[[str], None]) -> None:
        self._plan, self._ledger, self._judge, self._warn = plan, ledger, judge, warn
        self._key, self._done, self._count = plan.key(), set(ledger.every("checkpoint")), itertools.count()
        self._retries: dict[str, tuple[int, float]] = {}
        self.scratch = plan.workspace / "scratch"
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def unseen(self) -> list[Sighting]:
        """Oldest first within a trial, and the trials interleaved by the time of writing."""
        sightings, latest = [], dict[str, int]()
        for found in list_checkpoints(self._plan.experiment):
            sighting = self._sight(found)
            if (
                sighting.key not in self._done
                and self._retries.get(sighting.key, (0, 0))[1] <= time.monotonic()
            ):
                latest[found.trial] = max(sighting.written, latest.get(found.trial, 0))
                sightings.append((latest[found.trial], sighting))
        return [sighting for _, sighting in sorted(sightings, key=lambda pair: pair[0])]

    def take(self, sighting: Sighting) -> Candidate | None:
        """None if the files changed meanwhile: half of one checkpoint and half of another must never be served."""
        path = sighting.found.path
        try:
            iteration, tune = iteration_and_metrics(path)
            artifact = self._convert(path, self.scratch / str(next(self._count)))
        except (Error, OSError):
            if self._sight(sighting.found).key == sighting.key:
                raise
            return None
        if self._sight(sighting.found).key != sighting.key:
            shutil.rmtree(artifact)
            return None
        return Candidate(sighting, artifact, rank(path) or 0 if iteration is None else iteration, tune)

    def settle(self, sighting: Sighting) -> None:
        self._ledger.put("checkpoint", sighting.key, sighting.name)
        self._done.add(sighting.key)

    def postpone(self, sighting: Sighting) -> None:
        failures = self._retries.get(sighting.key, (0, 0))[0]
        wait = _RETRY_SECONDS[failures] if failures < len(_RETRY_SECONDS) else float("inf")
        self._retries[sighting.key] = failures + 1, time.monotonic() + wait

    def _sight(self, found: Found) -> Sighting:
        files = stamp(found.path, deep=True)
        # With no path in it, a key holds where the folder is mounted elsewhere.
        key = digest(self._key, found.trial, found.path.name, [file[1:] for file in files])
        return Sighting(found, key, max((file[2] for file in files), default=0))

    def _convert(self, checkpoint: Path, target: Path) -> Artifact:
        options = self._plan.conversion
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: self._warn(str(message))
            try:
                return convert(checkpoint, target, **options)
            except Error as error:
                if (
                    error.code != "needs-spaces"
                    or options.get("spaces")
                    or not (spaces := self._judge.spaces())
                ):
                    raise
                return convert(checkpoint, target, **{**options, "spaces": spaces})
