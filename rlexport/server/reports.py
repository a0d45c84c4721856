"""What workers tell their supervisor: their metrics, and what they serve.

It goes through pipes and stays in the supervisor's memory, so a full or cleaned disk can't lose it.
"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlexport.errors import Error
from rlexport.formats.folders import Pin

# The family, the sample's suffix, and its labels.
Series = tuple[str, str, tuple[tuple[str, str], ...]]


@dataclass(frozen=True)
class Serving:
    """What a new worker must know to serve as the others do, where the disk alone no longer shows it."""

    versions: dict[str, Pin] = field(default_factory=dict)  # The current ones, by the model's folder.
    layouts: dict[str, set[str]] = field(default_factory=dict)  # By PATH.
    is_live: bool = False  # Whether a worker still serves this.


class Report(NamedTuple):
    counts: dict[Series, float]  # They stand after the worker has ended.
    gauges: dict[Series, float]
    serving: Serving


class Reporter:
    """A worker's end."""

    def __init__(self, pipe: Any, before: Serving | None) -> None:
        self._pipe, self.before = pipe, before
        self._lock = threading.Lock()

    def send(self, make: Callable[[], Report], wants_totals: bool) -> dict[Series, float]:
        """Send a report, which is made in turn so that an older one never follows a newer one."""
        try:
            with self._lock:
                self._pipe.send((make(), wants_totals))
                return self._pipe.recv() if wants_totals else {}
        except (EOFError, OSError):
            raise Error("busy", "The server is shutting down.") from None


class Collector:
    """The supervisor's end. Every worker's scrape gets its totals, so no later one has smaller counts."""

    def __init__(self, serving: Serving | None) -> None:
        self._reports: dict[Any, Report] = {}  # By pipe.
        self._ended: Counter[Series] = Counter()
        self._serving = serving
        self._lock = threading.Lock()

    @property
    def serving(self) -> Serving | None:
        with self._lock:
            return self._serving and replace(self._serving, is_live=bool(self._reports))

    def listen(self, pipe: Any) -> None:
        threading.Thread(target=self._collect, args=(pipe,), name="rlexport-reports", daemon=True).start()

    def _collect(self, pipe: Any) -> None:
        with pipe, suppress(EOFError, OSError):
            while True:
                report, wants_totals = pipe.recv()
                with self._lock:
                    self._reports[pipe], self._serving = report, report.serving
                if wants_totals:
                    pipe.send(self._totals())
        with self._lock:
            if last := self._reports.pop(pipe, None):
                self._ended.update(last.counts)

    def _totals(self) -> dict[Series, float]:
        with self._lock:
            totals = self._ended.copy()
            for report in self._reports.values():
                totals.update(report.counts)
                totals.update(report.gauges)
        return dict(totals)
