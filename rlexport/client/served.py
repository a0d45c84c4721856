"""What a server has: a model, its versions, and each policy's observations and actions as they are sent."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from rlexport.client.transports import Message, Transport
from rlexport.errors import Error, listing
from rlexport.formats.spaces import Array, Box, Dict, Discrete, Tuple, leaves, nest
from rlexport.formats.spec import PolicySpec, Spec
from rlexport.formats.state import StateCodec, artifact_of
from rlexport.runtime.inputs import ObservationReader
from rlexport.runtime.masks import ActionMasks
from rlexport.runtime.policy import Decision
from rlexport.types import ActionMask, Observation


class PolicyCodec:
    """Checks what goes to one policy, since only arrays can be sent, and gives its answers their types."""

    def __init__(self, policy: PolicySpec) -> None:
        self._policy = policy
        self._reader, self._masks = ObservationReader(policy.observation_space), ActionMasks(policy)

    def observation(self, obs: Observation) -> Any:
        return self._nest(self._reader.read(obs))

    def observations(self, batch: Any) -> Any:
        columns = self._reader.read_batch(batch)
        if columns and not isinstance(self._policy.observation_space, Dict | Tuple):
            return columns[0]
        return [self._nest(row) for row in zip(*columns, strict=True)]

    def mask(self, mask: ActionMask) -> Array | None:
        return None if mask is None else self._masks.read(mask)

    def masks(self, masks: Any, count: int) -> Array | None:
        return self._masks.read_batch(masks, range(count))

    def action(self, plain: Any) -> Any:
        return nest(self._policy.action_space, self._action_leaves(plain))

    def decision(
        self, action: Any, dist_inputs: list[float], value: float | None, logp: float | None
    ) -> Decision:
        return Decision(self.action(action), np.array(dist_inputs, np.float32), value, logp)

    def _nest(self, arrays: Sequence[Array]) -> Any:
        return nest(
            self._policy.observation_space, (array if array.ndim else array.item() for array in arrays)
        )

    def _action_leaves(self, plain: Any) -> Iterator[Any]:
        for path, leaf in leaves(self._policy.action_space):
            part = plain
            for key in path:
                part = part[key]
            yield (
                part
                if isinstance(leaf, Discrete)
                else np.array(part, leaf.dtype if isinstance(leaf, Box) else "int64")
            )


class _Description(msgspec.Struct):
    name: str
    version: str
    engine: str
    device: str
    spec: Spec


class RemoteVersion:
    def __init__(self, transport: Transport, model: str, version: str | None) -> None:
        reply = transport.get(f"/models/{quote(model, safe='')}", {"version": version} if version else {})
        try:
            found = msgspec.convert(reply, _Description)
        except msgspec.ValidationError as error:
            raise transport.address.protocol_error(
                f"{error}. If it is newer, upgrade rlexport here"
            ) from error
        self.label, self.spec, self.engine, self.device = (
            found.version,
            found.spec,
            found.engine,
            found.device,
        )
        self.codecs = {name: PolicyCodec(policy) for name, policy in self.spec.policies.items()}
        self.states = {name: StateCodec(self.spec, name) for name in self.spec.policies}


class RemoteModel:
    """Follows a model's updates, unless one version is wanted."""

    def __init__(self, transport: Transport, name: str | None, wanted: str | None) -> None:
        self.transport, self.name, self.wanted = transport, name or _only_model(transport), wanted
        # The one before is kept, since a canary and the default answer in turns.
        self.current = self._before = RemoteVersion(transport, self.name, wanted)

    def author_of(self, reply: Message) -> RemoteVersion:
        """Return the version that answered a message with no state, which is one that the server now prefers."""
        current, before = self.current, self._before
        if reply["version"] != current.label:
            is_known = reply["version"] == before.label
            author = before if is_known else RemoteVersion(self.transport, self.name, reply["version"])
            self.current, self._before = author, current
            return author
        return current

    def version_of(self, state: str | None) -> RemoteVersion:
        """Return the version that began an episode, or else the current one, whose codec then refuses the state."""
        current = self.current
        if state is None or self.wanted or (artifact := artifact_of(state)) == current.spec.id:
            return current
        try:
            return RemoteVersion(self.transport, self.name, artifact)
        except Error as error:
            if error.code not in ("not-found", "gone"):
                raise
        return current


def _only_model(transport: Transport) -> str:
    try:
        names: list[str] = [model["name"] for model in transport.get("/models", {})["models"]]
    except (KeyError, TypeError) as error:
        raise transport.address.protocol_error("/models lists no models") from error
    if not names:
        raise Error("not-found", "The server has no model yet.")
    if len(names) > 1:
        raise Error("bad-argument", f"The server has several models: set `model` to one of {listing(names)}.")
    return names[0]
