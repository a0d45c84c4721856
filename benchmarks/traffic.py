"""Models whose versions change, and clients that check every reply from a server of them.

A reply's logits are compared with those that `rlexport.load` gives for the version that answered.
"""

import asyncio
import itertools
import json
import shutil

import numpy as np
from websockets.asyncio.client import connect

import rlexport
from rlexport.formats.codecs import encode_json
from rlexport.formats.spaces.sampling import sample
from tests.cases import CARTPOLE, Case
from tests.servers import publish, retrained

CASES = {"mlp": CARTPOLE, "lstm": "2.61.0-ppo-torch-lstm-prev-action-reward"}
VARIANTS, KEPT_ON_DISK, STEPS = 12, 10, 5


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
