"""POST /act and the WebSocket at /ws: decoding their bodies and encoding their replies.

Both are plain ASGI, since FastAPI's routing and validation take longer than a small network does. Under
`rlexport serve`, the usual request takes `fast_path.py` instead.
"""

import asyncio
from time import perf_counter
from typing import Any

import msgspec
from msgspec import UNSET
from starlette.types import Receive, Scope, Send

from rlexport.errors import Error, brief, listing
from rlexport.formats.bounded import PIECE_BYTES, decode_bounded_json, decode_bounded_msgpack, is_light
from rlexport.formats.codecs import check_nesting, encode_json, encode_msgpack
from rlexport.formats.folders import match_version
from rlexport.formats.spec import Spec
from rlexport.formats.state import State
from rlexport.runtime.inputs import read_episode_id, read_id
from rlexport.server.background import computing, decoding
from rlexport.server.http.messages import as_error, error_body, error_response, read_body, status_of
from rlexport.server.inference.agents import AgentsEpisode, find_episode, step_agents
from rlexport.server.inference.batch import act_in_batch
from rlexport.server.inference.request import LIGHT_ROWS, ActRequest, Reply
from rlexport.server.inference.step import find_step, take_step
from rlexport.server.model import ServedPolicy
from rlexport.server.service import NAMES_KEY, REQUEST_ID_KEY, Service

# A body this small can't harm NumPy, whose checks then name the field at fault.
_HARMLESS_BYTES = 256


_DECODER = msgspec.json.Decoder(ActRequest)


def read_request(body: bytes | str, binary: bool) -> ActRequest:
    if binary and isinstance(body, bytes):
        request = _convert(decode_bounded_msgpack(body))
    elif len(body) > PIECE_BYTES:
        request = _convert(_decode_leniently(body))
    else:
        try:
            request = _DECODER.decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError):
            request = _convert(_decode_leniently(body))
    if request.obs is not UNSET:
        if request.observation is not UNSET:
            raise Error("bad-argument", "`obs` is short for `observation`. Send only one of them.")
        request.observation = request.obs
    if len(body) > _HARMLESS_BYTES:
        for value in (
            request.observation,
            request.observations,
            request.reward,
            request.rewards,
            request.action_mask,
            request.action_masks,
        ):
            if isinstance(value, list | dict):
                check_nesting(value)
    if isinstance(request.seed, float) and request.seed.is_integer():  # Some languages have only floats.
        request.seed = int(request.seed)
    if request.episode_id is not None:
        request.episode_id = read_episode_id(request.episode_id)
    if request.request_id is not None:
        read_id(request.request_id, "request_id")
    return request


def _decode_leniently(body: bytes | str) -> Any:
    if isinstance(body, bytes) and b"\x81" <= body[:1] <= b"\x8f":
        raise Error("bad-request", "The body looks like msgpack. Send `Content-Type: application/msgpack`.")
    return decode_bounded_json(body)


def _convert(content: Any) -> ActRequest:
    if not isinstance(content, dict):
        raise Error(
            "bad-argument",
            f'The body must be an object such as {{"observation": ...}}, not a bare {type(content).__name__}.',
        )
    fields = ActRequest.__struct_fields__
    if unknown := [key for key in content if key not in fields]:
        raise Error(
            "bad-argument",
            f"The body has the unknown {listing(unknown)}. Its fields are {', '.join(fields)}.",
        )
    try:
        return msgspec.convert(content, ActRequest)
    except (msgspec.ValidationError, ValueError) as error:
        if "`$.include" in str(error):
            raise Error("bad-argument", "`include` is a list of dist_inputs, value or logp.") from None
        about_state = "`$.state" in str(error)
        problem = brief(str(error).replace("`$.", "`"), 200)[1:-1]
        raise Error("bad-state" if about_state else "bad-argument", f"{problem}.") from None


CONTENT_TYPES = {False: b"application/json", True: b"application/msgpack"}  # By whether the body is binary.


def is_binary(headers: dict[bytes, bytes]) -> bool:
    """Return whether a body is msgpack. Anything else is read as JSON, since `curl -d` calls it a form."""
    return b"msgpack" in headers.get(b"content-type", b"").lower()


def encode_reply(reply: Reply, binary: bool) -> bytes:
    return encode_msgpack(reply, plain=True) if binary else encode_json(reply)


async def _encode(reply: Reply, binary: bool) -> bytes:
    dist_inputs = reply.get("dist_inputs")
    arrays = dist_inputs.values() if isinstance(dist_inputs, dict) else [dist_inputs]
    is_heavy = (
        max(len(reply.get("actions", ())), len(reply.get("states", ()))) > LIGHT_ROWS
        or sum(getattr(array, "size", 0) for array in arrays) > PIECE_BYTES
    )
    return await computing(is_heavy, encode_reply, reply, binary)


