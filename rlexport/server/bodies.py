"""Reading a request's body within its limit."""

import zlib

from starlette.types import Receive, Scope

from rlexport.formats.errors import Error, brief


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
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
    if encoding != b"identity" and len(body) <= limit:
        body = _decompress(body, encoding, limit)
    if len(body) > limit:
        raise _too_large(limit)
    return body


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
