"""Keeping the models in step with the disk. Each folder is looked at by itself, so that none holds up another.

Polling, unlike file events, also works on network disks and through swapped symlinks.
"""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Literal

from rlexport.errors import Error, brief
from rlexport.formats import folders
from rlexport.server.background import Look
from rlexport.server.model import Model, ServedVersion, Stored
from rlexport.server.options import ServerOptions
from rlexport.server.reports import Serving
from rlexport.storage.paths import as_url, local_path

log = logging.getLogger("rlexport")

# Seconds that a model outlives its folder, which may be in the middle of `rm -r` and `cp -r`.
_GRACE = 10.0
# Seconds after which nothing waits for a folder to answer, and no request for a version to load.
_HUNG, _SLOW_LOAD = 3.0, 30.0
# Seconds after which the next folder's look begins, although this one's has not ended.
_TURN = 0.05
# These are about the machine or the flags, so no other artifact would do better.
_FATAL = ("bad-argument", "needs-extra", "no-device")

Layout = Literal["model", "models"]


def local_models(source: str) -> Path | None:
    """Return the source's path if it is a local model or a folder for models, and else None.

    One that does not answer counts as such a folder, since a dead mount must not hold up the other models.
    """
    if not source or as_url(source):
        return None
    found: list[Path] = []

    def classify() -> None:
        with suppress(Error, OSError):  # The caller meets it again.
            path = local_path(source, "Serving")
            if folders.holds_models(path) or folders.is_empty(path):
                found.append(path)

    look = Look(classify)
    look.block(lambda: look.seconds > _HUNG)
    if look.is_running:
        log.warning("%s has not answered, so it is taken for a folder of models.", brief(source, 300))
        return Path(os.path.expanduser(source))
    return next(iter(found), None)


class Follower:
    """Follows every PATH. The event loop reads its dicts while threads change them, so they are replaced."""

    def __init__(
        self, options: ServerOptions, make_model: Callable[[str, Path], Model], before: Serving | None
    ) -> None:
        self.options, self.make_model, self.before = options, make_model, before or Serving()
        self.models: dict[str, Model] = {}
        self.unnamed: list[Model] = []  # Those that a request without `model` may mean.
        self.is_starting = True
        self._served: dict[str, _Folder] = {}
        self._lock = threading.Lock()
        absolute = (
            path.absolute() if path.name not in ("", "..") else path.resolve() for path in options.paths
        )
        self._paths = [_Path(path, self) for path in dict.fromkeys(absolute)]
        for path in self._paths:
            path.start()
        self.is_starting = False
        self._require_as_siblings()
        if not self.models:
            log.warning("There is no model yet. /readyz fails until one appears.")

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(self.options.poll)
            for path in self._paths:
                await path.poll()

    async def find(self, name: str | None) -> bool:
        """Look for a model now, or for any if none is named. Return whether its folder answered in time."""
        if name in self._served:
            return await self._served[name].look_anew()
        await asyncio.gather(*(path.look_anew() for path in self._paths))
        found = [item for path in self._paths for item in path.folders if name in (None, item.model.name)]
        for folder in found:
            folder.is_named |= name is not None
        return all(await asyncio.gather(*(folder.look_anew() for folder in found)))

    async def load(self, model: Model, item: Stored) -> Future[ServedVersion | None]:
        """Ask for a version that is on disk. The result is not done if the folder did not answer in time."""
        folder = self._served[model.name]
        wanted = folder.wanted.setdefault(item, Future())
        await folder.look_anew()
        return wanted

    def serving(self) -> Serving:
        versions = {str(item.model.folder): item.model.shares for item in self._served.values() if item.fits}
        return Serving(versions, {str(path.path): {*path.layouts} for path in self._paths})

    def require_free_name(self, model: Model) -> None:
        if (other := self.models.get(model.name, model)) is not model:
            raise Error("bad-argument", f"{other.folder} and {model.folder} have the same name. Rename one.")

    def set_served(self, folder: "_Folder", is_served: bool) -> None:
        with self._lock:
            served = {name: item for name, item in self._served.items() if item is not folder}
            if is_served:
                served = {folder.model.name: folder, **served}
            self._served = dict(sorted(served.items()))
            self.models = {name: item.model for name, item in self._served.items()}
            self.unnamed = [item.model for item in self._served.values() if item.fits]

    def _require_as_siblings(self) -> None:
        """Refuse to answer beside workers that hold in memory what is no longer whole on disk."""
        ours = {str(model.folder): model for model in self.models.values()}
        for folder, shares in self.before.versions.items() if self.before.is_live else ():
            for label in shares:
                if folder not in ours or ours[folder].has_failed(label):
                    raise Error(
                        "not-found",
                        f"The other workers serve version {label} of {folder}, which does not load.",
                    )