async def answer_act(service: Service, scope: Scope, receive: Receive, send: Send) -> int:
    """Answer a request, and return the status."""
    binary = is_binary(dict(scope["headers"]))
    body = await read_body(scope, receive, service.options.max_body)
    is_heavy = bool(body.encoding) or not is_light(body.data, binary)
    request = await decoding(is_heavy, lambda: read_request(body.unpacked(), binary))
    try:
        reply = await _Conversation(service, scope, sends_state=True).answer(request, is_heavy)
    except Exception as error:
        refusal = error_response(as_error(error), echoed(request))
        await refusal(scope, receive, send)
        return refusal.status_code
    content = await _encode(reply | echoed(request), binary)
    headers = [(b"content-type", CONTENT_TYPES[binary]), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": content})
    return 200


async def answer_socket(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept"})
    conversation = _Conversation(service, scope, sends_state=False)
    while (message := await receive())["type"] == "websocket.receive":
        start, binary = perf_counter(), message.get("bytes") is not None
        scope[REQUEST_ID_KEY] = None
        reply, status = await _answer_message(conversation, message["bytes" if binary else "text"], binary)
        content = await _encode(reply, binary)
        frame = {"bytes": content} if binary else {"text": content.decode()}
        service.count(scope, "/ws", status, start)
        try:
            await send({"type": "websocket.send", **frame})
        except (OSError, RuntimeError):  # The client has left, or the server is closing.
            return
        await asyncio.sleep(0)  # A refusal waits for nothing, so a flood of them would keep the event loop.


async def _answer_message(
    conversation: "_Conversation", body: bytes | str, binary: bool
) -> tuple[Reply, int]:
    is_heavy, more = not is_light(body, binary), {}
    try:
        request = await decoding(is_heavy, read_request, body, binary)
        more = echoed(request)
        return await conversation.answer(request, is_heavy) | more, 200
    except Exception as failure:
        return _refusal(as_error(failure), more)


def _refusal(error: Error, more: Reply) -> tuple[Reply, int]:
    """Return the reply and its status. A caller that kept the error would keep the body, through its traceback."""
    return error_body(error) | more, status_of(error)


def echoed(request: ActRequest) -> Reply:
    return {} if request.request_id is None else {"request_id": request.request_id}


class _Conversation:
    """A WebSocket's messages, or one HTTP request. It holds the episode that they last began."""

    def __init__(self, service: Service, scope: Scope, sends_state: bool) -> None:
        self._service, self._scope, self._sends_state = service, scope, sends_state
        # Holding the policy keeps its artifact loaded, whatever happens on disk.
        self._episode: tuple[ServedPolicy, State] | None = None
        self._agents: AgentsEpisode | None = None
        self._episode_id: str | None = None

    async def answer(self, request: ActRequest, is_heavy: bool) -> Reply:
        if request.request_id is not None:
            self._scope[REQUEST_ID_KEY] = str(request.request_id)
        if isinstance(request.observations, dict):
            return await self._step_agents(request, is_heavy)
        if request.observations is not UNSET:
            service, request_id = self._service, self._scope.get(REQUEST_ID_KEY)
            policy, reply = await act_in_batch(
                service.repository, request, service.recorder, request_id, is_heavy
            )
            self._scope[NAMES_KEY] = policy.names
            return reply
        if not self._sends_state and request.observation is request.state is UNSET and not request.states:
            if request.include == ("state",):
                return {"state": self._state()}
            if request.include == ("states",):
                return {"states": await self._states(is_heavy)}
        return await self._step(request, is_heavy)

    async def _step(self, request: ActRequest, is_heavy: bool) -> Reply:
        service, held = self._service, self._episode if request.state is UNSET else None
        if held:
            policy, state = held
            self._go_on(request, policy.names, policy.runner.bundle.spec, policy.runner.bundle.policy_id)
        else:
            policy, state = await find_step(service.repository, request, is_heavy)
        self._scope[NAMES_KEY], request_id = policy.names, self._scope.get(REQUEST_ID_KEY)
        reply, state = await take_step(policy, state, request, service.recorder, request_id, is_heavy)
        if held or request.state is not UNSET:
            self._episode, self._agents, self._episode_id = (policy, state), None, request.episode_id
        if self._episode if self._sends_state else "state" in (request.include or ()):
            reply["state"] = self._state()
        return reply

    async def _step_agents(self, request: ActRequest, is_heavy: bool) -> Reply:
        service, held = self._service, self._agents if request.states is UNSET else None
        if held:
            self._go_on(request, held.version.names, held.version.spec, None)
        episode = held or await find_episode(service.repository, request, is_heavy)
        self._scope[NAMES_KEY], request_id = episode.version.names, self._scope.get(REQUEST_ID_KEY)
        reply, episode = await step_agents(
            service.repository, episode, request, service.recorder, request_id, is_heavy
        )
        if held or request.states is not UNSET:
            self._episode, self._agents, self._episode_id = None, episode, request.episode_id
        if self._agents if self._sends_state else "states" in (request.include or ()):
            reply["states"] = await self._states(is_heavy)
        return reply

    def _go_on(self, request: ActRequest, names: tuple[str, str], spec: Spec, policy_id: str | None) -> None:
        """Check that a message is for the connection's episode, and give it that episode's id."""
        if (
            request.model not in (None, names[0])
            or (request.label is not None and not match_version(request.label, [names[1], spec.id]))
            or (
                policy_id
                and request.policy is not None
                and spec.choose_policy(request.one_policy) != policy_id
            )
        ):
            raise Error(
                "bad-state",
                "This connection's episode is with another model, version or policy. Use one connection for each "
                f'episode, or send "{"state" if policy_id else "states"}": null to start a new one.',
            )
        if request.episode_id is None:
            request.episode_id = self._episode_id

    def _state(self) -> str | None:
        return self._episode[0].runner.states.encode(self._episode[1]) if self._episode else None

    async def _states(self, is_heavy: bool) -> dict[str, str]:
        return await self._agents.states(is_heavy) if self._agents else {}
