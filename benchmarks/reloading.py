"""A server on the torch engine, under load while its models are replaced: python -m benchmarks.reloading

Every reply's logits are compared with ONNX Runtime's on the CPU, and /healthz is timed throughout. The server
gets an empty PATH, as it has no C compiler in the container image.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.traffic import CASES, Series, http_client, socket_client
from tests.servers import serving

RELOADS = 3
SECONDS_FOR_EACH_VERSION = 2
RELOAD_DEADLINE = 30


async def time_health(http, times):
    while True:
        start = time.perf_counter()
        (await http.get("/healthz")).raise_for_status()
        times.append(time.perf_counter() - start)
        await asyncio.sleep(0.01)


async def reload(http, series):
    """Publish a new version, and wait until it answers."""
    await asyncio.to_thread(series.swap)
    async with asyncio.timeout(RELOAD_DEADLINE):
        while (await http.get(f"/models/{series.name}")).json()["version"] != str(series.newest):
            await asyncio.sleep(0.1)


async def load(server, mlp, lstm):
    counts, health_times = Counter(), []
    async with (
        httpx.AsyncClient(base_url=server.url, timeout=30, trust_env=False) as http,
        asyncio.TaskGroup() as group,  # A lost connection raises, and so fails the run.
    ):
        jobs = [http_client(server, mlp, counts) for _ in range(40)]
        jobs += [http_client(server, lstm, counts) for _ in range(20)]
        jobs += [socket_client(server, lstm, counts) for _ in range(4)]
        tasks = [group.create_task(job) for job in [*jobs, time_health(http, health_times)]]
        await asyncio.sleep(SECONDS_FOR_EACH_VERSION)
        for _ in range(RELOADS):
            await asyncio.gather(reload(http, mlp), reload(http, lstm))
            await asyncio.sleep(SECONDS_FOR_EACH_VERSION)
        for task in tasks:
            task.cancel()
    return counts, health_times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        mlp, lstm = (Series(name, Path(scratch)) for name in CASES)
        flags = ["--engine", "torch", "--device", options.device, "--poll", 0.2]
        with serving(
            Path(scratch, "models"), *flags, env={"PATH": "", "TORCH_DISABLE_NATIVE_JIT": "1"}
        ) as server:
            start = time.perf_counter()
            counts, health_times = asyncio.run(load(server, mlp, lstm))
            results = {
                "device": server.http.get("/models/mlp").json()["device"],
                "seconds": time.perf_counter() - start,
                "reloads": RELOADS * len(CASES),
                "replies": dict(counts),
                "slowest_healthz_ms": max(health_times) * 1000,
                "complaints": [line for line in server.log().splitlines() if " INFO " not in line],
            }
    print(json.dumps(results, indent=1))
    if options.json:
        options.json.write_text(json.dumps(results))
    if results["complaints"] or {outcome.rpartition(": ")[2] for outcome in counts} != {"right"}:
        sys.exit("A request failed, or the server logged a fault.")


if __name__ == "__main__":
    main()