class _Watched:
    """A folder that is looked at, and whose problems are logged once, not at every look."""

    def __init__(self, path: Path, look: Callable[[], None]) -> None:
        self.path, self.look = path, Look(look)
        self._problems: set[str] = set()

    def is_hung(self) -> bool:
        if is_hung := self.look.seconds > self._patience():
            self._report([*self._problems, f"{self.path} is slow to answer. Nothing else waits for it."])
        return is_hung

    async def look_anew(self) -> bool:
        return await self.look.anew(self.is_hung)

    async def take_turn(self) -> None:
        if not self.is_hung():
            self.look.start()
            await self.look.wait(_TURN)

    def _patience(self) -> float:
        return _HUNG

    def _report(self, problems: Iterable[str]) -> None:
        problems = set(problems)
        for message in sorted(problems - self._problems):
            log.error("%s", message)
        self._problems = problems


class _Path(_Watched):
    """One PATH: a model, or a folder of models. What it first held decides, so a stray folder changes nothing."""

    def __init__(self, path: Path, follower: Follower) -> None:
        super().__init__(path, self._list)
        self.follower = follower
        self.layouts: set[Layout] = set(follower.before.layouts.get(str(path), ()))  # type: ignore[arg-type]
        self.is_settled = bool(self.layouts)
        self.own = _Folder(path, self)
        self._children: dict[Path, _Folder] = {}
        self._identity: tuple[int, int] | None = None

    @property
    def folders(self) -> list["_Folder"]:
        return [self.own, *self._children.values()]

    def start(self) -> None:
        for watched in (self.own, self):
            watched.look.block(watched.is_hung)
        for folder in self._children.values():
            folder.look.block(folder.is_hung)
        for folder in self._children.values():
            if folder.versions and folder.fits and not (folder.model.loaded or folder.error):
                folder.look.block(folder.is_hung)  # A later one showed that this is a folder of models.
        self.is_settled = True
        is_hung = self.look.is_running or any(folder.look.is_running for folder in self.folders)
        if not (is_hung or any(folder.versions for folder in self.folders) or folders.is_empty(self.path)):
            raise Error("not-found", f"{self.path} is no artifact, and no folder of models.")
        if self.follower.options.name and "models" in self.layouts:
            raise Error("bad-argument", f"--name is for one model, and {self.path} is a folder of models.")
        serves = any(folder.model.loaded for folder in self.folders)
        for error in [folder.error for folder in self.folders if folder.error]:
            if error.code in _FATAL or not serves:
                raise error

    async def poll(self) -> None:
        await self.own.take_turn()
        await self.take_turn()
        for folder in self._children.values():
            await folder.take_turn()

    def _list(self) -> None:
        try:
            status = self.path.stat()
            found = folders.subfolders(self.path)
        except OSError as error:
            self._report(
                [] if self.follower.is_starting else [f"{self.path} can't be read ({error}). {_KEEPS}"]
            )
            return
        identity = status.st_dev, status.st_ino
        if not found and self._children and identity != self._identity:
            self._report(
                [f"{self.path} is now another, empty folder, as when its disk is not mounted. {_KEEPS}"]
            )
            return
        self._identity, now = identity, time.monotonic()
        self._report([])
        children = {path: item for path, item in self._children.items() if item.model.loaded}
        versions = set(self.own.versions.values()) - children.keys()
        for path in set(found) - versions:
            children[path] = self._children.get(path) or _Folder(path, self)
            children[path].missing_since = math.inf
        for path in children.keys() - set(found):
            children[path].missing_since = min(now, children[path].missing_since)
            if now - children[path].missing_since > _GRACE:
                children.pop(path).unload()
        self._children = dict(sorted(children.items()))


