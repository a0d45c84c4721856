"""`connect`, and the policies and episodes that it returns."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, overload

from rlexport.client.address import Address
from rlexport.client.served import PolicyCodec, RemoteModel, RemoteVersion
from rlexport.client.transports import Message, Socket, Transport
from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.runtime.agents import (
    AgentPolicies,
    by_agent,
    decode_agents,
    for_agent,
    observations_by_agent,
    rewards_by_agent,
)
from rlexport.runtime.inputs import check_exploration, read_reward
from rlexport.runtime.multi_agent import Masks, MultiAgentEpisode, MultiAgentPolicy, Observations, Rewards
from rlexport.runtime.policy import Decision, Episode, Policy
from rlexport.types import Action, ActionMask, AgentId, Observation, PolicyChoice

DETAILS = ["dist_inputs", "value", "logp"]
_COLUMNS = ("actions", "dist_inputs", "values", "logps")


@overload
def connect(
    url: str,
    *,
    model: str | None = ...,
    version: str | int | None = ...,
    policy: str | int | None = ...,
    multi_agent: Literal[False] = ...,
    api_key: str | None = ...,
    timeout: float = ...,
) -> Policy: ...


@overload
def connect(
    url: str,
    *,
    model: str | None = ...,
    version: str | int | None = ...,
    policy: PolicyChoice = ...,
    multi_agent: Literal[True],
    api_key: str | None = ...,
    timeout: float = ...,
) -> MultiAgentPolicy: ...


def connect(
    url: str,
    *,
    model: str | None = None,
    version: str | int | None = None,
    policy: PolicyChoice = None,
    multi_agent: bool = False,
    api_key: str | None = None,
    timeout: float = 30.0,
) -> Policy | MultiAgentPolicy:
    """Use a policy that `rlexport serve` runs, as if it were loaded here.

    Args:
        url: The server's address. With ws:// or wss://, the server keeps each episode's state.
        model: The model's name. Needed only where there are several.
        version: A version or an artifact's id. Without it, the policy follows the model's updates.
        policy: As for `load`, like `multi_agent`.
        api_key: The server's key, if it has one.
        timeout: The seconds to wait for each answer.
    """
    if not isinstance(model, str | None):
        raise Error("bad-argument", f"model must be a name or None, not {brief(model)}.")
    if not isinstance(version, str | Integral | None) or version == "":
        raise Error("bad-argument", f"version must be text, an integer or None, not {brief(version)}.")
    kind = RemoteMultiAgentPolicy if multi_agent else RemotePolicy
    return kind(
        Address.parse(url, api_key, timeout), model, policy, None if version is None else str(version)
    )


class RemotePolicy(Policy):
    def __init__(self, address: Address, model: str | None, policy: Any, version: str | None = None) -> None:
        self._model = RemoteModel(Transport(address), model, version)
        spec = self._model.current.spec
        super().__init__(spec, spec.choose_policy(policy))

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model
        return RemotePolicy, (model.transport.address, model.name, self._policy_id, model.wanted)

    @property
    def engine(self) -> str:
        return self._model.current.engine

    @property
    def device(self) -> str:
        return self._model.current.device

    @property
    def weights(self) -> dict[str, Array]:
        raise Error("unsupported", "A server does not hand out weights. Use `rlexport.load` on the artifact.")

    def act(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Action:
        codec, reply = self._ask_one(obs, explore, seed, action_mask, [])
        return codec.action(reply["action"])

    def decide(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Decision:
        return _decision_in(*self._ask_one(obs, explore, seed, action_mask, DETAILS))

    def act_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Action]:
        codec, reply = self._ask_many(observations, explore, seed, action_masks, [])
        return [codec.action(action) for action in reply.get("actions", ())]

    def decide_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Decision]:
        codec, reply = self._ask_many(observations, explore, seed, action_masks, DETAILS)
        return [codec.decision(*row) for row in zip(*(reply.get(key, ()) for key in _COLUMNS), strict=True)]

    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> Episode:
        check_exploration(self._spec, self._policy_id, explore, seed)
        return RemoteEpisode(self, explore, seed, episode_id)

    def close(self) -> None:
        self._model.transport.close()

    def _ask_one(
        self, obs: Observation, explore: bool, seed: int | None, mask: ActionMask, include: list[str]
    ) -> tuple[PolicyCodec, Message]:
        self._require_stateless()
        codec = self._codec(self._model.current)
        return self._ask(
            self._message(explore, seed, include)
            | _present(observation=codec.observation(obs), action_mask=codec.mask(mask))
        )

    def _ask_many(
        self, batch: Any, explore: bool, seed: int | None, masks: Any, include: list[str]
    ) -> tuple[PolicyCodec, Message]:
        self._require_stateless()
        codec, message = self._codec(self._model.current), self._message(explore, seed, include)
        if not len(rows := codec.observations(batch)):
            return codec, {}
        return self._ask(message | _present(observations=rows, action_masks=codec.masks(masks, len(rows))))

    def _ask(self, message: Message) -> tuple[PolicyCodec, Message]:
        reply = self._model.transport.ask(message)
        return self._codec(self._follow(self._model.author_of(reply))), reply

    def _message(self, explore: bool, seed: int | None, include: list[str]) -> Message:
        check_exploration(self._spec, self._policy_id, explore, seed)
        return _message(self._model, self._policy_id, explore, seed, include)

    def _codec(self, version: RemoteVersion) -> PolicyCodec:
        return version.codecs[version.spec.choose_policy(self._policy_id)]

    def _follow(self, version: RemoteVersion) -> RemoteVersion:
        if version.spec is not self._spec:
            super().__init__(version.spec, version.spec.choose_policy(self._policy_id))
        return version


def _message(model: RemoteModel, policy: Any, explore: bool, seed: int | None, include: list[str]) -> Message:
    message = _present(model=model.name, version=model.wanted, policy=policy, include=include)
    return {**message, "explore": True, "seed": None if seed is None else int(seed)} if explore else message


def _present(**fields: Any) -> Message:
    """Leave out the fields that are None, which an older server may not know."""
    return {key: value for key, value in fields.items() if value is not None}


def _decision_in(codec: PolicyCodec, reply: Message) -> Decision:
    return codec.decision(reply["action"], *(reply[key] for key in DETAILS))


class _CarriedState:
    """An episode's `state`, or its agents' `states`.

    Over HTTP it goes with every step. Over a WebSocket it only begins the episode on a socket, which then holds it.
    """

    def __init__(self, transport: Transport, key: str) -> None:
        self._transport, self._key = transport, key
        self._value: Any = None
        self._socket: Socket | None = None
        self._release: Callable[[], object] = lambda: None

    @property
    def is_new(self) -> bool:
        return not (self._value or self._socket)

    def get(self) -> Any:
        return self._go_on({"include": [self._key]})[self._key] if self._socket else self._value

    def set(self, value: Any) -> None:
        self._release()
        self._value, self._socket = value, None

    def ask(self, message: Message) -> Message:
        if self._socket:
            return self._go_on(message)
        message, transport = {**message, self._key: self._value}, self._transport
        if self._key == "states":  # An agent that joins says so.
            message["states"] = dict.fromkeys(message["observations"]) | (self._value or {})
        if transport.uses_sockets:
            self._socket, reply = transport.begin(message)
            self._release = weakref.finalize(self, transport.release, self._socket)
        else:
            reply = transport.ask(message)
            self._value = reply[self._key]
        return reply

    def _go_on(self, message: Message) -> Message:
        if not (self._socket and self._socket.usable):
            raise Error(
                "io",
                "The WebSocket that held this episode's state is closed, or belongs to another process. "
                f"Set `episode.{self._key}` to one that you saved, or start a new episode.",
            )
        return self._socket.ask(message)


class RemoteEpisode(Episode):
    _policy: RemotePolicy

    def __init__(self, policy: RemotePolicy, explore: bool, seed: int | None, episode_id: str | None) -> None:
        super().__init__(policy, explore, seed, episode_id)
        self._version = policy._model.current
        self._state = _CarriedState(policy._model.transport, "state")

    def act(self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None) -> Action:
        codec, reply = self._step(obs, reward, action_mask, [])
        return codec.action(reply["action"])

    def decide(
        self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None
    ) -> Decision:
        return _decision_in(*self._step(obs, reward, action_mask, DETAILS))

    @property
    def state(self) -> str | None:
        state: str | None = self._state.get()
        return state

    @state.setter
    def state(self, state: str | None) -> None:
        version = self._policy._model.version_of(state)
        if state is not None:
            version.states[version.spec.choose_policy(self._policy.name)].decode(state)
        self._version = version
        self._state.set(state)

    def _step(
        self, obs: Observation, reward: float | None, mask: ActionMask, include: list[str]
    ) -> tuple[PolicyCodec, Message]:
        policy, is_first = self._policy, self._state.is_new
        codec, message = policy._codec(self._version), policy._message(self._explore, self._seed, include)
        message |= _present(
            observation=codec.observation(obs), action_mask=codec.mask(mask), episode_id=self._id
        )
        if not is_first:
            message |= _present(reward=self._reward(reward))
        reply = self._state.ask(message)
        if is_first:
            self._version = policy._follow(policy._model.author_of(reply))
        return policy._codec(self._version), reply

    def _reward(self, reward: object) -> float | None:
        """Return the reward to send. One that the policy ignores is only for the recording, and may be anything."""
        try:
            return float(read_reward(reward))
        except Error:
            spec = self._version.spec
            if spec.policies[spec.choose_policy(self._policy.name)].uses_reward:
                raise
            return None


class RemoteMultiAgentPolicy(MultiAgentPolicy):
    def __init__(
        self, address: Address, model: str | None, policy: PolicyChoice, version: str | None
    ) -> None:
        self._model = RemoteModel(Transport(address), model, version)
        self._spec = self._model.current.spec
        self._stated = AgentPolicies(self._spec, policy).stated

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model
        return RemoteMultiAgentPolicy, (model.transport.address, model.name, self._stated, model.wanted)

    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> MultiAgentEpisode:
        return RemoteMultiAgentEpisode(self, explore, seed, episode_id)

    def close(self) -> None:
        self._model.transport.close()


class RemoteMultiAgentEpisode(MultiAgentEpisode):
    _policy: RemoteMultiAgentPolicy

    def __init__(
        self, policy: RemoteMultiAgentPolicy, explore: bool, seed: int | None, episode_id: str | None
    ) -> None:
        super().__init__(policy, explore, seed, episode_id)
        self._version = policy._model.current
        self._states = _CarriedState(policy._model.transport, "states")
        self._played: dict[str, str] = {}  # Each agent's policy.

    @property
    def states(self) -> dict[str, str]:
        return dict(self._states.get() or {})

    @states.setter
    def states(self, states: Mapping[AgentId, str | None]) -> None:
        texts = {agent: text for agent, text in by_agent(states, "states").items() if text is not None}
        version = self._policy._model.version_of(next(iter(texts.values()), None))
        agents = decode_agents(version.spec, version.states, texts)
        self._version, self._played = version, {agent: item.policy_id for agent, item in agents.items()}
        self._states.set(texts)

    def _step(
        self, observations: Observations, rewards: Rewards | None, masks: Masks | None, decides: bool
    ) -> dict[str, Any]:
        policy, is_first = self._policy, self._states.is_new
        seen, allowed = observations_by_agent(observations), by_agent(masks, "action_masks")
        played = self._policies_of(seen)
        # The server judges a mask for an agent that does not act by its id alone.
        sent_masks: dict[str, Any] = dict.fromkeys(allowed)
        for agent, observation in seen.items():
            codec = self._version.codecs[played[agent]]
            with for_agent(agent):
                seen[agent] = codec.observation(observation)
                if agent in allowed:
                    sent_masks[agent] = codec.mask(allowed[agent])
        reply = self._states.ask(
            _message(policy._model, policy._stated, self._explore, self._seed, DETAILS if decides else [])
            | _present(observations=seen, action_masks=sent_masks or None, episode_id=self._id)
            | _present(rewards=None if rewards is None else rewards_by_agent(rewards))
        )
        if is_first:
            self._version = policy._model.author_of(reply)
            policy._spec, played = self._version.spec, self._policies_of(seen)
        self._played |= played
        codecs = {agent: self._version.codecs[name] for agent, name in played.items()}
        if decides:
            return {agent: codecs[agent].decision(*(reply[key][agent] for key in _COLUMNS)) for agent in seen}
        return {agent: codecs[agent].action(reply["actions"][agent]) for agent in seen}

    def _policies_of(self, agents: Mapping[str, object]) -> dict[str, str]:
        policies = AgentPolicies(self._version.spec, self._policy._stated)
        return {agent: policies.of(agent, self._played.get(agent)) for agent in agents}
