"""Getting a message to a server and its reply back. The server keeps nothing that a retry could repeat."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import httpx
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import connect

from rlexport.client.address import Address
from rlexport.errors import Error, brief
from rlexport.formats.codecs import decode_json, decode_msgpack, encode_msgpack

Message = dict[str, Any]


def _read_reply(address: Address, data: bytes, decode: Callable[[bytes], Any], status: int = 200) -> Message:
    try:
        reply = decode(data)
    except Error:
        reply = None
    if isinstance(reply, dict) and "error" in reply and "code" in reply:
        raise Error(reply["code"], reply["error"])
    if not isinstance(reply, dict) or status != 200:
        raise address.protocol_error(f"status {status} with {brief(data)}")
    return reply


class Socket:
    """One WebSocket, for one thread at a time. The server keeps an episode for it."""

    def __init__(self, address: Address) -> None:
        self._address, self._process, self._opened = address, os.getpid(), ExitStack()
        self._closed = False
        try:
            self._connection = self._opened.enter_context(
                connect(
                    address.url("ws", "/ws"),
                    additional_headers=address.headers,
                    proxy=None if address.is_local else True,
                    open_timeout=address.timeout,
                    close_timeout=1,
                    ping_interval=None,  # Its pings draw from `random`, which the caller may have seeded.
                    compression=None,
                    max_size=None,
                )
            )
        except (OSError, WebSocketException) as error:
            raise address.unreachable(error) from error

    @property
    def usable(self) -> bool:
        """Not after a fork, when one process could get the other's actions."""
        return not self._closed and self._process == os.getpid()

    def ask(self, message: Message) -> Message:
        data = encode_msgpack(message)
        try:
            self._connection.send(data)
            reply = self._connection.recv(self._address.timeout, decode=False)
        except BaseException as error:
            self.close()  # Even on Ctrl-C: a late reply would be taken for the next message's.
            if (
                isinstance(error, ConnectionClosed)
                and error.rcvd
                and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG
            ):
                raise Error("too-large", f"{len(data):,} bytes are past the server's --max-body.") from error
            if isinstance(error, OSError | WebSocketException):
                raise self._address.unreachable(error) from error
            raise
        return _read_reply(self._address, reply, decode_msgpack)

    def close(self) -> None:
        if self.usable:
            self._closed = True
            self._opened.close()


class Transport:
    """All connections to one server, for any thread."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.uses_sockets = address.scheme.startswith("ws")
        self._lock = threading.Lock()
        self._clients: dict[int, httpx.Client] = {}  # By process, so that a fork shares no connection.
        self._sockets: list[Socket] = []
        self._idle: list[Socket] = []
        weakref.finalize(self, _close, self._clients, self._sockets)

    def get(self, path: str, query: dict[str, str]) -> Message:
        response = self._request("GET", path, params=query)
        return _read_reply(self.address, response.content, decode_json, response.status_code)

    def ask(self, message: Message) -> Message:
        """Send a message that stands by itself."""
        if self.uses_sockets:
            # Without the key, a step would go on with the episode that the socket last had.
            socket, reply = self.begin(message if "observations" in message else {**message, "state": None})
            self.release(socket)
            return reply
        headers = {"Content-Type": "application/msgpack"}
        response = self._request("POST", "/act", content=encode_msgpack(message), headers=headers)
        decode = decode_msgpack if response.status_code == 200 else decode_json
        return _read_reply(self.address, response.content, decode, response.status_code)

    def begin(self, message: Message) -> tuple[Socket, Message]:
        """Send the message on a socket that is then the caller's, until `release`."""
        while True:
            with self._lock:
                idle = self._idle.pop() if self._idle else None
            if idle and not idle.usable:
                continue
            socket = idle or self._open_socket()
            try:
                return socket, socket.ask(message)
            except Error as error:
                self.release(socket)
                # An idle socket may have ended with an earlier server process.
                if not (idle and error.code == "io" and isinstance(error.__cause__, ConnectionClosed)):
                    raise

    def release(self, socket: Socket) -> None:
        """Put a socket back for reuse.

        It takes no lock, because the garbage collector calls it.
        """
        self._idle.append(socket)

    def close(self) -> None:
        with self._lock:
            _close(self._clients, self._sockets)

    def _open_socket(self) -> Socket:
        socket = Socket(self.address)
        with self._lock:
            self._sockets[:] = [socket, *(other for other in self._sockets if other.usable)]
        return socket

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        address = self.address
        with self._lock:
            if (client := self._clients.get(os.getpid())) is None:
                client = self._clients[os.getpid()] = httpx.Client(
                    headers=httpx.Headers(address.headers, encoding="utf-8"),
                    timeout=address.timeout,
                    trust_env=not address.is_local,
                )
        try:
            try:
                return client.request(method, address.url("http", path), **options)
            except (httpx.RemoteProtocolError, httpx.ReadError):  # A kept connection was closed just now.
                return client.request(method, address.url("http", path), **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise address.unreachable(error) from error


def _close(clients: dict[int, httpx.Client], sockets: list[Socket]) -> None:
    if client := clients.pop(os.getpid(), None):
        client.close()
    while sockets:
        sockets.pop().close()
