import json
import socket

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.server.zoo import POLE, assert_error
from tests.servers import serving

KEY = "s3cret"
BEARER = {"authorization": f"Bearer {KEY}"}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def guarded(cartpole):
    env = {"RLEXPORT_API_KEY": KEY, "RLEXPORT_CORS_ORIGIN": f"{FRIEND}/,https://other.example"}
    with serving(cartpole.path, "--timeout", 3, "--access-log", "--log-format", "json", env=env) as server:
        yield server


@pytest.mark.parametrize(
    "path", ["/act", "/models", "/metrics", "/docs", "/openapi.json", "/v2", "/healthz/../models"]
)
def test_the_key_guards_everything_but_health(guarded, path):
    for headers in (
        {},
        {"authorization": "Bearer s3cre"},
        {"authorization": "Basic ?a"},
        {"x-api-key": b"\xff"},
    ):
        assert_error(guarded.http.get(path, headers=headers), 401, "unauthorized")
    assert guarded.http.get("/healthz").is_success and guarded.http.head("/readyz").is_success


def test_the_ways_to_send_the_key(guarded):
    assert guarded.http.post("/act", json={"obs": POLE}).status_code == 401
    for options in ({"headers": BEARER}, {"headers": {"x-api-key": KEY}}, {"auth": httpx.BasicAuth("", KEY)}):
        assert guarded.http.post("/act", json={"obs": POLE}, **options).is_success
    with pytest.raises(InvalidStatus, match="401"):
        connect(guarded.ws_url)
    with connect(guarded.ws_url, additional_headers=BEARER, origin=FRIEND) as client:
        client.send(json.dumps({"obs": POLE}))
        assert "action" in json.loads(client.recv(30))
    assert KEY not in guarded.log()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
        {"host": "evil.example", "origin": "http://evil.example"},
    ],
)
def test_another_sites_page_is_refused(zoo, headers):
    response = zoo.http.post("/act", json={"model": "cartpole", "obs": POLE}, headers=headers)
    assert_error(response, 403, "forbidden")
    assert "access-control-allow-origin" not in response.headers


def test_its_own_page_and_links_to_it_are_let_in(zoo):
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    for headers in ({"origin": zoo.url}, {"host": "localhost:80"}, {"host": "[::1]:80"}, link):
        assert zoo.http.get("/docs", headers=headers).is_success
    with pytest.raises(InvalidStatus, match="403"):
        connect(zoo.ws_url, origin="https://evil.example")


def test_a_named_site_gets_cors(guarded):
    asking = {
        "origin": FRIEND,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for response in (
        guarded.http.options("/act", headers=asking),
        guarded.http.post("/act", json={"obs": POLE}, headers={"origin": FRIEND, **BEARER}),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, FRIEND)
    assert (
        guarded.http.get("/models", headers={"origin": "https://evil.example", **BEARER}).status_code == 403
    )


def closed(client):
    try:
        while client.recv(4096):
            pass
    except ConnectionError:
        pass
    finally:
        client.close()
    return True


def test_clients_that_stall_are_cut_off_and_harm_nobody(guarded):
    head = f"POST /act HTTP/1.1\r\nX-API-Key: {KEY}\r\nContent-Length: 99\r\n\r\n".encode()
    clients = [socket.create_connection(("127.0.0.1", guarded.port), 20) for _ in range(5)]
    for client, sent in zip(clients, [b"", head[:20], head, head + b"{", head + b"{"], strict=True):
        client.sendall(sent)
    clients.pop().close()
    assert guarded.http.post("/act", json={"obs": POLE}, headers=BEARER).is_success
    assert all(map(closed, clients))
    assert "Traceback" not in guarded.log()


def test_endless_headers_are_refused(zoo):
    with socket.create_connection(("127.0.0.1", zoo.port), 20) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /healthz HTTP/1.1\r\nX: ")
        for _ in range(1000):
            client.sendall(b"a" * 2**16)


def test_json_logs_hold_each_request_on_one_line(guarded):
    guarded.http.get("/a%0Ab%1B", headers=BEARER)
    guarded.http.get("/healthz")
    entries = [json.loads(line) for line in guarded.log().splitlines()]
    assert any((entry.get("path"), entry.get("status")) == ("/a\nb\x1b", 404) for entry in entries)
