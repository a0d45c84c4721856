"""One version of a policy on a server: what to send it, and how to read its replies."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from rlexport.client.transports import Message, Transport
from rlexport.formats.errors import Error, listing
from rlexport.formats.spaces import Array, Box, Dict, Discrete, Tuple, leaves, nest
from rlexport.formats.spec import Spec
from rlexport.formats.state import StateCodec
from rlexport.runtime.observations import ObservationReader
from rlexport.runtime.policy import Decision

DETAILS = ["dist_inputs", "value", "logp"]


class _Description(msgspec.Struct):
    name: str
    version: str
    engine: str
    device: str
    spec: Spec


def only_model(transport: Transport) -> str:
    try:
        names: list[str] = [model["name"] for model in transport.get("/models", {})["models"]]
    except (KeyError, TypeError) as error:
        raise transport.address.stranger("/models lists no models") from error
    if not names:
        raise Error("not-found", "The server has no model yet.")
    if len(names) > 1:
        raise Error("bad-argument", f"The server has several models: set `model` to one of {listing(names)}.")
    return names[0]


class Served:
    def __init__(
        self, transport: Transport, model: str, version: str | None, policy: str | int | None
    ) -> None:
        reply = transport.get(f"/models/{quote(model, safe='')}", {"version": version} if version else {})
        try:
            found = msgspec.convert(reply, _Description)
        except msgspec.ValidationError as error:
            raise transport.address.stranger(f"{error}. If it is newer, upgrade rlexport here") from error
        self.model, self.version, self.spec = found.name, found.version, found.spec
        self.engine, self.device = found.engine, found.device
        self.policy_id = self.spec.choose_policy(policy)
        self.policy = self.spec.policies[self.policy_id]
        self.states = StateCodec(self.spec, self.policy_id)
        self._reader = ObservationReader(self.policy.observation_space)

    def observation(self, obs: Any) -> Any:
        """Checked here, since only arrays of numbers can be sent."""
        return self._nest(self._reader.read(obs))

    def observations(self, batch: Any) -> Any:
        columns = self._reader.read_batch(batch)
        if columns and not isinstance(self.policy.observation_space, Dict | Tuple):
            return columns[0]
        return [self._nest(row) for row in zip(*columns, strict=True)]

    def action(self, plain: Any) -> Any:
        return nest(self.policy.action_space, self._action_leaves(plain))

    def decision(
        self, action: Any, dist_inputs: list[float], value: float | None, logp: float | None
    ) -> Decision:
        return Decision(self.action(action), np.array(dist_inputs, np.float32), value, logp)

    def decision_in(self, reply: Message) -> Decision:
        return self.decision(reply["action"], *(reply[key] for key in DETAILS))

    def _nest(self, arrays: Sequence[Array]) -> Any:
        return nest(
            self.policy.observation_space, (array if array.ndim else array.item() for array in arrays)
        )

    def _action_leaves(self, plain: Any) -> Iterator[Any]:
        for path, leaf in leaves(self.policy.action_space):
            part = plain
            for key in path:
                part = part[key]
            yield (
                part
                if isinstance(leaf, Discrete)
                else np.array(part, leaf.dtype if isinstance(leaf, Box) else "int64")
            )
