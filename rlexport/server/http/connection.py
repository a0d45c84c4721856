"""One client's connection, with back-pressure and a deadline in every state.

uvicorn's protocols parse all that has arrived, queue it without bound, and wait for ever. So a `Connection` stands
between them and the socket. It hands over one request at a time, in pieces, and reads no more until that is used up.
"""

import asyncio
import re
from time import perf_counter
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame

from rlexport.server.http.act import CONTENT_TYPES
from rlexport.server.http.fast_path import MAX_HEAD_BYTES, REQUEST_LINE, FastPath
from rlexport.server.http.messages import REQUEST_ID_HEADER

MAX_HEADER_BYTES = 2**16
MAX_FRAGMENTS = 2**14
# Longer than a load balancer's usual 60 s, so that it never reuses a connection that is just closing.
_KEEP_ALIVE = 75
_TURN_SECONDS = 0.001  # After this, the other connections have their turn.
_PIECE_BYTES = 2**12


class Connection(asyncio.Protocol):
    """The socket's protocol, and the transport of uvicorn's."""

    def __init__(self, fast_path: FastPath, **uvicorn_options: Any) -> None:
        self._fast_path, self._loop = fast_path, asyncio.get_running_loop()
        self._protocol: Http | WebSocket = Http(**uvicorn_options)
        self._unread = b""
        self._request = b""  # The one that the fast path has.
        self._awaits_body = False  # Of a request for the fast path.
        self._is_paused = False  # By uvicorn's protocol.
        self._is_reading, self._is_scheduled = True, False
        self.started = perf_counter()  # When something last happened.
        self.receiving_since: float | None = self.started
        self._sending_since: float | None = None

    def is_overdue(self, timeout: float) -> bool:
        now = perf_counter()
        if any(since and now - since > timeout for since in (self.receiving_since, self._sending_since)):
            return True
        is_idle = self._protocol.is_idle and not (self.has_request or self._sending_since)
        return is_idle and not self.receiving_since and now - self.started > _KEEP_ALIVE

    @property
    def has_request(self) -> bool:
        """Whether a request is under way that uvicorn does not know of."""
        return bool(self._request) or self._awaits_body

    # From the socket

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(0)  # So that every unsent byte has a deadline.
        self.write, self.close, self.abort = transport.write, transport.close, transport.abort
        self.is_closing, self.get_extra_info = transport.is_closing, transport.get_extra_info
        self._protocol.connection_made(self)  # type: ignore[arg-type]
        self.scope: Scope = {"client": self._protocol.client, "method": "POST", "path": "/act"}

    def connection_lost(self, error: Exception | None) -> None:
        self._unread = b""
        self._protocol.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        self._advance()

    def pause_writing(self) -> None:
        self._sending_since = perf_counter()
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._sending_since = None
        self._protocol.resume_writing()
        self.advance_soon()

    # From uvicorn's protocol

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False
        self.advance_soon()

    def set_protocol(self, protocol: "WebSocket") -> None:
        self._protocol = protocol

    def advance_soon(self) -> None:
        if self._unread and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._advance_now)

    # From the fast path

    def answer(self, status: int, binary: bool, body: bytes, request_id: bytes | None) -> None:
        self._request = b""
        if self.is_closing():
            return
        is_last, more = self._fast_path.service.draining, self._fast_path.vary
        if request_id:
            more = b"%b: %b\r\n%b" % (REQUEST_ID_HEADER, request_id, more)
        closing = b"connection: close\r\n" if is_last else b""
        self.write(_REPLY % (STATUS_LINE[status], closing, CONTENT_TYPES[binary], len(body), more, body))
        if is_last:
            self.close()
        elif self._unread:
            self.advance_soon()

    def leave_to_app(self) -> None:
        request, self._request = self._request, b""
        if not self.is_closing():
            self._protocol.data_received(request)

    def _advance_now(self) -> None:
        self._is_scheduled = False
        self._advance()

    def _advance(self) -> None:
        """Hand on what has arrived, as far as it can be taken now."""
        now = perf_counter()
        while self._unread and not (
            self._request or self._is_paused or self._sending_since or self.is_closing()
        ):
            self.started = now
            if self._protocol.is_idle and self._offer_to_fast_path():
                break
            size = self._protocol.takes(self._unread)
            if not size:
                break
            piece, self._unread = self._unread[:size], self._unread[size:]
            self._protocol.data_received(piece)
            if perf_counter() - now > _TURN_SECONDS:
                self.advance_soon()
                break
        wants_more = not self._unread or self._awaits_body
        if wants_more != self._is_reading and not self.is_closing():
            self._is_reading = wants_more
            if wants_more:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def _offer_to_fast_path(self) -> bool:
        """Return whether it has the next request, or waits for its body, which many clients send separately."""
        data = self._unread
        start = data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4
        head = start > 4 and data.startswith(REQUEST_LINE) and self._fast_path.read_head(data[:start])
        if not head:
            return False
        end = start + head.body_bytes
        self._awaits_body = len(data) < end
        if self._awaits_body:
            self.receiving_since = self.receiving_since or self.started
            return True
        if not self._fast_path.take(self, data[start:end], head):
            return False
        self._request, self._unread, self.receiving_since = data[:end], data[end:], None
        return True


