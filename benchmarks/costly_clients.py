"""What one client can cost the others: python -m benchmarks.costly_clients

Each kind floods a new server with default limits for three seconds, while /healthz is asked again and again.
"""

import gzip
import sys
import tempfile
import time
from pathlib import Path

import msgpack
import numpy as np
import psutil

from rlexport.formats.codecs import encode_json, encode_msgpack
from tests.cases import CARTPOLE, Case
from tests.server import raw
from tests.servers import serving

MODELS = {"mlp": CARTPOLE, "atari": "2.61.0-ppo-torch-old-stack-atari", "dict": "2.61.0-ppo-torch-dict-obs"}
TARGET_MS = 250
FULL = 8 * 2**20 - 200
MSGPACK, GZIP = b"Content-Type: application/msgpack", b"Content-Encoding: gzip"


def filled(item, model=b"mlp", key=b"observation"):
    """A JSON body of the largest size, whose observation is a list of this item."""
    return b'{"model":"%b","%b":[%b0]}' % (model, key, (item + b",") * (FULL // (len(item) + 1)))


def packed(item):
    count = FULL // len(item)
    start = msgpack.packb({"model": "mlp", "observation": []})[:-1]
    return start + b"\xdd" + count.to_bytes(4, "big") + item * count


def images():
    frames = np.random.default_rng(0).integers(0, 256, (256, 42, 42, 4))
    return encode_json({"model": "atari", "observations": frames, "states": [None] * len(frames)})


def tensor():
    data = filled(b"0")[29:-1]
    return b'{"inputs":[{"name":"observation","datatype":"FP32","shape":[1,4],"data":%b}]}' % data


def fields(**values):
    return raw.request(encode_msgpack({"model": "mlp", **values}), MSGPACK)


def message(body):
    return b"\x81\xff" + len(body).to_bytes(8, "big") + bytes(4) + body


STEP = {"model": "mlp", "obs": [0, 0, 0, 0]}
# Whether it is a WebSocket, and a function that makes what it repeats.
CLIENTS = {
    "valid JSON images": (False, lambda: raw.request(images())),
    "gzip of empty lists": (False, lambda: raw.request(gzip.compress(filled(b"[]")), GZIP)),
    "JSON lists of one number": (False, lambda: raw.request(filled(b"[0]"))),
    "JSON numbers": (False, lambda: raw.request(filled(b"1e1"))),
    "JSON objects": (False, lambda: raw.request(filled(b'{"a":0}', b"dict", b"observations"))),
    "JSON brackets": (False, lambda: raw.request(filled(b"[" * 30 + b"0" + b"]" * 30))),
    "JSON keys": (False, lambda: raw.request(dict.fromkeys(map(hex, range(250_000)), 0))),
    "a long state": (False, lambda: raw.request({**STEP, "state": "A" * FULL})),
    "msgpack lists": (False, lambda: raw.request(packed(b"\x90"), MSGPACK)),
    "msgpack numbers": (False, lambda: raw.request(packed(b"\xff"), MSGPACK)),
    "msgpack texts": (False, lambda: raw.request(packed(b"\xa2ab"), MSGPACK)),
    "an array of 22 axes": (False, lambda: fields(observation=[np.zeros((2,) * 22, bool), 0])),
    "an array of NaN": (False, lambda: fields(observations=np.full((1024, 4000), np.nan, np.float16))),
    "a /v2 tensor": (False, lambda: raw.request(tensor(), line=b"POST /v2/models/mlp/infer HTTP/1.1")),
    "pipelined steps": (False, lambda: raw.request(STEP) * 2000),
    "unknown models": (False, lambda: raw.request({"model": "x", "obs": 0}) * 2000),
    "one-byte chunks": (False, lambda: raw.CHUNKED + b"1\r\n\n\r\n" * 10**6 + b"0\r\n\r\n"),
    "WebSocket errors": (True, lambda: raw.frame({"obs": 1}) * 5000),
    "WebSocket pings": (True, lambda: raw.frame(b"", raw.PING) * 5000),
    "WebSocket lists": (True, lambda: message(filled(b"[]"))),
}


def measure(folder, websocket, data):
    """The slowest /healthz in milliseconds, and the megabytes by which the server's memory grew."""
    with serving(folder, "--device", "cpu") as server:
        process, slowest = psutil.Process(server.process.pid), 0.0
        before = most = process.memory_info().rss
        with raw.flooding(raw.connect(server, websocket=websocket), data):
            end = time.perf_counter() + 3
            while (start := time.perf_counter()) < end:
                server.http.get("/healthz").raise_for_status()
                slowest, most = (
                    max(slowest, time.perf_counter() - start),
                    max(most, process.memory_info().rss),
                )
                time.sleep(0.005)
        assert "Traceback" not in server.log(), server.log()
    return slowest * 1000, (most - before) / 1e6


def main():
    print("| client | slowest /healthz, ms | memory grew, MB |\n| --- | --- | --- |")
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, case in MODELS.items():
            Case(case).convert(Path(folder, name))
        for name in sys.argv[1:] or CLIENTS:
            websocket, make = CLIENTS[name]
            milliseconds, megabytes = measure(folder, websocket, make())
            worst = max(worst, milliseconds)
            print(f"| {name} | {milliseconds:.0f} | {megabytes:.0f} |", flush=True)
    print(f"The target of {TARGET_MS} ms is {'met' if worst <= TARGET_MS else 'missed'}.")


if __name__ == "__main__":
    main()
