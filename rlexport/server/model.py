"""One served model: its versions on disk and in memory, and which of them answers by default."""

import asyncio
import hashlib
import logging
import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rlexport.errors import Error, brief, listing
from rlexport.formats import folders
from rlexport.formats.artifact import Bundle, read_bundle, read_spec
from rlexport.formats.spaces import leaves
from rlexport.formats.spaces.comparison import mismatches
from rlexport.formats.spec import Spec
from rlexport.runtime.runner import Runner, StepBatch, StepResult, overflow_error, overflowed_rows
from rlexport.server.batching import Batcher
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics
from rlexport.server.options import ServerOptions

_SMALL_WEIGHTS = 2**23
_SMALL_OBSERVATION = 2**12


class ServedPolicy:
    def __init__(
        self,
        model: str,
        version: str,
        runner: Runner,
        options: ServerOptions,
        metrics: Metrics,
        health: Health,
    ) -> None:
        self.model, self.version, self.runner = model, version, runner
        self.names = model, version
        counts = metrics.for_policy(model, runner.bundle.policy_id)
        self.batcher = Batcher(runner, options.max_queue, counts, health)

    async def run(self, batch: StepBatch) -> StepResult:
        result = await self.submit(batch)
        if rows := overflowed_rows(result):
            raise overflow_error(f"row {rows[0]} of the batch") if batch.size > 1 else overflow_error()
        return result

    async def submit(self, batch: StepBatch) -> StepResult:
        """Run a batch, and leave it to the caller to look for rows that overflowed."""
        future: asyncio.Future[StepResult | Exception] = asyncio.get_running_loop().create_future()
        self.batcher.submit(batch, lambda result: None if future.cancelled() else future.set_result(result))
        result = await future
        if isinstance(result, Exception):
            raise result
        return result


class ServedVersion:
    def __init__(
        self,
        model: str,
        label: str,
        folder: Path,
        spec: Spec,
        options: ServerOptions,
        metrics: Metrics,
        health: Health,
    ) -> None:
        self.label, self.artifact, self.spec = label, spec.id, spec
        self.names = model, label
        assumed = [item.message for policy in spec.policies.values() for item in policy.assumptions]
        self.assumptions = list(dict.fromkeys(assumed))
        if options.strict and assumed:
            raise Error(
                "strict",
                f"{folder} rests on assumptions, which --strict refuses: {' '.join(self.assumptions)} "
                "`rlexport inspect` shows how to settle them.",
            )
        self.policies: dict[str, ServedPolicy] = {}
        for name in spec.policies:
            bundle = read_bundle(folder, name, spec)
            runner = Runner(bundle, replace(options.engine, threads=_threads(bundle, options)))
            self.policies[name] = ServedPolicy(model, label, runner, options, metrics, health)
        self.runners = {name: policy.runner for name, policy in self.policies.items()}
        self.codecs = {name: runner.states for name, runner in self.runners.items()}
        self.engine = next(iter(self.runners.values())).engine

    def policy(self, wanted: str | int | None) -> ServedPolicy:
        return self.policies[self.spec.choose_policy(wanted)]


def _threads(bundle: Bundle, options: ServerOptions) -> int | None:
    """Return the threads for one batch.

    A small network takes less time than waking a second thread does.
    """
    numbers = sum(math.prod(leaf.shape) for _, leaf in leaves(bundle.policy.observation_space))
    small = len(bundle.weights) < _SMALL_WEIGHTS and numbers < _SMALL_OBSERVATION
    return options.engine.threads or (1 if small else options.cores)


def _space_changes(old: Spec, new: Spec) -> Iterator[str]:
    if old.policies.keys() != new.policies.keys():
        yield f"its policies are {listing(new.policies)}, not {listing(old.policies)}"
    for name in filter(new.policies.__contains__, old.policies):
        for kind in ("observation", "action"):
            before, after = (getattr(spec.policies[name], f"{kind}_space") for spec in (old, new))
            if mismatches(after, before, dtypes=True, bounds=1e-6):
                yield f"the {kind} space of {brief(name)} is {after}, not {before}"


log = logging.getLogger("rlexport")
_random = random.Random()  # Not the module's, which the host program may have seeded.

# How many versions stay loaded only because requests named them.
MAX_REQUESTED = 4
# These faults may pass with no change to the files, as a full GPU or a disk's hiccup does.
_MAY_PASS = ("internal", "io", "no-device")
_RETRY_SECONDS = 30


class Stored(NamedTuple):
    """A version on disk."""

    label: str
    folder: Path
    stamp: folders.Stamp
    artifact: str
    checksum: str


class _Failure(NamedTuple):
    error: Error
    stamp: folders.Stamp
    until: float


