"""Ten minutes of good and bad requests on 640 connections, with hot swaps: python -m benchmarks.soak

Every valid request's logits are compared with those that `rlexport.load` gives for the version that answered.
"""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from websockets.asyncio.client import connect

import rlexport
from rlexport.formats.codecs import encode_json
from rlexport.formats.samples import sample
from tests.cases import CARTPOLE, Case
from tests.servers import publish, retrained, serving

CASES = {"mlp": CARTPOLE, "lstm": "2.61.0-ppo-torch-lstm-prev-action-reward"}
VARIANTS, KEPT_ON_DISK, STEPS = 12, 10, 5
SWAP_SECONDS = 4
MAX_GROWTH = 1.05
BAD_BODIES = [
    (b'{"model": "mlp", "observation": [1, 2', 400),
    (b'{"model": "mlp", "observation": [0, 0, 0, NaN]}', 422),
    (b'{"model": "mlp", "observation": [0, 0]}', 422),
    (b'{"model": "mlp", "observation": ' + b"[" * 5000 + b"]" * 5000 + b"}", 413),
    (b'{"model": "mlp", "observations": [' + b"[0,0,0,0]," * 2000 + b"[0,0,0,0]]}", 413),
    (b'{"model": "lstm", "observation": [0, 0, 0, 0], "state": "AAAA"}', 422),
    (b'{"model": "nobody", "observation": [0, 0, 0, 0]}', 404),
]


class Series:
    """One model's versions. Version n holds variant n modulo their number."""

    def __init__(self, name, scratch):
        self.name, self.folder, self.newest = name, scratch / "models" / name, 0
        case = Case(CASES[name])
        self.variants = [retrained(case, seed, scratch / f"{name}-{seed}") for seed in range(VARIANTS)]
        policies = [rlexport.load(artifact) for artifact in self.variants]
        space, draws = policies[0]._runner.spec.observation_space, np.random.default_rng(0)
        self.observations = [sample(space, draws) for _ in range(STEPS)]
        episodes = [policy.episode() for policy in policies]
        self.logits = [[one.decide(obs, 1).dist_inputs for obs in self.observations] for one in episodes]
        publish(self.variants[0], self.folder / "0")

    def swap(self):
        self.newest += 1
        target, variant = self.folder / str(self.newest), self.variants[self.newest % VARIANTS]
        if self.newest % 7 == 0:  # A broken copy, made in the open.
            shutil.copytree(variant, target, ignore=shutil.ignore_patterns("act.onnx"))
        else:
            publish(variant, target)
        shutil.rmtree(self.folder / str(self.newest - KEPT_ON_DISK), ignore_errors=True)

    def request(self, step, **more):
        body = {"model": self.name, "observation": self.observations[step], "include": ["dist_inputs"]}
        return encode_json({**body, "reward": 1, **more})

    def verdict(self, reply, step):
        if "error" in reply:
            return "503" if reply["code"] == "busy" else f"FAILED: {reply['code']}"
        expected = self.logits[int(reply["version"]) % VARIANTS][step]
        return "right" if np.abs(expected - reply["dist_inputs"]).max() < 1e-4 else "FAILED: wrong logits"


def head(length):
    return b"POST /act HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % length


async def post(stream, body):
    """httpx would spend more time than the server does."""
    reader, writer = stream
    writer.write(head(len(body)) + body)
    lines = await reader.readuntil(b"\r\n\r\n")
    length = int(lines.partition(b"content-length: ")[2].partition(b"\r")[0])
    return int(lines[9:12]), json.loads(await reader.readexactly(length))


async def http_client(server, series, counts):
    stream = await asyncio.open_connection("127.0.0.1", server.port)
    while True:
        state = {"state": None} if series.name == "lstm" else {}
        for step in range(STEPS):
            _, reply = await post(stream, series.request(step, **state))
            counts[f"HTTP {series.name}: {series.verdict(reply, step)}"] += 1
            if "error" in reply:
                break
            state = {key: reply[key] for key in state}


async def socket_client(server, series, counts):
    async with connect(server.ws_url, open_timeout=60, proxy=None) as socket:
        for step in itertools.cycle(range(STEPS)):
            await socket.send(series.request(step, **({} if step else {"state": None})).decode())
            counts[f"WebSocket: {series.verdict(json.loads(await socket.recv()), step)}"] += 1


async def bad_client(server, counts):
    while True:
        stream = await asyncio.open_connection("127.0.0.1", server.port)
        for body, expected in random.sample(BAD_BODIES, 3):
            status, _ = await post(stream, body)
            counts["bad: refused" if status == expected else f"bad: FAILED: {status}, not {expected}"] += 1
        whole = b'{"model": "mlp", "observation": [0, 0, 0, 0]}'
        stream[1].write(random.choice([head(10**9), head(1000) + b"{", b"POST /a", head(len(whole)) + whole]))
        stalls = random.random() < 0.02
        if stalls:
            with suppress(ConnectionError):
                await asyncio.wait_for(stream[0].read(), 120)
        counts["bad: stalled until cut off" if stalls else "bad: vanished"] += 1
        stream[1].transport.abort()
        await asyncio.sleep(0.2)


async def swap_forever(models, counts):
    while True:
        await asyncio.sleep(SWAP_SECONDS)
        for series in models:
            await asyncio.to_thread(series.swap)
            counts["versions published"] += 1


async def soak(server, mlp, lstm, seconds):
    counts, memory, end = Counter(), [], time.monotonic() + seconds
    parent = psutil.Process(server.process.pid)
    async with asyncio.TaskGroup() as group:  # A lost connection raises, and so fails the run.
        jobs = [http_client(server, mlp, counts) for _ in range(540)]
        jobs += [http_client(server, lstm, counts) for _ in range(60)]
        jobs += [socket_client(server, lstm, counts) for _ in range(20)]
        jobs += [bad_client(server, counts) for _ in range(20)]
        tasks = [group.create_task(job) for job in [*jobs, swap_forever([mlp, lstm], counts)]]
        while time.monotonic() < end:
            await asyncio.sleep(1)
            memory.append(sum(item.memory_info().rss for item in [parent, *parent.children()]) / 1e6)
        for task in tasks:
            task.cancel()
    return counts, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        mlp, lstm = (Series(name, Path(scratch)) for name in CASES)
        with serving(Path(scratch, "models"), "--workers", options.workers, "--device", "cpu") as server:
            counts, memory = asyncio.run(soak(server, mlp, lstm, options.seconds))
            counts["FAILED: tracebacks in the log"] = server.log().count("Traceback")
            counts["FAILED: workers restarted"] = server.log().count("Starting another")
    for outcome, count in sorted((+counts).items()):
        print(f"{count:12,} {outcome}")
    tenths = [statistics.median(part) for part in np.array_split(memory, 10)]
    print("Resident MB in each tenth of the run:", *(f"{value:.0f}" for value in tenths))
    # The first tenths fill the caches.
    if any("FAILED" in outcome for outcome in +counts) or tenths[-1] > tenths[2] * MAX_GROWTH:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
