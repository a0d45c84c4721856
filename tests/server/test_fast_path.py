"""The fast path answers as the app does. A query string, which /act ignores, sends a request to the app."""

import asyncio
import gzip
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

import rlexport
from rlexport.formats.spaces.sampling import sample
from rlexport.server.app import create_app
from rlexport.server.http.fast_path import FastPath, Head
from rlexport.server.options import ServerOptions
from tests.server.raw import connect, read_reply, request
from tests.server.test_batching import intercept
from tests.server.zoo import POLE, ZOO, metric, plain
from tests.servers import publish, serving

MODELS = ["cartpole", "lstm", "dict", "nested", "dqn"]
KEY = b"Authorization: Bearer k"
FIELDS = [
    {"explore": True, "seed": 3}, {"explore": True, "seed": 4.0, "include": ["logp", "value"]}, {"seed": -1},
    {"include": ["dist_inputs", "state"]}, {"include": ["value"]}, {"include": ["nothing"]}, {"state": None},
    {"state": "AAAA"}, {"reward": None}, {"reward": "1"}, {"rewards": [1]}, {"version": "9"}, {"policy": "x"},
    {"model": None}, {"model": "typo"}, {"model": "x" * 2000}, {"obs": 1}, {"observation": [1, 2]}, {"rewrad": 1},
    {"observation": [3e38, -3e38, 3e38, 3e38]}, {"observation": [True, 0, 1, 2**70]}, {"observation": ["1", 0, 0, 0]},
    {"observation": [0, None, 0, 0]}, {"observations": [POLE]},
]  # fmt: skip
HEADERS = [
    b"Host: evil.example", b"Host: localhost:80", b"Origin: https://friend.example", b"Origin: https://evil.example",
    b"Sec-Fetch-Site: cross-site", b"X-API-Key: wrong", b"X-API-Key: k \t", b"Expect: 100-continue",
    b"Content-Encoding: identity", b"Content-Encoding: br", b"Content-Type: text/plain", b"Connection: keep-alive",
    b"X-Long: " + b"a" * 5000,
]  # fmt: skip