_REPLY = b"%b%bcontent-type: %b\r\ncontent-length: %d\r\n%b\r\n%b"
# A head and a chunked body both end with an empty line, of which an earlier piece may have had a part.
_EMPTY_LINE = re.compile(rb"\A\r?\n|\n\r?\n")
# Java's HttpClient sends this by default, and the parser would then drop the body.
_HTTP2_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Http(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, given no byte of a request until the one before it has its reply."""

    transport: Connection  # type: ignore[assignment]
    is_idle = True  # Between a reply and the next request.
    _is_receiving = _is_in_body = False
    _body_left = 0  # Of a body whose length is given.
    _header_bytes = 0  # Since the last byte of a body, so trailers and a chunk's extensions count too.

    def takes(self, data: bytes) -> int:
        """Return how many bytes it takes now. They never reach into the next request."""
        if not (self.is_idle or self._is_receiving):
            return 0
        if self._body_left:
            return self._body_left
        found = _EMPTY_LINE.search(data, 0, _PIECE_BYTES)
        return found.end() if found else _PIECE_BYTES

    def data_received(self, data: bytes) -> None:
        self.is_idle, self._is_receiving = False, True
        self.transport.receiving_since = self.transport.receiving_since or perf_counter()
        self._header_bytes += len(data)
        if b"h2c" in data[:_PIECE_BYTES] and not self._is_in_body:
            data = _HTTP2_OFFER.sub(b"", data, 1)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are past the limit of {MAX_HEADER_BYTES} bytes.")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.cycle is not None:
            self.cycle.body = bytearray()  # The protocol is in a reference cycle, and so is freed late.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_body:  # A trailer must not pass for a header, such as the key.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._is_in_body, self._header_bytes = True, 0
        self._body_left = int(dict(self.headers).get(b"content-length", 0))
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_left = 0, max(0, self._body_left - len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = self._is_in_body = False
        self._header_bytes, self._body_left, self.transport.receiving_since = 0, 0, None
        super().on_message_complete()
        self.is_idle = self.cycle is not None and self.cycle.response_complete  # If it was refused early.

    def _unsupported_upgrade_warning(self) -> None:
        self.cycle.keep_alive = False  # The parser would take the body for the next request.

    def on_response_complete(self) -> None:
        self.is_idle, self.transport.started = not self._is_receiving, perf_counter()
        self.flow.resume_reading()
        self.transport.advance_soon()

    def send_400_response(self, msg: str) -> None:
        if self._is_in_body and self.cycle is not None and self.cycle.response_started:
            self.transport.close()  # The request has its reply.
        else:
            super().send_400_response(msg)

    def shutdown(self) -> None:
        if (
            not self.transport.has_request
        ):  # Else its reply closes the connection, since the server is draining.
            super().shutdown()


class WebSocket(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket, with a deadline for each message and a limit on its fragments."""

    transport: Connection  # type: ignore[assignment]
    is_idle = False  # Pings show whether the client is still there.

    def takes(self, data: bytes) -> int:
        return _PIECE_BYTES

    def data_received(self, data: bytes) -> None:
        self.transport.receiving_since = self.transport.receiving_since or perf_counter()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        """Drop what was never answered. The protocol is in a reference cycle, and so is freed late."""
        while not self.queue.empty():
            self.queue.get_nowait()
        self.frames = []
        self.conn.parser.close()
        self.conn.reader.buffer.clear()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        has_frames, was_whole = bool(self.conn.events), self.queue.qsize()
        super().handle_events()
        if has_frames and (self.queue.qsize() > was_whole or not self.frames):
            self.transport.receiving_since = (
                perf_counter() if self.frames or self.conn.reader.buffer else None
            )

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < MAX_FRAGMENTS:
            super().handle_cont(event)
        elif not self.close_sent:
            self.conn.fail(CloseCode.MESSAGE_TOO_BIG, f"a message may have {MAX_FRAGMENTS} fragments")
            self.handle_parser_exception()
