"""Timing a new Python process, and measuring its memory."""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def run_once(*arguments: object) -> Cost:
    """Peak resident memory comes from wait4, so this needs a Unix."""
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-W", "ignore", *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {arguments}")
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def medians(commands: dict[str, list[object]], rounds: int) -> dict[str, Cost]:
    """Take turns, after one round that warms the disk cache, so that a busy moment hits all alike."""
    runs = [{name: run_once(*command) for name, command in commands.items()} for _ in range(rounds + 1)][1:]
    return {
        name: Cost(*map(statistics.median, zip(*(run[name] for run in runs), strict=True)))
        for name in commands
    }