@pytest.fixture(scope="module")
def server(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        publish(converted(ZOO[name]), folder / name)
    flags = ["--api-key", "k", "--allow-host", "a", "--cors-origin", "https://friend.example", "--poll", 0]
    with serving(folder, "--device", "cpu", *flags) as server:
        server.steps = {name: good_steps(name, rlexport.load(folder / name)) for name in MODELS}
        yield server
        assert "Traceback" not in server.log()


def good_steps(name, policy):
    episode, rng, steps = policy.episode(), np.random.default_rng(0), []
    for _ in range(4):
        observation = sample(policy._runner.spec.observation_space, rng)
        state = {"state": episode.state, "reward": 0.5} if policy.stateful else {}
        steps.append(plain({"model": name, "observation": observation, **state}))
        episode.act(observation, 0.5)
    return steps


def draw_request(rng, steps):
    fields = rng.choice(steps[rng.choice(MODELS)]) | (rng.choice(FIELDS) if rng.random() < 0.6 else {})
    headers = [KEY] if rng.random() < 0.95 else []
    headers += rng.sample(HEADERS, 1) if rng.random() < 0.2 else []
    body, form = json.dumps(fields).encode(), rng.random()
    if form < 0.2 and str(2**70) not in body.decode():
        body, headers = msgpack.packb(fields), [*headers, b"content-type: application/msgpack"]
    elif form < 0.25:
        body, headers = gzip.compress(body), [*headers, b"Content-Encoding: gzip"]
    elif form < 0.35:
        body = rng.choice([body[:-2], b"\xef\xbb\xbf" + body, b"", body + b"\r\n\r\n"])
    return request(body, *headers)


def to_the_app(data):
    return data.replace(b"POST /act ", b"POST /act? ", 1)


def exchange(server, requests, rng):
    """Send all without waiting, cut at random bytes, and return the replies."""
    data = b"".join(requests)
    cuts = [0, *sorted(rng.sample(range(len(data)), len(requests))), len(data)]
    with connect(server) as client, client.makefile("rb") as reader:
        for start, end in itertools.pairwise(cuts):
            client.sendall(data[start:end])
            time.sleep(rng.choice([0, 0.002]))
        return [read_reply(reader) for _ in requests]


def assert_alike(found, expected):
    """A row's last digits depend on the size of its batch, and so does the text of a state."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            if key == "state":
                assert found[key][:28] == expected[key][:28]
            else:
                assert_alike(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-5) if type(expected) is float else expected)


def parsed(head, body):
    lines = [line for line in head.decode().splitlines() if not line.startswith("content-length")]
    return [lines, msgpack.unpackb(body) if b"msgpack" in head else json.loads(body)]


def counts(server):
    text = server.http.get("/metrics", headers={"x-api-key": "k"}).text
    labels = [{"model": name, "status": status} for name in ["", *MODELS] for status in ("200", "401", "422")]
    return np.array([metric(text, "requests_total", route="/act", **item) for item in labels])


def test_one_client_gets_the_same_bytes_and_counts_on_both_paths(server):
    rng = random.Random(0)
    batches = [[draw_request(rng, server.steps) for _ in range(12)] for _ in range(25)]
    start = counts(server)
    fast = [reply for batch in batches for reply in exchange(server, batch, rng)]
    middle = counts(server)
    assert fast == [
        reply for batch in batches for reply in exchange(server, list(map(to_the_app, batch)), rng)
    ]
    assert (middle - start).tolist() == (counts(server) - middle).tolist()
    assert {head[9:12] for head, _ in fast} == {b"200", b"400", b"401", b"403", b"404", b"422"}


def test_neighbours_in_a_batch_change_nothing(server):
    rng = random.Random(1)
    batches = [[draw_request(rng, server.steps) for _ in range(12)] for _ in range(32)]
    with ThreadPoolExecutor(32) as pool:
        fast = list(pool.map(lambda batch: exchange(server, batch, random.Random(0)), batches))
    for batch, replies in zip(batches, fast, strict=True):
        for found, expected in zip(replies, exchange(server, list(map(to_the_app, batch)), rng), strict=True):
            assert_alike(parsed(*found), parsed(*expected))


def test_damaged_heads_get_the_same_reply_on_both_paths(server):
    rng = random.Random(2)
    whole = request(server.steps["cartpole"][0], b"Host: localhost", KEY, b"Accept: */*")
    pieces = [
        b"",
        b"\r",
        b"\n",
        b"\r\n",
        b" ",
        b"\t",
        b":",
        b"\0",
        b"\xff",
        b"0",
        b"+",
        b"\r\nContent-Length: 1",
    ]
    pieces += [
        b"\r\nTransfer-Encoding: chunked",
        b"\r\nConnection: close",
        b"\r\nUpgrade: h2c\r\nConnection: upgrade",
    ]
    for _ in range(300):
        at = rng.randrange(len(b"POST /act "), whole.index(b"{"))
        damaged = whole[:at] + rng.choice(pieces) + whole[at + rng.randrange(2) :]
        replies = []
        for data in (damaged, to_the_app(damaged)):
            with connect(server) as client, client.makefile("rb") as reader:
                client.sendall(data + b" " * 9999)  # A length may have grown.
                replies.append(read_reply(reader))
        assert replies[0] == replies[1], damaged


def test_one_turns_steps_are_one_batch_and_faults_stay_with_their_own(cartpole):
    def overflowing(run, graph, inputs):
        action, logits = run(graph, inputs)
        logits[inputs[0][:, 0] == 8] = np.nan
        return action, logits

    app, heard = create_app(ServerOptions((cartpole.path,))), {}
    intercept(app, cartpole.path.name, overflowing)

    async def turn(observations):
        fast_path = FastPath(app.service)
        for at, observation in enumerate(observations):
            caller = SimpleNamespace(
                scope={}, started=0, leave_to_app=lambda at=at: heard.update({at: "app"})
            )
            caller.answer = lambda status, _, body, __, at=at: heard.update({at: (status, json.loads(body))})
            body = json.dumps({"obs": observation}).encode()
            assert fast_path.take(caller, body, Head(len(body), False, None))
        while len(heard) < len(observations):
            await asyncio.sleep(0)

    asyncio.run(turn([POLE] * 5 + [[1], [8, 0, 0, 0], POLE]))
    assert (heard.pop(5), heard.pop(6)[1]["code"]) == ("app", "not-finite")
    assert (
        list(heard.values())
        == [(200, {"action": rlexport.load(cartpole).act(POLE), "version": cartpole.id})] * 6
    )
    text = app.service.render_metrics().decode()
    assert (metric(text, "batch_size_sum"), metric(text, "batch_size_count")) == (7, 1)
