"""A local copy of the models at a URL, kept in step with it. A server follows the copy as it does any folder."""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlexport.errors import Error
from rlexport.formats.artifact import check_files, staged
from rlexport.formats.fetching import download_artifact
from rlexport.formats.folders import PIN_FILE, decode_pin, find_versions, listed_artifacts, version_number
from rlexport.formats.spec import SPEC_FILE
from rlexport.storage.archives import archive_stem, place_below
from rlexport.storage.atomic import new_files, remove_folder
from rlexport.storage.fetching import shown_as, source_place
from rlexport.storage.paths import StrPath
from rlexport.storage.stores import Entry, Location, read_start

_log = logging.getLogger("rlexport")
# Seconds after which an artifact that failed is downloaded again, although its listing is the same.
_RETRY_SECONDS = 60
_KEEPS = "What was copied keeps serving."

Listing = dict[str, Entry]


def mirrored(source: StrPath, poll: float, stack: ExitStack) -> Path | None:
    """Return a copy of the model or the models at a URL, which follows it every `poll` seconds until `stack` ends.

    Return None for any other source, such as a path, an archive or a checkpoint.
    """
    store = source_place(source)
    if not isinstance(store, Location):
        return None
    files = store.files()
    if not _holds_models(store, files):
        return None
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlexport-", ignore_cleanup_errors=True))
    folder = place_below(Path(scratch), store.name.lstrip(".") or "models")
    folder.mkdir(parents=True)
    stack.enter_context(shown_as(folder, store))
    mirror = Mirror(store, folder)
    mirror.start(files)
    _log.info("%s is copied to %s", store, folder)
    if poll:
        stack.enter_context(_following(mirror, poll))
    return folder


def _holds_models(store: Location, files: Listing) -> bool:
    """Return whether the store has a model, or is a folder that may yet get its first."""
    if any("/" not in name or version_number(name.partition("/")[2]) for name in listed_artifacts(files)):
        return True
    is_empty = all(any(part.startswith(".") for part in name.split("/")) for name in files)
    return is_empty and archive_stem(store.name) is None and store.is_dir()


