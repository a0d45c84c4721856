"""One process's HTTP server: uvicorn, with a deadline for stalled clients and a drain on SIGTERM."""

import asyncio
import gc
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rlexport.server.options import ProcessOptions
from rlexport.server.service import Service

MAX_HEADER_BYTES = 2**16
# Longer than a load balancer's usual 60 s, so that it never reuses a connection that is just closing.
_KEEP_ALIVE = 75
# Java's HttpClient sends this by default, and the parser would then drop the body.
_HTTP2_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r|$)", re.IGNORECASE)


class _Connection(HttpToolsProtocol):
    """An HTTP connection with a deadline and a limit on its headers.

    uvicorn itself waits for ever on half a request, and reads headers of any size.
    """

    waiting_since: float | None = None  # For the client: to send a request, or to read a reply.
    _header_bytes: int | None = 0  # None while in a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.waiting_since = time.monotonic()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.waiting_since is None:
            self.waiting_since = time.monotonic()
        if self._header_bytes is not None:
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are past the limit of {MAX_HEADER_BYTES} bytes.")
                return
            self._header_bytes += len(data)
            if data.find(b"h2c", 0, 4096) >= 0:
                head, gap, rest = data.partition(b"\r\n\r\n")
                data = _HTTP2_OFFER.sub(b"", head) + gap + rest
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes, self.waiting_since = 0, None
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete and not self.parser.should_upgrade():
            self.on_response_complete()  # It was refused early, and its body stopped the idle timer.

    def pause_writing(self) -> None:
        self.waiting_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        self.waiting_since = None
        super().resume_writing()


class Worker(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, service: Service, options: ProcessOptions, supervisor: Any = None
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=_Connection,
            ws="websockets-sansio",
            lifespan="on",
            workers=options.workers,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            ws_max_size=service.options.max_body,
            ws_per_message_deflate=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=max(1, round(options.timeout)),
        )
        super().__init__(config)
        self._service, self._options, self._supervisor = service, options, supervisor
        self._stop_at = float("inf")
        self._signalled = False

    @property
    def wants_replacing(self) -> bool:
        """Whether it stopped because an engine failed, and not because it was told to."""
        return self._service.health.failed and not self._signalled

    def serve_on(self, listener: socket.socket) -> None:
        _allow_many_connections()
        gc.collect()
        gc.freeze()  # Full collections then skip the imported modules, which would hold up every request.
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain.

        SIGTERM leaves load balancers time to see /readyz fail. Ctrl-C waits only for running requests.
        """
        self._signalled = True
        self._drain(self._options.drain if sig == signal.SIGTERM else 0)

    def _drain(self, seconds: float) -> None:
        self._service.draining = True
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        if counter % 10 == 0:
            for connection in list(self.server_state.connections):
                since = connection.waiting_since if isinstance(connection, _Connection) else None
                if since is not None and now - since > self._options.timeout:
                    connection.transport.abort()
        try:
            if self._supervisor and self._supervisor.poll():
                self.handle_exit(self._supervisor.recv(), None)
        except (EOFError, OSError):  # It was killed.
            self.should_exit = True
        if self._service.health.failed:
            self._drain(self._options.drain)
        if time.monotonic() >= self._stop_at:
            self.should_exit = True
        stop = await super().on_tick(counter)
        if self._service.draining:
            # Clients then leave between requests, and none is cut off when the rest are closed.
            self.server_state.default_headers = [(b"connection", b"close")]
        return stop


def _allow_many_connections() -> None:
    """Raise the limit on open files.

    The usual soft limit of 1,024 open files would let a few idle clients keep the others out.
    """
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
