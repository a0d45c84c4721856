"""`connect`, and the Policy and Episode that it returns."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from rlexport.client.address import Address
from rlexport.client.transports import Message, Socket, Transport
from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Array, Box, Dict, Discrete, Tuple, leaves, nest
from rlexport.formats.spec import Spec
from rlexport.formats.state import StateCodec, artifact_of
from rlexport.runtime.inputs import ObservationReader, check_exploration, read_reward
from rlexport.runtime.policy import Decision, Episode, Policy
from rlexport.types import Action, Observation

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
        raise transport.address.protocol_error("/models lists no models") from error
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
            raise transport.address.protocol_error(
                f"{error}. If it is newer, upgrade rlexport here"
            ) from error
        self.model, self.version, self.spec = found.name, found.version, found.spec
        self.engine, self.device = found.engine, found.device
        self.policy_id = self.spec.choose_policy(policy)
        self.policy = self.spec.policies[self.policy_id]
        self.states = StateCodec(self.spec, self.policy_id)
        self._reader = ObservationReader(self.policy.observation_space)

    def observation(self, obs: Observation) -> Any:
        """Check an observation and return it as arrays, since only those can be sent."""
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


def connect(
    url: str,
    *,
    model: str | None = None,
    policy: str | int | None = None,
    api_key: str | None = None,
    timeout: float = 30.0,
) -> Policy:
    """Use a policy that `rlexport serve` runs, as if it were loaded here. It follows the model's updates.

    Args:
        url: The server's address. With ws:// or wss://, the server keeps each episode's state.
        model: The model's name. Needed only where there are several.
        policy: A policy's or an agent's id. Needed only where there are several.
        api_key: The server's key, if it has one.
        timeout: The seconds to wait for each answer.
    """
    if not isinstance(model, str | None):
        raise Error("bad-argument", f"model must be a name or None, not {brief(model)}.")
    return RemotePolicy(Address.parse(url, api_key, timeout), model, policy)


class RemotePolicy(Policy):
    def __init__(self, address: Address, model: str | None, policy: str | int | None) -> None:
        self._transport = Transport(address)
        self._follow(Served(self._transport, model or only_model(self._transport), None, policy))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePolicy, (self._transport.address, self._served.model, self._policy_id)

    @property
    def engine(self) -> str:
        return self._served.engine

    @property
    def device(self) -> str:
        return self._served.device

    @property
    def weights(self) -> dict[str, Array]:
        raise Error("unsupported", "A server does not hand out weights. Use `rlexport.load` on the artifact.")

    def act(self, obs: Observation, *, explore: bool = False, seed: int | None = None) -> Action:
        served, reply = self._ask_one(obs, explore, seed, [])
        return served.action(reply["action"])

    def decide(self, obs: Observation, *, explore: bool = False, seed: int | None = None) -> Decision:
        served, reply = self._ask_one(obs, explore, seed, DETAILS)
        return served.decision_in(reply)

    def act_batch(self, observations: Any, *, explore: bool = False, seed: int | None = None) -> list[Action]:
        served, reply = self._ask_many(observations, explore, seed, [])
        return [served.action(action) for action in reply.get("actions", ())]

    def decide_batch(
        self, observations: Any, *, explore: bool = False, seed: int | None = None
    ) -> list[Decision]:
        served, reply = self._ask_many(observations, explore, seed, DETAILS)
        nothing = [None] * len(reply.get("actions", ()))
        columns = (reply.get(key) or nothing for key in ("actions", "dist_inputs", "values", "logps"))
        return [served.decision(*row) for row in zip(*columns, strict=True)]

    def episode(self, *, explore: bool = False, seed: int | None = None) -> Episode:
        check_exploration(self._spec, self._policy_id, explore, seed)
        return RemoteEpisode(self, explore, seed)

    def close(self) -> None:
        self._transport.close()

    def _ask_one(
        self, obs: Observation, explore: bool, seed: int | None, include: list[str]
    ) -> tuple[Served, Message]:
        self._require_stateless()
        message = self._message(explore, seed, include)
        reply = self._transport.ask({**message, "observation": self._served.observation(obs)})
        return self._author_of(reply), reply

    def _ask_many(
        self, batch: Any, explore: bool, seed: int | None, include: list[str]
    ) -> tuple[Served, Message]:
        self._require_stateless()
        message = self._message(explore, seed, include)
        if not len(rows := self._served.observations(batch)):
            return self._served, {}
        reply = self._transport.ask({**message, "observations": rows})
        return self._author_of(reply), reply

    def _message(self, explore: bool, seed: int | None, include: list[str]) -> Message:
        check_exploration(self._spec, self._policy_id, explore, seed)
        message = {"model": self._served.model, "policy": self._policy_id, "include": include}
        return (
            {**message, "explore": True, "seed": None if seed is None else int(seed)} if explore else message
        )

    def _author_of(self, reply: Message) -> Served:
        """Return the version that answered a message with no state, which is the one that the server now prefers."""
        served = self._served
        if reply["version"] != served.version:
            served = self._version(reply["version"])
            self._follow(served)
        return served

    def _version(self, version: str) -> Served:
        return Served(self._transport, self._served.model, version, self._policy_id)

    def _follow(self, served: Served) -> None:
        self._served = served
        super().__init__(served.spec, served.policy_id)


class RemoteEpisode(Episode):
    """An episode on a server.

    Over HTTP, `_state` goes with every step. Over a WebSocket it only begins the episode on a socket.
    """

    _policy: RemotePolicy

    def __init__(self, policy: RemotePolicy, explore: bool, seed: int | None) -> None:
        super().__init__(policy, explore, seed)
        self._served = policy._served
        self._state: str | None = None
        self._socket: Socket | None = None
        self._release: Callable[[], object] = lambda: None

    def act(self, obs: Observation, reward: float | None = None) -> Action:
        reply = self._step(obs, reward, [])
        return self._served.action(reply["action"])

    def decide(self, obs: Observation, reward: float | None = None) -> Decision:
        reply = self._step(obs, reward, DETAILS)
        return self._served.decision_in(reply)

    @property
    def state(self) -> str | None:
        state: str | None = self._go_on({"include": ["state"]})["state"] if self._socket else self._state
        return state

    @state.setter
    def state(self, state: str | None) -> None:
        served = self._policy._served
        if state is not None:
            if (artifact := artifact_of(state)) != served.spec.id:
                try:
                    served = self._policy._version(artifact)
                except Error as error:
                    if error.code not in ("not-found", "gone"):
                        raise
            served.states.decode(state)
        self._release()
        self._served, self._state, self._socket = served, state, None

    def _step(self, obs: Observation, reward: float | None, include: list[str]) -> Message:
        policy, transport = self._policy, self._policy._transport
        is_first = self._state is None and self._socket is None
        message = policy._message(self._explore, self._seed, include)
        message["observation"] = self._served.observation(obs)
        if not is_first and self._served.policy.uses_reward:
            message["reward"] = read_reward(reward).item()
        if self._socket:
            return self._go_on(message)
        message["state"] = self._state
        socket, reply = transport.begin(message) if transport.uses_sockets else (None, transport.ask(message))
        if is_first:
            self._served = policy._author_of(reply)
        if socket:
            self._socket, self._release = socket, weakref.finalize(self, transport.release, socket)
        else:
            self._state = reply["state"]
        return reply

    def _go_on(self, message: Message) -> Message:
        if not (self._socket and self._socket.usable):
            raise Error(
                "io",
                "The WebSocket that held this episode's state is closed, or belongs to another process. "
                "Set `episode.state` to one that you saved, or start a new episode.",
            )
        return self._socket.ask(message)
