"""Every model that is served, kept in step with the disk."""

import asyncio
import logging
import time
from pathlib import Path

from rlexport.errors import Error, brief, listing
from rlexport.server import folders
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics
from rlexport.server.model import Model, ServedPolicy, ServedVersion, Stored
from rlexport.server.options import ServerOptions

log = logging.getLogger("rlexport")

# Seconds that a model outlives its folder, which may be in the middle of `rm -r` and `cp -r`.
_GRACE = 10.0
# Seconds between two looks at the disk, however many requests name unknown things. A slow look adds to it.
_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
# These are about the machine or the flags, so no other artifact would do better.
_FATAL = ("bad-argument", "needs-extra", "no-device")


class Repository:
    def __init__(self, options: ServerOptions, metrics: Metrics, health: Health) -> None:
        self._options, self._metrics, self._health = options, metrics, health
        self.max_batch = options.max_batch
        self._paths = [
            path.absolute() if path.name not in ("", "..") else path.resolve() for path in options.paths
        ]
        self.models: dict[str, Model] = {}  # Replaced, never changed.
        self._known: dict[Path, Model] = {}  # Also those with nothing to serve.
        self._seen: dict[Path, float] = {}
        self._problems: set[str] = set()
        self._lock = asyncio.Lock()
        self._looked = self._rested = 0.0
        self._start()

    async def find(
        self,
        model: str | None = None,
        version: str | None = None,
        policy: str | int | None = None,
        artifact: str | None = None,
    ) -> ServedPolicy:
        known = self._model(model)
        default = known and known.default
        if (
            default
            and version in (None, default.label, default.artifact)
            and artifact in (None, default.artifact)
        ):
            return default.policy(policy)
        return (await self.find_version(model, version, artifact)).policy(policy)

    async def find_version(
        self, name: str | None, version: str | None = None, artifact: str | None = None
    ) -> ServedVersion:
        model = self._model(name)
        found = model and model.find(version, artifact)
        if not found and self._options.poll:
            await self.refresh()  # Another worker or replica may have seen the disk more recently.
            model = self._model(name)
            found = model and model.find(version, artifact)
        if model is None:
            raise self._no_model(name)
        if isinstance(found, Stored):
            async with self._lock:
                loaded = await asyncio.to_thread(model.load_requested, found)
            if loaded is None and artifact is None:
                raise Error(
                    "not-found", f"Version {brief(version)} can't be loaded. The server's log says why."
                )
            found = loaded
        if not found:
            raise _no_version(model, version, artifact)
        return found

    async def refresh(self) -> None:
        """Return after a look at the disk that began after this call."""
        asked = time.monotonic()
        async with self._lock:
            if self._looked <= asked:
                await asyncio.sleep(self._rested - time.monotonic())
                self._looked = time.monotonic()
                await asyncio.to_thread(self._refresh)
                now = time.monotonic()
                self._rested = now + min(_PAUSE + 2 * (now - self._looked), _LONGEST_PAUSE)

    async def follow(self) -> None:
        """Look at the disk again and again.

        Polling, unlike file events, also works on network disks and through swapped symlinks.
        """
        while True:
            await asyncio.sleep(self._options.poll)
            await self.refresh()

    def _model(self, name: str | None) -> Model | None:
        if name is not None:
            return self.models.get(name)
        if len(self.models) > 1:
            raise Error(
                "bad-argument", f"There are several models: set `model` to one of {listing(self.models)}."
            )
        return next(iter(self.models.values()), None)

    def _no_model(self, name: str | None) -> Error:
        if not self.models:
            return Error("busy", "No model is loaded yet. Try again shortly.")
        return Error("not-found", f"There is no model {brief(name)}, only {listing(self.models)}.")

    def _start(self) -> None:
        for path in self._paths:
            if not folders.find_models(path) and not folders.is_empty(path):
                raise Error("not-found", f"{path} is no artifact, and no folder of models.")
            errors = self._refresh_path(path)
            served = any(model.folder.is_relative_to(path) for model in self.models.values())
            if fatal := [error for error in errors if error.code in _FATAL or not served]:
                raise fatal[0]
            self._report(errors)
        for model in self.models.values():
            model.load_earlier()
        if not self.models:
            log.warning("There is no model yet. /readyz fails until one appears.")

    def _refresh(self) -> None:
        try:
            self._report([error for path in self._paths for error in self._refresh_path(path)])
        except Exception:  # Such as a network disk that fails. What is loaded keeps serving.
            log.exception("The model folders can't be read")
            return
        for folder, seen in list(self._seen.items()):
            if self._looked - seen > _GRACE and folder not in self._paths and folder.parent.is_dir():
                model = self._known.pop(folder)
                del self._seen[folder]
                self.models = {name: item for name, item in self.models.items() if item is not model}
                log.info("Model %s is unloaded: its folder is gone", model.name)

    def _refresh_path(self, path: Path) -> list[Error]:
        errors = []
        for name, folder in folders.find_models(path).items():
            if folder not in self._known:
                self._known[folder] = Model(name, folder, self._options, self._metrics, self._health)
            model, self._seen[folder] = self._known[folder], time.monotonic()
            try:
                if (other := self.models.get(name, model)) is not model:
                    raise Error(
                        "bad-argument", f"{other.folder} and {folder} have the same name. Rename one."
                    )
                model.refresh()
                self.models = {**self.models, name: model}
            except Error as error:
                errors.append(Error(error.code, error.message))
        return errors

    def _report(self, errors: list[Error]) -> None:
        """Say each problem once, not at every look."""
        problems = {error.message for error in errors}
        for message in problems - self._problems:
            log.error("%s", message)
        self._problems = problems


def _no_version(model: Model, version: str | None, artifact: str | None) -> Error:
    if artifact and not (version and model.find(None, artifact)):
        return Error(
            "gone",
            f"This episode began on artifact {artifact}, which the model {brief(model.name)} does not have "
            'any more, or never had. Start a new episode with "state": null.',
        )
    if artifact:
        return Error("bad-state", f"The state is not from version {brief(version)}. Leave `version` out.")
    return Error("not-found", f"There is no version {brief(version)}, only {listing(model.labels)}.")
