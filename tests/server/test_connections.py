"""Whatever a client sends or fails to read, it is held back and then cut off."""

import itertools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as connect_socket

from tests.server.raw import (
    CHUNKED,
    FIRST_FRAGMENT,
    FRAGMENT,
    PING,
    connect,
    flooding,
    frame,
    is_cut_off,
    read_reply,
    request,
)
from tests.server.zoo import POLE, metric
from tests.servers import eventually, serving

STEP, HEALTH = request({"obs": POLE}), b"GET /healthz HTTP/1.1\r\n\r\n"
WIDE = {"observations": [[0, 0, 0, 0]] * 1024, "include": ["dist_inputs"]}


@pytest.fixture(scope="module")
def server(cartpole):
    with serving(cartpole.path, "--timeout", 3, "--device", "cpu") as server:
        yield server
        assert "Traceback" not in server.log()


def peak_megabytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10


# Whether it is a WebSocket, what it sends first, what it repeats, and the seconds between.
STALLS = {
    "half of a second request": (
        False,
        HEALTH + b"POST /act HTTP/1.1\r\nContent-Length: 900\r\n\r\n",
        b" ",
        0.1,
    ),
    "half of a second head": (False, STEP + b"POST /act HTTP/1.1\r\nX: ", b"a", 0.1),
    "empty lines": (False, STEP, b"\r\n", 0.1),
    "trailers": (False, CHUNKED + b"0\r\n", b"x: y\r\n" * 999, 0),
    "one long trailer": (False, CHUNKED + b"0\r\nx: ", b"y" * 9999, 0),
    "a chunk's extension": (False, CHUNKED + b"1;a=", b"b" * 9999, 0),
    "a refused body that never ends": (False, CHUNKED.replace(b"/act", b"/no"), b"1\r\nx\r\n" * 999, 0),
    "pipelined steps": (False, b"", STEP * 999, 0),
    "pipelined batches": (False, b"", request(WIDE), 0),
    "pipelined errors": (False, b"", request(b"{", line=b"POST /" + b"x" * 60 + b" HTTP/1.1") * 999, 0),
    "messages": (True, b"", frame(WIDE), 0),
    "pings": (True, b"", frame(b"p" * 125, PING) * 999, 0),
    "empty fragments": (True, frame(b"", FIRST_FRAGMENT), frame(b"", FRAGMENT) * 999, 0),
    "slow fragments": (True, frame(b"", FIRST_FRAGMENT), frame(b"", FRAGMENT) + frame(b"", PING), 0.1),
    "half a frame": (True, frame(b" " * 9999)[:20], b" ", 0.1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_clients_that_stall_or_read_nothing_are_cut_off_at_no_cost(server):
    def stall(name):
        websocket, first, repeated, pause = STALLS[name]
        client = connect(server, websocket=websocket)
        client.sendall(first)
        return is_cut_off(client, repeated, pause)

    server.act(**WIDE)
    before = peak_megabytes(server)
    with ThreadPoolExecutor(len(STALLS)) as pool:
        assert dict(zip(STALLS, pool.map(stall, STALLS), strict=True)) == dict.fromkeys(STALLS, True)
    assert peak_megabytes(server) - before < 40


def test_idle_clients_and_whole_messages_outlast_the_timeout(server):
    with connect_socket(server.ws_url) as socket, connect(server) as client, client.makefile("rb") as reader:
        for _ in range(2):
            client.sendall(STEP + HEALTH)
            assert [read_reply(reader)[0][:12] for _ in range(2)] == [b"HTTP/1.1 200"] * 2
            socket.send(['{"obs": ', f"{POLE}}}"])
            assert "action" in json.loads(socket.recv(30))
            stalled = connect(server)
            stalled.sendall(b"GET /")
            assert is_cut_off(stalled, b"a", 0.1)


def test_a_message_of_too_many_fragments_is_named(zoo):
    with (
        connect_socket(zoo.ws_url) as socket,
        pytest.raises(ConnectionClosed, match="may have 16384 fragments"),
    ):
        socket.send([" "] * 2**14)
        socket.recv(30)


@pytest.mark.parametrize("route", ["/ws", "/act"])
def test_a_flood_of_errors_gives_others_their_turns(server, route):
    def refused():
        return metric(server.http.get("/metrics").text, "requests_total", route=route, status="422")

    wrong = frame({"obs": 1}) if route == "/ws" else request({"obs": 1})
    with flooding(connect(server, websocket=route == "/ws"), wrong * 5000):
        start = refused()
        eventually(lambda: refused() > start)
        counts = [refused() for _ in range(21)]
    between = sorted(later - earlier for earlier, later in itertools.pairwise(counts))
    assert between[10] < 2500  # One read holds several times as many.


def test_a_trailer_is_no_header(cartpole):
    body = json.dumps({"obs": POLE}).encode()
    chunks = b"%x\r\n%b\r\n0\r\nX-API-Key: k\r\n\r\n" % (len(body), body)
    with (
        serving(cartpole.path, "--api-key", "k") as server,
        connect(server) as client,
        client.makefile("rb") as reader,
    ):
        client.sendall(CHUNKED + chunks + request(body, b"X-API-Key: k"))
        assert [read_reply(reader)[0][9:12] for _ in range(2)] == [b"401", b"200"]


def test_the_body_of_an_unknown_upgrade_is_never_taken_for_a_request(server):
    with connect(server) as client, client.makefile("rb") as reader:
        client.sendall(request(STEP, b"Connection: upgrade", b"Upgrade: other"))
        assert [read_reply(reader)[0][9:12] for _ in range(2)] == [b"400", b""]
