"""Prometheus metrics. Requests only add to plain numbers, which a scrape turns into samples."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest

from rlexport.server.reports import Series

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_VERSIONS = 64  # Of each model. Requests of those that answered least recently are no longer reported.
_FAMILIES = {
    "requests": ("counter", "Requests and WebSocket messages answered."),
    "request_seconds": ("histogram", "Time from a request's headers to its reply."),
    "batch_size": ("histogram", "Observations in each run of the network."),
    "observations_out_of_bounds": ("counter", "Observations with a value outside its Box's bounds."),
    "queue_depth": ("gauge", "Observations that are waiting or running."),
    "reloads": ("counter", "Versions swapped in, and artifacts that failed to load."),
    "space_changes": ("counter", "New versions whose spaces differ from the serving one's."),
    "recorded_steps": ("counter", "Steps that were written to the recording, or dropped."),
    "model_workers": ("gauge", "Workers on which this version is the model's default."),
}

Names = tuple[str, str]  # A model and a version.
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
    def __init__(self) -> None:
        self._requests: dict[tuple[str, Names, int], _Histogram] = {}
        self._count = 0
        self._answered: dict[Names, int] = {}  # The count at each one's last request.
        self._policies: dict[tuple[str, str], PolicyMetrics] = {}
        self.reloads: Counter[tuple[str, str]] = Counter()
        self.space_changes: Counter[str] = Counter()
        self.recorded: dict[str, int] = {}  # By outcome.

    def for_policy(self, model: str, policy: str) -> PolicyMetrics:
        return self._policies.setdefault((model, policy), PolicyMetrics())

    def count_request(self, route: str, names: Names, status: int, seconds: float) -> None:
        """Count a request.

        The labels must come from the server's own short lists, never from a request.
        """
        histogram = self._requests.get((route, names, status))
        if histogram is None:
            histogram = self._requests[route, names, status] = _Histogram(_SECONDS)
            self._forget_versions(names[0])
        histogram.observe(seconds)
        self._answered[names] = self._count = self._count + 1

    def _forget_versions(self, model: str) -> None:
        """Keep the series few, however many versions come and go."""
        versions = sorted(
            (names for names in self._answered if names[0] == model), key=self._answered.__getitem__
        )
        for names in versions[:-_VERSIONS]:
            del self._answered[names]
            self._requests = {key: item for key, item in self._requests.items() if key[1] != names}

    def counts(self, versions: dict[str, str]) -> dict[Series, float]:
        return _by_series(self._counts(versions))

    def gauges(self, versions: dict[str, str]) -> dict[Series, float]:
        return _by_series(self._gauges(versions))

    def _counts(self, versions: dict[str, str]) -> Iterator[Sample]:
        for (route, (model, version), status), latency in list(self._requests.items()):
            labels = {"route": route, "model": model, "version": version}
            samples = list(latency.samples("request_seconds", labels))
            yield "requests", "_total", {**labels, "status": str(status)}, samples[-2][3]
            yield from samples
        for (model, policy), counts in list(self._policies.items()):
            labels = {"model": model, "policy": policy}
            yield from counts.batches.samples("batch_size", labels)
            yield "observations_out_of_bounds", "_total", labels, counts.outside
        for model in {*versions, *(model for model, _ in list(self.reloads))}:
            for outcome in ("loaded", "failed"):
                yield "reloads", "_total", {"model": model, "outcome": outcome}, self.reloads[model, outcome]
            yield "space_changes", "_total", {"model": model}, self.space_changes[model]
        for outcome, count in self.recorded.items():
            yield "recorded_steps", "_total", {"outcome": outcome}, count

    def _gauges(self, versions: dict[str, str]) -> Iterator[Sample]:
        for (model, policy), counts in list(self._policies.items()):
            yield "queue_depth", "", {"model": model, "policy": policy}, counts.queued
        for model, version in versions.items():
            yield "model_workers", "", {"model": model, "version": version}, 1


def _by_series(samples: Iterable[Sample]) -> dict[Series, float]:
    totals: dict[Series, float] = {}
    for family, suffix, labels, value in samples:
        series = family, suffix, tuple(labels.items())
        totals[series] = totals.get(series, 0) + value
    return totals


def render(totals: dict[Series, float]) -> bytes:
    families = {name: Metric(f"rlexport_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()}
    for (family, suffix, pairs), value in totals.items():
        families[family].add_sample(f"rlexport_{family}{suffix}", dict(pairs), value)
    return generate_latest(_Collected(list(families.values())))


class _Collected(CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
