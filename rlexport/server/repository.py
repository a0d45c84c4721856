"""Finding the model and the version that a request means."""

from functools import partial

from rlexport.errors import Error, brief, listing
from rlexport.server.following import Follower
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics
from rlexport.server.model import Model, ServedVersion, Stored
from rlexport.server.options import ServerOptions
from rlexport.server.reports import Serving


class Repository:
    def __init__(
        self, options: ServerOptions, metrics: Metrics, health: Health, before: Serving | None
    ) -> None:
        self.options = options
        self.follower = Follower(
            options, partial(Model, options=options, metrics=metrics, health=health), before
        )

    @property
    def models(self) -> dict[str, Model]:
        return self.follower.models

    def find_current(
        self, name: str | None, version: str | None, artifact: str | None, episode_id: str | None
    ) -> ServedVersion | None:
        """Return the version that answers if it is a model's default or its canary, which takes no waiting."""
        model = self._model(name)
        if model is None:
            return None
        if version is None and artifact is None:
            return model.draw(episode_id)
        for item in model.current:
            if version in (None, item.label, item.artifact) and artifact in (None, item.artifact):
                return item
        return None

    def draw(self, name: str | None, version: str | None, episode_id: str | None) -> ServedVersion | None:
        """Return the version for a new episode, unless the request names one."""
        return self.find_current(name, None, None, episode_id) if version is None else None

    async def find(
        self, name: str | None, version: str | None, artifact: str | None, episode_id: str | None = None
    ) -> ServedVersion:
        """Return the version that answers a step."""
        found = self.find_current(name, version, artifact, episode_id)
        return found or await self.find_version(name, version, artifact)

    async def find_version(
        self, name: str | None, version: str | None = None, artifact: str | None = None
    ) -> ServedVersion:
        model = self._model(name)
        found = model and model.find(version, artifact)
        if not found and self.options.poll:
            # Another worker or replica may have seen the disk more recently.
            if not await self.follower.find(model.name if model else name):
                raise _slow_folder()
            model = self._model(name)
            found = model and model.find(version, artifact)
        if model is None:
            raise self._no_model(name)
        if isinstance(found, Stored):
            loading = await self.follower.load(model, found)
            if not loading.done():
                raise _slow_folder()
            found = loading.result()
            if found is None and artifact is None:
                raise Error(
                    "not-found", f"Version {brief(version)} can't be loaded. The server's log says why."
                )
        if not found:
            raise _no_version(model, version, artifact)
        return found

    def _model(self, name: str | None) -> Model | None:
        if name is not None:
            return self.follower.models.get(name)
        candidates = self.follower.unnamed
        if len(candidates) > 1:
            raise Error(
                "bad-argument", f"There are several models: set `model` to one of {listing(self.models)}."
            )
        return candidates[0] if candidates else None

    def _no_model(self, name: str | None) -> Error:
        if name is None or not self.models:
            return Error("busy", "No model is loaded yet. Try again shortly.")
        return Error("not-found", f"There is no model {brief(name)}, only {listing(self.models)}.")


def _slow_folder() -> Error:
    return Error("busy", "The model is still loading, or its folder does not answer. Try again shortly.")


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
