"""One process's HTTP server: uvicorn, with our connections and a drain on SIGTERM."""

import asyncio
import gc
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from rlexport.server.http import heap
from rlexport.server.http.connection import Connection, WebSocket
from rlexport.server.http.fast_path import FastPath
from rlexport.server.options import ProcessOptions
from rlexport.server.service import Service

# A thread that decodes a large body or loads a model gives way this soon, and the loop asks at every socket event.
_SWITCH_SECONDS = 0.0002


class Worker(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, service: Service, options: ProcessOptions, supervisor: Any = None
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=partial(Connection, FastPath(service)),  # type: ignore[arg-type]
            ws=WebSocket,
            lifespan="on",
            workers=options.workers,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            ws_max_size=service.options.max_body,
            ws_per_message_deflate=False,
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
        heap.limit_spare_memory()
        # Or the kernel takes megabytes of replies for a client that reads nothing, before its deadline begins.
        with suppress(AttributeError, OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**16)
        sys.setswitchinterval(_SWITCH_SECONDS)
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
        if counter % 10 == 0:
            connections: list[Any] = [protocol.transport for protocol in self.server_state.connections]
            for connection in connections:
                if connection.is_overdue(self._options.timeout):
                    connection.abort()
        if counter % 30 == 0:
            await asyncio.to_thread(heap.trim)
        try:
            if self._supervisor and self._supervisor.poll():
                self.handle_exit(self._supervisor.recv(), None)
        except (EOFError, OSError):  # It was killed.
            self._drain(0)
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
