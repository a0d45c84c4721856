"""The loop: take each new checkpoint, evaluate it, plot it, and publish it if it is due."""

import logging
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.tune.locate import no_checkpoint, score_facts
from rlexport.formats.artifact import Artifact, amend_source
from rlexport.storage.fetching import nothing_at
from rlexport.storage.stores import Location, Place, as_source
from rlexport.workflows.watch.evaluator import ALL_AGENTS, Evaluator, Metrics
from rlexport.workflows.watch.experiment import Experiment
from rlexport.workflows.watch.options import WatchOptions, digest
from rlexport.workflows.watch.scanner import Candidate, CheckpointRef, Scanner
from rlexport.workflows.watch.state_store import LEDGER_FILE, StateStore, UploadedStateStore
from rlexport.workflows.watch.tensorboard import TensorBoardWriter
from rlexport.workflows.watch.versions import Versions

_log = logging.getLogger("rlexport.watch")
_MOST_WAITING = 32  # Converted and not yet evaluated. It bounds the disk that a backlog takes.


@contextmanager
def open_watcher(
    options: WatchOptions, on_publish: Callable[[Place], None] = lambda _: None
) -> Iterator["Watcher"]:
    workspace = options.workspace
    with ExitStack() as stack:
        if isinstance(workspace, Location):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlexport-")))
            store: StateStore = UploadedStateStore(workspace, folder)
        else:
            folder, store = workspace, StateStore(workspace / LEDGER_FILE)
        stack.enter_context(closing(store))
        stack.callback(shutil.rmtree, folder / "scratch" / "experiment", ignore_errors=True)
        yield Watcher(options, store, folder / "scratch", on_publish)


