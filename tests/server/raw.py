"""Clients on bare sockets, for what no library would send."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress

UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
CHUNKED = b"POST /act HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
TEXT, FIRST_FRAGMENT, FRAGMENT, PING = 0x81, 0x01, 0x00, 0x89


def request(body, *headers, line=b"POST /act HTTP/1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"\r\n".join([line, *headers, b"Content-Length: %d" % len(body), b"", body])


def frame(data, kind=TEXT):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    size = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xfe" + len(data).to_bytes(2, "big")
    return bytes([kind]) + size + bytes(4) + data


def connect(server, *, websocket=False):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.settimeout(30)
    client.connect(("127.0.0.1", server.port))
    if websocket:
        client.sendall(UPGRADE)
        assert client.recv(4096).startswith(b"HTTP/1.1 101")
    return client


def read_reply(reader):
    """The head and the body, from `socket.makefile("rb")`. Both are empty if the server has closed."""
    head = b""
    with suppress(ConnectionError):
        while not head.endswith(b"\r\n\r\n") and (line := reader.readline()):
            head += line
    if head.startswith(b"HTTP/1.1 100"):
        return read_reply(reader)
    return head, reader.read(int(head.partition(b"content-length: ")[2].partition(b"\r")[0])) if head else b""


def is_cut_off(client, data, pause=0.0, seconds=30):
    """Send the data again and again, and read nothing. Return whether the server ends that in time."""
    deadline = time.monotonic() + seconds
    client.settimeout(seconds)
    with client:
        try:
            while time.monotonic() < deadline:
                client.sendall(data)
                time.sleep(pause)
        except ConnectionError:
            return True
    return False


@contextmanager
def flooding(client, data):
    """Send the data again and again, and drop what comes back."""

    def repeat(step):
        with suppress(OSError):
            while step() != b"":
                pass

    steps = (lambda: client.sendall(data), lambda: client.recv(2**20))
    threads = [threading.Thread(target=repeat, args=(step,)) for step in steps]
    with client:
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()
