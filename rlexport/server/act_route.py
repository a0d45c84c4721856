"""POST /act, as plain ASGI: FastAPI's routing and validation take longer than a small network does."""

from msgspec import UNSET
from starlette.types import Receive, Scope, Send

from rlexport.formats.codecs import encode_json, encode_msgpack
from rlexport.server.acting import find_step, next_state, take_step
from rlexport.server.acting_in_batch import act_in_batch
from rlexport.server.bodies import read_body
from rlexport.server.messages import read_request
from rlexport.server.service import MODEL_KEY, Service

_JSON = (b"content-type", b"application/json")
_MSGPACK = (b"content-type", b"application/msgpack")


async def answer_act(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    # Anything else is read as JSON, since `curl -d` calls it a form.
    binary = b"msgpack" in dict(scope["headers"]).get(b"content-type", b"").lower()
    request = read_request(await read_body(scope, receive, service.settings.max_body), binary)
    if request.observations is UNSET:
        policy, state = await find_step(service.repository, request)
        scope[MODEL_KEY] = policy.model
        reply, outputs = await take_step(policy, state, request)
        if request.state is not UNSET:
            reply["state"] = policy.runner.states.encode(next_state(state, outputs))
    else:
        policy, reply = await act_in_batch(service, request)
        scope[MODEL_KEY] = policy.model
    body = encode_msgpack(reply, plain=True) if binary else encode_json(reply)
    headers = [_MSGPACK if binary else _JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
