"""The WebSocket at /ws, on which the server keeps an episode's state."""

from time import perf_counter

from msgspec import UNSET
from starlette.types import Receive, Scope, Send

from rlexport.formats.codecs import encode_json, encode_msgpack
from rlexport.formats.errors import Error
from rlexport.formats.state import State
from rlexport.server.acting import Reply, find_step, next_state, take_step
from rlexport.server.acting_in_batch import act_in_batch
from rlexport.server.folders import match_version
from rlexport.server.messages import ActRequest, read_request
from rlexport.server.replies import as_error, error_body, status_of
from rlexport.server.served import ServedPolicy
from rlexport.server.service import MODEL_KEY, Service


async def answer_socket(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept"})
    conversation = _Conversation(service, scope)
    while (message := await receive())["type"] == "websocket.receive":
        start, status, binary = perf_counter(), 200, message.get("bytes") is not None
        try:
            reply = await conversation.answer(read_request(message["bytes" if binary else "text"], binary))
        except Exception as failure:
            error = as_error(failure)
            reply, status = error_body(error), status_of(error)
        frame = (
            {"bytes": encode_msgpack(reply, plain=True)} if binary else {"text": encode_json(reply).decode()}
        )
        service.record(scope, "/ws", status, start)
        try:
            await send({"type": "websocket.send", **frame})
        except (OSError, RuntimeError):  # The client has left, or the server is closing.
            return


class _Conversation:
    def __init__(self, service: Service, scope: Scope) -> None:
        self._service, self._scope = service, scope
        # Holding the policy keeps its artifact loaded, whatever happens on disk.
        self._episode: tuple[ServedPolicy, State] | None = None

    async def answer(self, request: ActRequest) -> Reply:
        if request.observations is not UNSET:
            policy, reply = await act_in_batch(self._service, request)
            self._scope[MODEL_KEY] = policy.model
            return reply
        if request.observation is UNSET and request.state is UNSET and request.include == ("state",):
            return {"state": self._token()}
        if self._episode and request.state is UNSET:
            policy, state = self._episode
            _require_same(policy, request)
        else:
            policy, state = await find_step(self._service.repository, request)
        self._scope[MODEL_KEY] = policy.model
        reply, outputs = await take_step(policy, state, request)
        if self._episode or request.state is not UNSET:
            self._episode = policy, next_state(state, outputs)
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
