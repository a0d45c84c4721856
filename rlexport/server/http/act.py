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
from rlexport.formats.state import State
from rlexport.server.background import computing, decoding
from rlexport.server.http.messages import as_error, error_body, read_body, status_of
from rlexport.server.inference import LIGHT_ROWS, ActRequest, Reply, act_in_batch, find_step, take_step
from rlexport.server.model import ServedPolicy
from rlexport.server.service import MODEL_KEY, Service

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
        for value in (request.observation, request.observations, request.reward, request.rewards):
            if isinstance(value, list | dict):
                check_nesting(value)
    if isinstance(request.seed, float) and request.seed.is_integer():  # Some languages have only floats.
        request.seed = int(request.seed)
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
    is_heavy = (
        len(reply.get("actions", ())) > LIGHT_ROWS
        or getattr(reply.get("dist_inputs"), "size", 0) > PIECE_BYTES
    )
    return await computing(is_heavy, encode_reply, reply, binary)


async def answer_act(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    binary = is_binary(dict(scope["headers"]))
    body = await read_body(scope, receive, service.options.max_body)
    is_heavy = bool(body.encoding) or not is_light(body.data, binary)
    request = await decoding(is_heavy, lambda: read_request(body.unpacked(), binary))
    if request.observations is UNSET:
        policy, state = await find_step(service.repository, request, is_heavy)
        scope[MODEL_KEY] = policy.model
        reply, result = await take_step(policy, state, request, is_heavy)
        if request.state is not UNSET:
            reply["state"] = policy.runner.states.encode(result.next_state(state))
    else:
        policy, reply = await act_in_batch(service.repository, request, is_heavy)
        scope[MODEL_KEY] = policy.model
    content = await _encode(reply, binary)
    headers = [(b"content-type", CONTENT_TYPES[binary]), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": content})


async def answer_socket(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept"})
    conversation = _Conversation(service, scope)
    while (message := await receive())["type"] == "websocket.receive":
        start, status, binary = perf_counter(), 200, message.get("bytes") is not None
        body = message["bytes" if binary else "text"]
        is_heavy = not is_light(body, binary)
        try:
            reply = await conversation.answer(await decoding(is_heavy, read_request, body, binary), is_heavy)
        except Exception as failure:
            reply, status = _refusal(as_error(failure))
        content = await _encode(reply, binary)
        frame = {"bytes": content} if binary else {"text": content.decode()}
        service.record(scope, "/ws", status, start)
        try:
            await send({"type": "websocket.send", **frame})
        except (OSError, RuntimeError):  # The client has left, or the server is closing.
            return
        await asyncio.sleep(0)  # A refusal waits for nothing, so a flood of them would keep the event loop.


def _refusal(error: Error) -> tuple[Reply, int]:
    """Return the reply and its status. A caller that kept the error would keep the body, through its traceback."""
    return error_body(error), status_of(error)


class _Conversation:
    def __init__(self, service: Service, scope: Scope) -> None:
        self._service, self._scope = service, scope
        # Holding the policy keeps its artifact loaded, whatever happens on disk.
        self._episode: tuple[ServedPolicy, State] | None = None

    async def answer(self, request: ActRequest, is_heavy: bool) -> Reply:
        if request.observations is not UNSET:
            policy, reply = await act_in_batch(self._service.repository, request, is_heavy)
            self._scope[MODEL_KEY] = policy.model
            return reply
        if request.observation is UNSET and request.state is UNSET and request.include == ("state",):
            return {"state": self._token()}
        if self._episode and request.state is UNSET:
            policy, state = self._episode
            _require_same(policy, request)
        else:
            policy, state = await find_step(self._service.repository, request, is_heavy)
        self._scope[MODEL_KEY] = policy.model
        reply, result = await take_step(policy, state, request, is_heavy)
        if self._episode or request.state is not UNSET:
            self._episode = policy, result.next_state(state)
        if "state" in (request.include or ()):
            reply["state"] = self._token()
        return reply

    def _token(self) -> str | None:
        return self._episode[0].runner.states.encode(self._episode[1]) if self._episode else None


def _require_same(policy: ServedPolicy, request: ActRequest) -> None:
    bundle, version = policy.runner.bundle, request.label
    if (
        request.model not in (None, policy.model)
        or (version is not None and not match_version(version, [policy.version, bundle.spec.id]))
        or (request.policy is not None and bundle.spec.choose_policy(request.policy) != bundle.policy_id)
    ):
        raise Error(
            "bad-state",
            "This connection's episode is with another model, version or policy. Use one connection for each "
            'episode, or send "state": null to start a new one.',
        )
