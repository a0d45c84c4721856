"""What all HTTP routes share: reading a body within its limit, and replying with JSON or an error."""

import logging
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope

from rlexport.errors import Error, brief
from rlexport.formats.codecs import encode_json
from rlexport.runtime.inputs import MAX_ID

REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID = re.compile(rb"[^\x00-\x1f\x7f]{1,%d}" % MAX_ID)


class Body(NamedTuple):
    """A request's body as it was sent."""

    data: bytes
    encoding: bytes  # Empty unless it is compressed.
    limit: int

    def unpacked(self) -> bytes:
        data = _decompress(self.data, self.encoding, self.limit) if self.encoding else self.data
        if len(data) > self.limit:
            raise _too_large(self.limit)
        return data


async def read_body(scope: Scope, receive: Receive, limit: int) -> Body:
    encoding, upgrade = b"identity", False
    for name, value in scope["headers"]:
        if name == b"content-length" and value.isdigit() and int(value) > limit:
            raise _too_large(limit)
        if name == b"content-encoding":
            encoding = value.lower()
        elif name == b"upgrade":
            upgrade = True
    message = await receive()
    body: bytes = message.get("body", b"")
    if message.get("more_body"):
        parts = bytearray(body)
        while message.get("more_body") and len(parts) <= limit:
            message = await receive()
            parts += message.get("body", b"")
        body = bytes(parts)
    if message["type"] == "http.disconnect":
        raise Error("bad-request", "The client left before it had sent the whole body.")
    if upgrade and not body:  # The HTTP parser drops it.
        raise Error("bad-request", "A request that offers an upgrade to HTTP/2 loses its body. Use HTTP/1.1.")
    if len(body) > limit:
        raise _too_large(limit)
    return Body(body, b"" if encoding == b"identity" else encoding, limit)


def read_request_id(headers: dict[bytes, bytes]) -> bytes | None:
    """Return the X-Request-Id header. One that is not fit to send back is ignored, since a proxy may have set it."""
    given = headers.get(REQUEST_ID_HEADER)
    return given if given and _REQUEST_ID.fullmatch(given) else None


def _decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise Error("bad-request", f"Content-Encoding must be gzip or deflate, not {brief(encoding)[1:]}.")
    try:
        return zlib.decompressobj(wbits=32 + zlib.MAX_WBITS).decompress(body, limit + 1)
    except zlib.error as error:
        raise Error("bad-request", f"The body is not in its Content-Encoding: {error}.") from None


def _too_large(limit: int) -> Error:
    return Error(
        "too-large",
        f"The body is past the limit of {limit} bytes. Send a smaller batch, or arrays in msgpack.",
    )


log = logging.getLogger("rlexport")

_STATUS = {
    "bad-request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not-found": 404,
    "gone": 409,
    "too-large": 413,
    "internal": 500,
    "busy": 503,
    "no-device": 503,
}
_HEADERS = {
    # Basic makes a browser ask for the key.
    401: {"www-authenticate": 'Basic realm="rlexport: the API key is the password", charset="UTF-8"'},
    503: {"retry-after": "1"},
}


def status_of(error: Error) -> int:
    return _STATUS.get(error.code, 422)


def as_error(error: Exception) -> Error:
    """Return what a client may be told. Anything unexpected goes to the log alone."""
    if isinstance(error, Error):
        return error
    log.error("A request failed", exc_info=error)
    return Error("internal", "The server failed on this request. Its log says why.")


def error_body(error: Error) -> dict[str, str]:
    return {"error": error.message, "code": error.code}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def error_response(error: Error, more: Mapping[str, Any] | None = None) -> Response:
    status = status_of(error)
    return json_response({**error_body(error), **(more or {})}, status, _HEADERS.get(status))
