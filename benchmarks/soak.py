"""Ten minutes of good and bad requests on 640 connections, with swaps and stray folders: python -m benchmarks.soak"""

import argparse
import asyncio
import itertools
import os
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

from benchmarks.costly_clients import CLIENTS
from benchmarks.traffic import CASES, Series, head, http_client, post, socket_client
from tests.server import raw
from tests.server.test_connections import STALLS
from tests.servers import publish, serving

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


def flood(server, websocket, data):
    with raw.flooding(raw.connect(server, websocket=websocket), data):
        time.sleep(2)


def stall(server, websocket, first, repeated, pause):
    client = raw.connect(server, websocket=websocket)
    client.sendall(first)
    return raw.is_cut_off(client, repeated, pause, 180)  # Under load, the socket's buffers take long to fill.


async def costly_client(server, counts):
    for websocket, data in itertools.cycle([(websocket, make()) for websocket, make in CLIENTS.values()]):
        await asyncio.to_thread(flood, server, websocket, data)
        counts["bad: floods of 2 s"] += 1


async def stalling_client(server, counts):
    for name in itertools.cycle(STALLS):
        is_cut_off = await asyncio.to_thread(stall, server, *STALLS[name])
        counts["bad: stalled until cut off" if is_cut_off else f"bad: FAILED: {name} stayed"] += 1


async def untidy_folders(series, counts):
    """Hang one model's folder for good. Then put strays and wrong pins in and out."""
    models, artifact = series.folder.parent, series.variants[0]
    publish(artifact, models / "hung" / "1")
    os.mkfifo(models / "hung" / "pin")
    for name in itertools.cycle(
        ["11", "v2", "no\xa0break/1", os.fsdecode(b"caf\xe9/1"), f"{series.name}/9 (copy)"]
    ):
        publish(artifact, models / name)
        (series.folder / "pin").write_text("none")
        await asyncio.sleep(3)
        (series.folder / "pin").unlink()
        shutil.rmtree(models / name.removesuffix("/1"))
        await asyncio.sleep(12)
        counts["stray folders and wrong pins"] += 1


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
        jobs += [costly_client(server, counts), stalling_client(server, counts), untidy_folders(mlp, counts)]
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
        flags = ["--workers", options.workers, "--device", "cpu", "--timeout", 10]
        with serving(Path(scratch, "models"), *flags) as server:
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