_KEEPS = "What is loaded keeps serving."


class _Folder(_Watched):
    """A folder that may be a model: a PATH itself, or one in it."""

    def __init__(self, path: Path, parent: _Path) -> None:
        super().__init__(path, self._look)
        self._parent, self._follower = parent, parent.follower
        self._layout: Layout = "model" if path == parent.path else "models"
        name = self._follower.options.name if self._layout == "model" else None
        self.model = self._follower.make_model(name or folders.model_name(path), path)
        self.versions: dict[str | None, Path] = {}
        self.error: Error | None = None
        self.is_named = False  # By a request.
        self.missing_since = math.inf
        self.wanted: dict[Stored, Future[ServedVersion | None]] = {}

    @property
    def fits(self) -> bool:
        return self._layout in self._parent.layouts

    def unload(self) -> None:
        self._follower.set_served(self, False)
        log.info("Model %s is unloaded: its folder is gone", self.model.name)

    def _patience(self) -> float:
        if self.model.has_loaded_within(self.look.seconds):
            return math.inf if self._follower.is_starting else _SLOW_LOAD
        return _HUNG

    def _look(self) -> None:
        if self._follower.options.poll or not self.model.loaded:
            problems: list[str] = []
            try:
                self._refresh(problems)
                self.error = None
            except Error as error:
                self.error = Error(
                    error.code, error.message
                )  # A copy, because the traceback holds the weights.
                problems.append(error.message)
            except OSError as error:
                problems.append(f"{self.path} can't be read ({error}). {_KEEPS}")
            self._report(problems)
        for item, future in list(self.wanted.items()):
            future.set_result(self.model.load_requested(item))
            del self.wanted[item]

    def _refresh(self, problems: list[str]) -> None:
        model, versions = self.model, folders.find_versions(self.path)
        if self._layout == "models" and None in versions and folders.version_number(self.path.name):
            versions = {}  # It is a version of the PATH.
        elif self._layout == "models" and None not in versions:
            with suppress(FileNotFoundError, NotADirectoryError):  # It has gone, or is a link to a file.
                problems += [_not_a_version(path) for path in folders.misplaced(self.path)]
        self.versions = versions
        if not versions:
            problems += [f"{self.path} holds no artifact now. {_KEEPS}"] if model.loaded else []
            return
        self._settle_layout()
        if not self.fits:
            problems.append(self._misfit())
        if self.fits or self.is_named:
            self._follower.require_free_name(model)
            self._load()

    def _settle_layout(self) -> None:
        parent = self._parent
        # No model's folder is meant to hold NAME/VERSION, so beside that it is the version that has strayed.
        outweighs = None not in self.versions and not (parent.is_settled and parent.own.versions)
        if not parent.layouts or (self._layout == "models" and outweighs):
            parent.layouts.add(self._layout)
        if self._layout == "models" and outweighs and parent.own.versions and not self.model.loaded:
            log.error(
                "%s holds both versions and the model %s. Requests must name one.",
                parent.path,
                self.model.name,
            )

    def _load(self) -> None:
        model, is_new = self.model, not self.model.loaded
        try:
            siblings = self._follower.before.versions.get(str(self.path))
            if siblings and is_new and self._follower.is_starting:
                model.fall_back_to(siblings, self.versions)
            model.refresh(self.versions)
        finally:
            if model.loaded and self.missing_since == math.inf:
                if is_new and self._follower.is_starting:
                    model.load_earlier()
                if is_new or (self.fits and model not in self._follower.unnamed):
                    self._follower.set_served(self, True)

    def _misfit(self) -> str:
        only = f"It answers only requests that name the model {self.model.name}."
        if self._layout == "models":
            return f"{self.path} is no version of {self._parent.path}, whose name must be a number. {only}"
        label, stray = next(iter(self.versions.items()))
        return f"{stray} lies in a folder of models. Move it to {self.path / 'NAME' / (label or '1')}. {only}"


def _not_a_version(path: Path) -> str:
    return f"{path} is not served: a version is an artifact whose name is a number, such as 7, v7 or 1.2.0."
