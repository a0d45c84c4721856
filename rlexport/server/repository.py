"""Finding the model, version and policy that a request means."""

from functools import partial

from rlexport.errors import Error, brief, listing
from rlexport.server.following import Follower
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics
from rlexport.server.model import Model, ServedPolicy, ServedVersion, Stored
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

    def find_default(
        self, model: str | None, version: str | None, policy: str | int | None, artifact: str | None
    ) -> ServedPolicy | None:
        """Return the policy if it is of a model's default version, which takes no waiting."""
        known = self._model(model)
        if known is None:
            return None
        default = known.default
        if version in (None, default.label, default.artifact) and artifact in (None, default.artifact):
            return default.policy(policy)
        return None

    async def find(
        self, model: str | None, version: str | None, policy: str | int | None, artifact: str | None = None
    ) -> ServedPolicy:
        found = self.find_default(model, version, policy, artifact)
        return found or (await self.find_version(model, version, artifact)).policy(policy)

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
