"""Bodies as people send them, and as nobody should."""

import gzip
import json
import pickle
import socket
from functools import partial

import msgpack
import pytest

import rlexport
from rlexport.server.app import create_app
from rlexport.server.options import ServerOptions
from tests.cases import assert_same
from tests.server.test_batching import together
from tests.server.zoo import POLE, assert_error, lstm_steps

BODY = {"model": "cartpole", "observation": [1, 0, 0, -1], "include": ["dist_inputs"]}
TEXT = json.dumps(BODY)
MSGPACK = {"content-type": "application/x-msgpack"}


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (TEXT, {"content-type": "application/x-www-form-urlencoded"}),
        (TEXT, {}),
        (TEXT.encode("utf-8-sig"), {}),
        (TEXT.encode("utf-16"), {}),
        (json.dumps(BODY, indent=2).replace("\n", "\r\n") + "\r\n", {}),
        (json.dumps({**BODY, "observation": [1.0, 0e0, -0.0, -1.0], "seed": 3.0}), {}),
        (json.dumps({**BODY, "version": None, "policy": None, "explore": None, "seed": None}), {}),
        (gzip.compress(TEXT.encode()), {"content-encoding": "gzip"}),
        (TEXT, {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}),
        ([TEXT[:9].encode(), TEXT[9:].encode()], {}),
    ],
    ids=["curl", "no type", "mark", "utf-16", "crlf", "floats", "nulls", "gzip", "java", "chunked"],
)
def test_the_form_does_not_change_the_answer(zoo, content, headers):
    assert zoo.http.post("/act", content=content, headers=headers).json() == zoo.act(**BODY)


def packed(observation):
    return msgpack.packb({"model": "cartpole", "observation": observation})


def array(**fields):
    return packed(
        {b"nd": True, b"type": "<f4", b"shape": [4], b"data": bytes(16)}
        | {k.encode(): v for k, v in fields.items()}
    )


REFUSED = {
    "empty": (b"", {}, 400, "Expected JSON"),
    "cut short": (TEXT[:-3], {}, 400, "line 1"),
    "Python's quotes": (str(BODY), {}, 400, "double quotes"),
    "bare list": (str(POLE), {}, 422, '{"observation"'),
    "NaN": (TEXT.replace("-1", "NaN"), {}, 422, "NaN or infinity at [3]"),
    "huge float": (TEXT.replace("-1", "1e999"), {}, 422, "NaN or infinity at [3]"),
    "huge integer": (TEXT.replace("-1", "9" * 5000), {}, 400, "digits"),
    "lone surrogate": ('{"model": "\\ud800", "obs": 1}', {}, 404, "no model"),
    "long text among numbers": (
        json.dumps({**BODY, "observation": ["x" * 400_000] + [0] * 150_000}),
        {},
        422,
        "text",
    ),
    "deep": (TEXT.replace("-1", "[" * 200 + "]" * 200), {}, 413, "64 levels"),
    "deeper than Python": (TEXT.replace("-1", "[" * 100_000 + "]" * 100_000), {}, 413, "64 levels"),
    "large": (b" " * (2**20 + 1), {}, 413, "1048576"),
    "large in chunks": ([b" " * 2**19] * 3, {}, 413, "1048576"),
    "large once unpacked": (gzip.compress(bytes(2**24)), {"content-encoding": "gzip"}, 413, "1048576"),
    "not gzip": (TEXT, {"content-encoding": "gzip"}, 400, "Content-Encoding"),
    "brotli": (TEXT, {"content-encoding": "br"}, 400, "gzip"),
    "unlabelled msgpack": (packed(POLE), {}, 400, "application/msgpack"),
    "JSON called msgpack": (TEXT, MSGPACK, 400, "Expected msgpack"),
    "deep msgpack": (b"\x91" * 100_000 + b"\0", MSGPACK, 413, "64 levels"),
    "lists that claim too much": (
        b"\xdd\x00\x0f\x00\x00" * 500 + bytes(10**6),
        MSGPACK,
        400,
        "Expected msgpack",
    ),
    "list as a key": (b"\x81\x90\x00", MSGPACK, 400, "Expected msgpack"),
    "extension": (packed(msgpack.ExtType(1, b"x")), MSGPACK, 422, "numbers"),
    "object array": (array(type="|O", kind=b"O", data=pickle.dumps(POLE)), MSGPACK, 400, "plain numbers"),
    "short array": (array(data=bytes(12)), MSGPACK, 400, "do not fit"),
    "empty array of a huge shape": (array(shape=[5_000_000, 0], data=b""), MSGPACK, 413, "An empty array"),
    "array of many axes": (
        packed([{b"nd": True, b"type": "|b1", b"shape": [2] * 19, b"data": bytes(2**19)}, 1]),
        MSGPACK,
        422,
        "shape (2, 2,",
    ),
    "many lists once unpacked": (
        gzip.compress(b'{"obs":[' + b"[]," * 300_000 + b"0]}"),
        {"content-encoding": "gzip"},
        413,
        "262144 values",
    ),
    "long version": (json.dumps({**BODY, "version": "1." * 9999}), {}, 422, "length <= 1024"),
    "long include": (json.dumps({**BODY, "include": ["value"] * 9999}), {}, 422, "`include` is a list"),
    "array of no shape": (array(shape="x"), MSGPACK, 400, "do not fit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(zoo, name):
    content, headers, status, words = REFUSED[name]
    response = zoo.http.post("/act", content=content, headers=headers)
    assert_error(response, status, response.json()["code"], words)
    assert len(response.content) < 600


@pytest.mark.parametrize("encode", [json.dumps, partial(json.dumps, indent=1), msgpack.packb])
def test_images_as_lists_get_the_answers_of_arrays(zoo, encode):
    policy = rlexport.load(zoo.folder / "atari")
    policy.observation_space.seed(0)
    image, episode = policy.observation_space.sample(), policy.episode()
    content = encode({"model": "atari", "obs": image.tolist(), "state": None, "include": ["dist_inputs"]})
    response = zoo.http.post("/act", content=content, headers=MSGPACK if encode is msgpack.packb else {})
    reply = msgpack.unpackb(response.content) if encode is msgpack.packb else response.json()
    assert_same(reply["dist_inputs"], episode.decide(image).dist_inputs)


def test_a_short_body_may_not_ask_for_more_state_than_a_body_holds(lstms):
    body = {"observations": [lstm_steps()[0]["obs"]] * 64, "states": [None] * 64}
    (response,) = together(
        create_app(ServerOptions((lstms[0].path,), max_body=len(json.dumps(body)))), [body]
    )
    assert_error(response, 413, "too-large", "states take")


def test_a_large_body_is_refused_before_it_is_sent(zoo):
    with socket.create_connection(("127.0.0.1", zoo.port), 30) as client:
        client.sendall(b"POST /act HTTP/1.1\r\nContent-Length: 9999999999\r\nExpect: 100-continue\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 413"


def test_other_methods_and_paths(zoo):
    assert_error(zoo.http.get("/act"), 405, "bad-request", "GET")
    assert zoo.http.get("/act").headers["allow"] == "POST"
    assert_error(zoo.http.post("/models"), 405, "bad-request")
    assert_error(zoo.http.post("/predict"), 404, "not-found", "/docs")
