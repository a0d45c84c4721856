"""Timing a call that is too short to time alone."""

import time


def seconds_per_call(call, clock):
    """The mean over a fifth of a second. The clock is read only between growing runs of calls."""
    start, end, calls = clock(), time.perf_counter() + 0.2, 0
    while time.perf_counter() < end:
        for _ in range(count := calls // 4 + 1):
            call()
        calls += count
    return (clock() - start) / calls