class Model:
    """One thread at a time changes it. The event loop reads it meanwhile, so lists are replaced, not changed."""

    def __init__(
        self, name: str, folder: Path, options: ServerOptions, metrics: Metrics, health: Health
    ) -> None:
        self.name, self.folder = name, folder
        self._options, self._metrics, self._health = options, metrics, health
        self.pinned = False
        self.stored: list[Stored] = []  # Newest first.
        # Each one's share of the new episodes: the default, then the canary if there is one.
        self.current: dict[ServedVersion, float] = {}
        self._recent: list[ServedVersion] = []  # The current ones, then those before them.
        self._changes: dict[str, str] = {}  # How the spaces differ from the default's, by checksum.
        self._requested: list[ServedVersion] = []
        self._failures: dict[Path, _Failure] = {}
        self._load_began = -math.inf

    @property
    def default(self) -> ServedVersion:
        return self._recent[0]

    @property
    def loaded(self) -> list[ServedVersion]:
        return self._recent + self._requested

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(item.label for item in self._every()))

    @property
    def shares(self) -> folders.Pin:
        return {version.label: share for version, share in self.current.items()}

    def draw(self, episode_id: str | None) -> ServedVersion:
        """Return the version for a new episode.

        An id gets the same one on every replica, and stays on the newer version as that one's share grows.
        """
        current = self.current
        if len(current) < 2:
            return self.default
        older, newer = sorted(current, key=lambda version: folders.version_number(version.label))
        if episode_id is None:
            point = _random.random()
        else:
            point = int.from_bytes(hashlib.blake2s(episode_id.encode(), digest_size=4).digest()) / 2**32
        return newer if point < current[newer] else older

    def refresh(self, versions: dict[str | None, Path]) -> None:
        """Follow the versions that are on disk. If this raises, the default is as it was."""
        self._failures = {path: item for path, item in self._failures.items() if path in versions.values()}
        known = {item.folder: item for item in self.stored}
        found = {name: self._identify(name, path, known.get(path)) for name, path in versions.items()}
        self.stored = [item for item in found.values() if item]
        on_disk = {(item.label, item.checksum) for item in self.stored}
        self._requested = [item for item in self._requested if (item.label, item.spec.checksum) in on_disk]

        names = [name for name in versions if name]
        pin = folders.read_pin(self.folder, names) if names else {}
        if pin:
            shares = {self._pinned(name, found[name]): share for name, share in pin.items()}
            self.pinned = True
            self._make_current(shares)
        else:
            self._follow_newest(found)
            self.pinned = False

    def _pinned(self, label: str, item: Stored | None) -> ServedVersion:
        # Where its files are broken or being replaced, the copy in memory is whole.
        version = (item and self._load(item)) or next(
            (one for one in self.current if one.label == label), None
        )
        if version is None:
            raise self._failure(self._failures.get(self.folder / label))
        self._has_other_spaces(version.label, version.spec, "")
        return version

    def _follow_newest(self, found: dict[str | None, Stored | None]) -> None:
        for name, item in found.items():
            if version := item and not self._is_held_back(item) and self._load(item):
                self._has_other_spaces(version.label, version.spec, "")
                self._make_current({version: 1})
                return
            if self._recent and name in (None, self.default.label):
                break  # Its files are broken or being replaced, and the copy in memory is whole.
        else:
            if not any(item and self._is_held_back(item) for item in found.values()):
                raise self._failure(next(iter(self._failures.values()), None))
        self._make_current({self.default: 1})

    def _failure(self, failure: _Failure | None) -> Error:
        return failure.error if failure else Error("not-found", f"{self.folder} holds no artifact.")

    def _is_held_back(self, item: Stored) -> bool:
        if not (self._options.same_spaces and self._recent):
            return False
        if item.checksum in self._changes:
            return bool(self._changes[item.checksum])
        try:
            spec = read_spec(item.folder)
        except Error:
            return False  # Loading it says why.
        how = "name it in the pin file" if item.folder != self.folder else "restart the server"
        return self._has_other_spaces(item.label, spec, f" It is held back: to serve it, {how}.")

    def _has_other_spaces(self, label: str, spec: Spec, advice: str) -> bool:
        """Return whether a version's spaces differ from the default's, which is logged and counted once."""
        if self._recent and spec.checksum not in self._changes:
            changes = self._changes[spec.checksum] = "; ".join(_space_changes(self.default.spec, spec))
            if changes:
                self._metrics.space_changes[self.name] += 1
                text = "Model %s: version %s has other spaces than version %s: %s.%s"
                log.warning(text, self.name, label, self.default.label, changes, advice)
        return bool(self._changes.get(spec.checksum))

    def fall_back_to(self, shares: folders.Pin, versions: dict[str | None, Path]) -> None:
        """Serve these versions, if they load.

        A new worker starts from its siblings', since the pin may be wrong, or a newer version be held back.
        """
        stored = filter(None, (self._identify(name, path, None) for name, path in versions.items()))
        loaded = {item.label: self._load(item) for item in stored if item.label in shares}
        current = {version: share for label, share in shares.items() if (version := loaded.get(label))}
        if current and len(current) == len(shares):
            self._make_current(current)

    def has_failed(self, label: str) -> bool:
        return self.folder / label in self._failures

    def has_loaded_within(self, seconds: float) -> bool:
        """Return whether a version began to load in the last seconds."""
        return time.monotonic() - self._load_began <= seconds

    def load_earlier(self) -> None:
        """Load the versions before the default, for a new process, which may be sent the episodes that others began."""
        number = folders.version_number(self.default.label)
        earlier = [item for item in self.stored if folders.version_number(item.label) < number]
        earlier = [item for item in earlier if not self._in_memory(item)]
        self._recent = [*self._recent, *filter(None, map(self._load, earlier[: self._options.keep]))]

    def load_requested(self, item: Stored) -> ServedVersion | None:
        version = self._load(item)
        if version and version not in self.loaded:
            self._requested = [version, *self._requested][:MAX_REQUESTED]
        return version

    def find(self, version: str | None, artifact: str | None) -> ServedVersion | Stored | None:
        """Return the version that a request means, in memory or on disk.

        `version` is a label or an artifact's id; `artifact` is the id in an episode's state.
        """
        label = version and folders.match_version(version, self.labels)
        for item in self._every():
            if artifact in (None, item.artifact) and (
                version in (None, item.artifact) or item.label == label
            ):
                return (self._in_memory(item) or item) if isinstance(item, Stored) else item
        return None

    def _every(self) -> list[ServedVersion | Stored]:
        """Return every version: the disk before memory, where a label may also name an artifact that has since
        been replaced.
        """
        return [*self.current, *self.stored, *self.loaded]

    def _in_memory(self, item: Stored) -> ServedVersion | None:
        same = (one for one in self.loaded if (one.label, one.spec.checksum) == (item.label, item.checksum))
        return next(same, None)

    def _make_current(self, current: dict[ServedVersion, float]) -> None:
        if current == self.current:
            return
        new = [version for version in current if version not in self.current]
        if self._recent and new:
            self._metrics.reloads[self.name, "loaded"] += 1
        default, *canaries = current
        if not self._recent or default is not self.default:
            self._changes = {version.spec.checksum: "" for version in current}
        artifacts = {version.artifact for version in current}
        earlier = [item for item in self._recent if item.artifact not in artifacts]
        self._recent, self.current = [*current, *earlier[: self._options.keep]], current
        self._requested = [item for item in self._requested if item not in current]
        engine = default.engine
        log.info(
            "Model %s is at version %s, on %s (%s)", self.name, default.label, engine.name, engine.device
        )
        for version in canaries:
            text = "Model %s gives version %s %g%% of the new episodes"
            log.info(text, self.name, version.label, 100 * current[version])
        for message in dict.fromkeys(message for version in new for message in version.assumptions):
            log.warning("Model %s rests on an assumption: %s", self.name, message)

    def _identify(self, name: str | None, folder: Path, known: Stored | None) -> Stored | None:
        stamp = folders.spec_stamp(folder)
        if known and stamp in (known.stamp, ()):  # No spec: it is being replaced right now.
            return known
        if not stamp or self._failed_before(folder):
            return None
        before = folders.files_stamp(folder)
        try:
            spec = read_spec(folder)
        except Error as error:
            self._fail(folder, before, error)
            return None
        return Stored(name or spec.id, folder, stamp, spec.id, spec.checksum)

    def _load(self, item: Stored) -> ServedVersion | None:
        if (version := self._in_memory(item)) or self._failed_before(item.folder):
            return version
        before, self._load_began = folders.files_stamp(item.folder), time.monotonic()
        try:
            spec = read_spec(item.folder)
            if spec.checksum != item.checksum:
                return None  # Replaced a moment ago. The next look finds it.
            return ServedVersion(
                self.name, item.label, item.folder, spec, self._options, self._metrics, self._health
            )
        except Error as error:
            self._fail(item.folder, before, error)
        except Exception as error:  # One model must not stop the others' reloads.
            log.exception("Model %s: loading %s failed", self.name, item.folder.name)
            self._fail(item.folder, before, Error("internal", f"{item.folder} can't be loaded: {error!r}"))
        return None

    def _failed_before(self, folder: Path) -> bool:
        failure = self._failures.get(folder)
        return bool(
            failure and time.monotonic() < failure.until and failure.stamp == folders.files_stamp(folder)
        )

    def _fail(self, folder: Path, stamp: folders.Stamp, error: Error) -> None:
        until = time.monotonic() + (_RETRY_SECONDS if error.code in _MAY_PASS else math.inf)
        # A copy, because the traceback holds the weights.
        self._failures[folder] = _Failure(Error(error.code, error.message), stamp, until)
        self._metrics.reloads[self.name, "failed"] += 1
        log.error("Model %s: %s is not served (%s): %s", self.name, folder.name, error.code, error)
