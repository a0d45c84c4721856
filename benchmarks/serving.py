"""POST /act against FastAPI with ONNX Runtime, and Ray Serve with RLlib: python -m benchmarks.serving

Needs wrk. Each server is one process with its defaults, but for one with two workers and one that records.
They take turns, so that a busy moment hits all alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import msgpack
import numpy as np

import rlexport
from benchmarks import models, peers
from rlexport.formats.codecs import encode_json, encode_msgpack
from tests.server.zoo import metric
from tests.servers import eventually, free_port, serving

OURS, FASTAPI, ASYNC, RAY = "rlexport", "FastAPI + ONNX Runtime", "the same, async def", "Ray Serve + RLlib"
TWO, RECORDING = "rlexport, two workers", "rlexport, recording"
TARGETS = {ASYNC: 8, RAY: 50}
MOST_RECORDING_COST = 0.25
WRK_SCRIPT = """
wrk.method, wrk.headers["Content-Type"] = "POST", os.getenv("CONTENT_TYPE")
wrk.body = io.open(os.getenv("BODY_FILE"), "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99), errors)
end
"""


class Call(NamedTuple):
    url: str
    body: bytes
    content_type: str

    def action(self):
        response = httpx.post(
            self.url,
            content=self.body,
            headers={"content-type": self.content_type},
            timeout=60,
            trust_env=False,
        )
        decode = msgpack.unpackb if "msgpack" in self.content_type else json.loads
        return decode(response.raise_for_status().content)["action"]


@contextmanager
def peer(kind, folder):
    port = free_port()
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.peers", kind, str(port), folder]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def ready():
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return peers.READY in text

        try:
            eventually(ready, 400)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def calls_for(name, artifact, urls):
    """The same step in each server's own form. The LSTM's is the second of an episode."""
    policy = rlexport.load(artifact)
    observation = (
        np.random.default_rng(0).uniform(-0.2, 0.2, policy.observation_space.shape).astype(np.float32)
    )
    bodies = {who: {"observation": observation} for who in urls}
    bodies[OURS]["model"] = name
    bodies[TWO] = bodies[RECORDING] = bodies[OURS]
    if policy.stateful:
        episode = policy.episode()
        episode.act(observation)
        bodies[OURS]["state"] = episode.state
        names = [tensor.name for tensor in policy._runner.spec.state]
        state = dict(zip(names, policy._runner.states.decode(episode.state).arrays, strict=True))
        bodies[FASTAPI]["state"] = bodies[ASYNC]["state"] = state
        if RAY in urls:
            bodies[RAY]["state"] = {key[-1]: part for key, part in state.items()}
    encode, kind = (encode_msgpack, "msgpack") if name == "cnn" else (encode_json, "json")
    return {
        who: Call(
            f"{url}/{'act' if who in (OURS, TWO, RECORDING) else name}",
            encode(bodies[who]),
            f"application/{kind}",
        )
        for who, url in urls.items()
        if who != ASYNC or name != "cnn"
    }


def answers(call):
    with suppress(httpx.ConnectError):
        return [call.action()]


def wrk(call, connections, seconds):
    """Requests a second, then the median and the 99th percentile of the latency in microseconds."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "body").write_bytes(call.body)
        Path(scratch, "post.lua").write_text(WRK_SCRIPT)
        output = subprocess.check_output(
            ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", "post.lua", call.url],
            cwd=scratch,
            env={**os.environ, "BODY_FILE": "body", "CONTENT_TYPE": call.content_type},
        )
    rate, median, p99, errors = map(float, output.split()[-4:])
    assert not errors, output.decode()
    call.action()  # Waits out the server's backlog, which would slow the next one.
    return rate, median, p99


def compare(name, calls, rounds):
    actions = {who: eventually(lambda call=call: answers(call))[0] for who, call in calls.items()}
    assert len(set(actions.values())) == 1, actions
    turns = [
        {who: (*wrk(call, 64, 2)[::2], wrk(call, 1, 1)[1]) for who, call in calls.items()}
        for _ in range(rounds)
    ]
    for who in calls:
        rate, p99, latency = map(statistics.median, zip(*(turn[who] for turn in turns), strict=True))
        ratio = statistics.median(turn[OURS][0] / turn[who][0] for turn in turns)
        target = TARGETS.get(who) if name == "mlp" else None
        verdict = f"{target}, {'met' if ratio >= target else 'missed'}" if target else ""
        if who == RECORDING and name == "mlp":
            cost = 1 - 1 / ratio
            verdict = f"costs {cost:.0%}, {'met' if cost < MOST_RECORDING_COST else 'missed'}"
        print(
            f"| {name} | {who} | {rate:,.0f} | {ratio:.1f} | {verdict} | {p99 / 1000:,.1f} | {latency:,.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-ray", action="store_true", help="Leave Ray Serve out.")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: apt-get install wrk, or brew install wrk.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        artifacts = {name: models.artifact(name, folder) for name in options.models}
        plain = stack.enter_context(peer("fastapi", folder))
        urls = {OURS: stack.enter_context(serving(folder, "--device", "cpu")).url}
        urls[TWO] = stack.enter_context(serving(folder, "--device", "cpu", "--workers", 2)).url
        steps = stack.enter_context(tempfile.TemporaryDirectory())
        recording = stack.enter_context(serving(folder, "--device", "cpu", "--record", steps))
        urls[RECORDING] = recording.url
        urls |= {FASTAPI: plain, ASYNC: f"{plain}/async"}
        if not options.no_ray:
            urls[RAY] = stack.enter_context(peer("ray", folder))
        print(
            "| model | server | requests/s, 64 connections | rlexport's ratio | target "
            "| p99 ms | median µs, 1 connection |"
        )
        print("|" + " --- |" * 7)
        for name, artifact in artifacts.items():
            compare(name, calls_for(name, artifact, urls), options.rounds)
        text = recording.http.get("/metrics").text
        for name in ("written", "dropped"):
            print(f"Recorded steps {name}: {metric(text, 'recorded_steps_total', outcome=name):,.0f}")


if __name__ == "__main__":
    main()