@contextmanager
def _following(mirror: "Mirror", poll: float) -> Iterator[None]:
    stop = threading.Event()

    def follow() -> None:
        while not stop.wait(poll):
            mirror.update()

    thread = threading.Thread(target=follow, name="rlexport-mirror", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(1)  # A store that hangs must not hold up the exit.


class Mirror:
    """Copies artifacts and pins. Artifacts are named by their folder, relative to the store's."""

    def __init__(self, store: Location, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._copied: dict[str, Listing] = {}  # Each with its files as they were listed then.
        self._failed: dict[str, tuple[Listing, float, Error]] = {}
        self._doubted: dict[str, bytes] = {}  # Each model's pin that did not fit the last listing.
        self._logged: dict[str, str] = {}

    def start(self, files: Listing) -> None:
        """Make the first copy. Raise if the store has artifacts, and none could be copied."""
        problems = self._update(files)
        if problems and not self._copied:
            raise next(iter(problems.values()))
        self._report(problems)

    def update(self) -> None:
        """Bring the copy up to date. It never raises, and logs a problem once."""
        try:
            problems = self._update(self._store.files())
        except Exception as cause:  # The thread must outlive whatever a store or a full disk does.
            error = (
                cause if isinstance(cause, Error) else Error("io", f"{self._store} can't be copied: {cause}.")
            )
            problems = {"": error}
        self._report(problems)

    def _update(self, files: Listing) -> dict[str, Error]:
        """Return the problems, by the artifact or the folder that has them."""
        stored: dict[str, Listing] = {name: {} for name in listed_artifacts(files)}
        if self._copied and not stored:
            raise Error("not-found", f"{self._store} lists no artifact now.")
        for file, entry in files.items():
            parts = file.split("/")
            for name in {"", parts[0], "/".join(parts[:2])} & stored.keys():
                stored[name][file] = entry
        self._failed = {name: failure for name, failure in self._failed.items() if name in stored}
        problems = {}
        for model in sorted({_model_of(name) for name in (*stored, *self._copied)}):
            try:
                own = {name: listing for name, listing in stored.items() if _model_of(name) == model}
                self._update_model(model, own, f"{model}/{PIN_FILE}".lstrip("/") in files)
            except Error as error:
                problems[model] = error
        return problems | {f"{name}/": failure[2] for name, failure in self._failed.items()}

    def _update_model(self, model: str, stored: dict[str, Listing], has_pin: bool) -> None:
        """Update the artifacts in one folder, and its pin.

        The server looks at any moment, so the order never shows it a version that the store's pin holds back: first
        what the pin names, then the pin, then the rest. A pin that is gone goes last.
        """
        folder = place_below(self._folder, model)
        labels = {name.rpartition("/")[2]: name for name in stored}
        held = read_start(folder / PIN_FILE, 2**20)
        pin = (self._store / model / PIN_FILE).read() if has_pin or held is not None else None
        doubted = self._doubted.pop(model, None)
        named: list[str] = []
        if pin is not None and "" not in stored:
            try:
                named = list(decode_pin(pin, list(labels), folder))
            except Error:
                # It may name a version that is newer than the listing. If it fails again, the server tells why.
                if pin not in (held, doubted) and find_versions(folder):
                    self._doubted[model] = pin
                    return
            if held is None and not all(labels[label] in self._copied for label in named):
                held = _write_pin(folder, (next(iter(find_versions(folder)), None) or "").encode() or pin)
            for label in named:
                self._copy(labels[label], stored[labels[label]])
            if pin != held:
                _write_pin(folder, pin)
        for label in sorted(labels.keys() - named, key=version_number, reverse=True):
            self._copy(labels[label], stored[labels[label]])
        gone = [name for name in self._copied if _model_of(name) == model and name not in stored]
        for name in sorted(gone, key=lambda name: version_number(name.rpartition("/")[2])):
            if (self._store / name / SPEC_FILE).read() is None:  # A listing may have holes.
                remove_folder(place_below(self._folder, name))
                del self._copied[name]
        if pin is None:
            (folder / PIN_FILE).unlink(missing_ok=True)
        if model and not any(_model_of(name) == model or name == model for name in (*stored, *self._copied)):
            shutil.rmtree(folder, ignore_errors=True)

    def _copy(self, name: str, listing: Listing) -> None:
        """Put an artifact in place, if it is new or changed, and its files match its spec."""
        source, target = self._store / name, place_below(self._folder, name)
        if self._is_current(name, listing):
            self._failed.pop(name, None)
            return
        if (
            name in self._failed
            and self._failed[name][0] == listing
            and time.monotonic() < self._failed[name][1]
        ):
            return
        try:
            with staged(target, overwrite=True) as stage, shown_as(stage, source):
                download_artifact(source, stage)
                check_files(stage)
        except Error as error:
            if error.code == "io":
                raise
            refusal = Error(error.code, f"{source} is not served: {error}")
            self._failed[name] = listing, time.monotonic() + _RETRY_SECONDS, refusal
        else:
            self._copied[name] = listing
            self._failed.pop(name, None)

    def _is_current(self, name: str, listing: Listing) -> bool:
        """Return whether the copy has the store's spec, which holds the hash of every other file."""
        spec, file = place_below(self._folder, name) / SPEC_FILE, f"{name}/{SPEC_FILE}".lstrip("/")
        if name not in self._copied or not spec.is_file():
            return False
        if listing[file].tag:
            return listing[file] == self._copied[name][file]
        return (self._store / file).read() == spec.read_bytes()

    def _report(self, problems: dict[str, Error]) -> None:
        # An outage's words vary from one look to the next.
        kinds = {name: "io" if error.code == "io" else error.message for name, error in problems.items()}
        for name, error in problems.items():
            if self._logged.get(name) != kinds[name]:
                _log.error("%s %s", error, _KEEPS)
        if "io" in self._logged.values() and "io" not in kinds.values():
            _log.info("%s is followed again", self._store)
        self._logged = kinds


def _model_of(artifact: str) -> str:
    return artifact.rpartition("/")[0]


def _write_pin(model: Path, content: bytes) -> bytes:
    with new_files([model / PIN_FILE]) as (stage,):
        stage.write_bytes(content)
    return content