class Watcher:
    def __init__(
        self, options: WatchOptions, store: StateStore, scratch: Path, on_publish: Callable[[Place], None]
    ) -> None:
        self._options, self._store, self._on_publish = options, store, on_publish
        self._versions, self._evaluator = Versions(options.model, store), Evaluator(options, store)
        self._tensorboard = TensorBoardWriter(options.tensorboard) if options.tensorboard else None
        self._scanner = Scanner(options, store, self._evaluator, scratch, self._warn_once)
        self._experiment = Experiment(options.experiment, scratch)
        self._needs_result = self._evaluator.asks_tune and options.promote == "best"
        self._waiting: dict[str, Candidate] = {}
        self._warned: set[str] = set()
        self.failures: dict[str, Error] = {}  # By checkpoint, until it succeeds.

    def require_checkpoint(self) -> None:
        """Raise, with the reason, unless the experiment has a finished checkpoint."""
        found = self._experiment.checkpoints()
        if found is None and isinstance(self._options.experiment, Location):
            raise nothing_at(self._options.experiment)
        if not found:
            with self._experiment.naming_the_store():
                raise no_checkpoint(self._experiment.folder)

    def run(self, finish: threading.Event) -> None:
        """Watch until `finish` is set, then deal with the checkpoints that exist, and return."""
        self._prune()
        unseen: deque[CheckpointRef] = deque()
        next_look, last = 0.0, False
        while not last or unseen or self._waiting:
            if not last and (finish.is_set() or time.monotonic() >= next_look):
                last, started = finish.is_set(), time.monotonic()
                unseen = deque(self._unseen(last))
                # Looking at a very large experiment takes a fifth of the time at most.
                next_look = time.monotonic() + max(self._options.poll, 4 * (time.monotonic() - started))
            while unseen and len(self._waiting) < _MOST_WAITING:
                self._take(unseen.popleft(), last)
            if self._waiting:
                self._decide(self._waiting.pop(next(iter(self._waiting))))
            else:
                finish.wait(next_look - time.monotonic())
            self._save()
        self._store.save()

    def _save(self) -> None:
        try:
            self._store.save()
        except Error as error:
            if error.code != "io":
                raise
            self._warn_once(str(error))

    def _unseen(self, last: bool) -> list[CheckpointRef]:
        experiment = self._options.experiment
        try:
            found = self._experiment.checkpoints()
        except Error as error:
            self._warn_once(str(error))
            if last and isinstance(experiment, Location):  # Checkpoints may be left unseen.
                self.failures[str(experiment)] = error
            return []
        if found is None:
            self._warn_once(f"{experiment} does not exist{'' if last else ' yet'}.")
        unseen = self._scanner.unseen(found or [])
        if last and self._scanner.shrinking:  # It may have been overwritten with fewer files.
            time.sleep(1)
            return self._unseen(last)
        return [item for item in unseen if item.key not in self._waiting]

    def _take(self, reference: CheckpointRef, last: bool) -> None:
        with self._surviving(reference):
            if self._needs_result and not reference.found.metrics:
                if last:  # Until then it may come: Tune writes a result some time after its checkpoint.
                    raise Error(
                        "not-found", "Tune has recorded no result for it. With --env, none is needed."
                    )
            elif candidate := self._scanner.take(reference):
                self._waiting[reference.key] = candidate

    def _decide(self, candidate: Candidate) -> None:
        with self._surviving(candidate.reference):
            metrics = self._evaluator.metrics(candidate.artifact)
            score: tuple[str, float] | None = None
            try:
                score = self._evaluator.score(metrics, candidate.tune)
            except Error as error:
                if self._options.promote == "best":
                    raise
                if self._options.metric:
                    self._warn_once(str(error))
            finally:
                self._plot(candidate, metrics, score)
            verdict = self._refusal(candidate, score) or self._publish(candidate, score)
            measured = f"{score[0]} {score[1]:.6g}, " if score else ""
            _log.info("%s: %s%s", candidate.reference.name, measured, verdict)
            self._scanner.settle(candidate.reference)
            self.failures.pop(candidate.reference.name, None)
        shutil.rmtree(candidate.artifact, ignore_errors=True)

    def _refusal(self, candidate: Candidate, score: tuple[str, float] | None) -> str | None:
        """Return why a candidate is not published, or None.

        An improvement is one on the newest version, as the present settings score that.
        """
        if self._options.promote == "all" or score is None:
            return "published before" if self._versions.has_had(candidate.artifact) else None
        if not (newest := self._versions.newest()):
            return None
        try:
            rival = Artifact(as_source(newest))
            if rival.id == candidate.artifact.id:
                return f"the same as version {newest.name}"
            metrics = self._evaluator.metrics(rival)
            _, bar = self._evaluator.score(metrics, self._versions.tune_metrics(newest))
        except Error as error:
            if error.code not in ("not-found", "corrupt"):
                raise
            self._warn_once(f"{newest} has no {score[0]} to compare with, so any checkpoint improves on it.")
            return None
        better = score[1] > bar if self._options.mode == "max" else score[1] < bar
        return None if better else f"no better than version {newest.name} with {bar:.6g}"

    def _publish(self, candidate: Candidate, score: tuple[str, float] | None) -> str:
        facts = score_facts(candidate.reference.found.trial, candidate.tune, score)
        amend_source(candidate.artifact.path, **facts)
        version = self._versions.publish(candidate.artifact, candidate.tune)
        self._on_publish(version)
        self._prune()
        return f"published as {version}"

    def _prune(self) -> None:
        try:
            if self._options.keep:
                self._versions.prune(self._options.keep, self._scanner.scratch)
        except (Error, OSError) as error:
            self._warn_once(f"Old versions can't be removed: {error}")

    def _plot(self, candidate: Candidate, metrics: Metrics, score: tuple[str, float] | None) -> None:
        trial = candidate.reference.found.trial
        if score and self._evaluator.asks_tune:
            whose = self._options.policy or ALL_AGENTS
            metrics = {**metrics, whose: {**metrics.get(whose, {}), f"tune/{score[0]}": score[1]}}
        key = digest(trial, candidate.artifact.id, candidate.step, metrics)
        if self._tensorboard and not self._store.get("point", key):
            self._tensorboard.plot(trial, candidate.step, metrics)
            self._store.put("point", key, True)

    @contextmanager
    def _surviving(self, reference: CheckpointRef) -> Iterator[None]:
        """Log and postpone a checkpoint that fails in the block, so that it does not end the watch."""
        try:
            with self._experiment.naming_the_store():
                yield
        except Exception as cause:
            expected = isinstance(cause, Error | OSError)
            error = cause if isinstance(cause, Error) else Error("io" if expected else "internal", str(cause))
            if str(self.failures.get(reference.name)) != str(error):
                _log.error("%s: %s", reference.name, error, exc_info=not expected)
            self.failures[reference.name] = error
            self._scanner.postpone(reference)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)
