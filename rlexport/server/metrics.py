"""Prometheus metrics. Requests only add to plain numbers; workers pool theirs through files."""

import os
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Metric, generate_latest

POOL_SECONDS = 0.5
# A worker that has pooled nothing for this long is dead: its counts stand, and its gauges don't.
_STALE_SECONDS = 5
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_FAMILIES = {
    "requests": ("counter", "Requests and WebSocket messages answered."),
    "request_seconds": ("histogram", "Time from a request's headers to its reply."),
    "batch_size": ("histogram", "Observations in each run of the network."),
    "observations_out_of_bounds": ("counter", "Observations with a value outside its Box's bounds."),
    "queue_depth": ("gauge", "Observations that are waiting or running."),
    "reloads": ("counter", "Versions swapped in, and artifacts that failed to load."),
    "model_workers": ("gauge", "Workers on which this version is the model's default."),
}

# The family, the sample's suffix, the labels, and the value.
Sample = tuple[str, str, dict[str, str], float]


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def samples(self, family: str, labels: dict[str, str]) -> Iterator[Sample]:
        totals = list(accumulate(self._counts))
        for bound, total in zip([*map(float, self._bounds), "+Inf"], totals, strict=True):
            yield family, "_bucket", {**labels, "le": str(bound)}, total
        yield family, "_count", labels, totals[-1]
        yield family, "_sum", labels, self._sum


class PolicyMetrics:
    def __init__(self) -> None:
        self.queued = 0
        self.outside = 0
        self.batches = _Histogram(_ROWS)

    def count_batch(self, rows: int, outside: int) -> None:
        self.batches.observe(rows)
        self.outside += outside


class Metrics:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file = f"{os.getpid()}-{time.time_ns()}"
        self._requests: dict[tuple[str, str, int], _Histogram] = {}
        self._policies: dict[tuple[str, str], PolicyMetrics] = {}
        self.reloads: Counter[tuple[str, str]] = Counter()

    def for_policy(self, model: str, policy: str) -> PolicyMetrics:
        return self._policies.setdefault((model, policy), PolicyMetrics())

    def count_request(self, route: str, model: str, status: int, seconds: float) -> None:
        """Count a request.

        The labels must come from the server's own short lists, never from a request.
        """
        key = route, model, status
        if key not in self._requests:
            self._requests[key] = _Histogram(_SECONDS)
        self._requests[key].observe(seconds)

    def pool(self, versions: dict[str, str]) -> None:
        """Show this worker's numbers to the others."""
        if self._folder:
            # On Windows, while another worker reads it. The next turn makes up for it.
            with suppress(OSError):
                draft = self._folder / f"{self._file}.draft"
                draft.write_bytes(msgspec.msgpack.encode(list(self._samples(versions))))
                draft.replace(draft.with_suffix(".metrics"))

    def render(self, versions: dict[str, str]) -> bytes:
        # Pooled first, so that no other worker's later answer has smaller counts than this one.
        self.pool(versions)
        totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
        for family, suffix, labels, value in [*self._samples(versions), *self._others()]:
            key = family, suffix, tuple(labels.items())
            totals[key] = totals.get(key, 0) + value
        families = {name: Metric(f"rlexport_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()}
        for (family, suffix, pairs), value in totals.items():
            families[family].add_sample(f"rlexport_{family}{suffix}", dict(pairs), value)
        return generate_latest(_Collected(list(families.values())))

    def _samples(self, versions: dict[str, str]) -> Iterator[Sample]:
        for (route, model, status), latency in list(self._requests.items()):
            labels = {"route": route, "model": model}
            samples = list(latency.samples("request_seconds", labels))
            yield "requests", "_total", {**labels, "status": str(status)}, samples[-2][3]
            yield from samples
        for (model, policy), counts in list(self._policies.items()):
            labels = {"model": model, "policy": policy}
            yield from counts.batches.samples("batch_size", labels)
            yield "observations_out_of_bounds", "_total", labels, counts.outside
            yield "queue_depth", "", labels, counts.queued
        for model in {*versions, *(model for model, _ in list(self.reloads))}:
            for outcome in ("loaded", "failed"):
                yield "reloads", "_total", {"model": model, "outcome": outcome}, self.reloads[model, outcome]
        for model, version in versions.items():
            yield "model_workers", "", {"model": model, "version": version}, 1

    def _others(self) -> Iterator[Sample]:
        for path in self._folder.glob("*.metrics") if self._folder else ():
            if path.stem != self._file:
                alive = time.time() - path.stat().st_mtime < _STALE_SECONDS
                samples = msgspec.msgpack.decode(path.read_bytes(), type=list[Sample])
                yield from (item for item in samples if alive or _FAMILIES[item[0]][0] != "gauge")


class _Collected(CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
