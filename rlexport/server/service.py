"""What every route shares."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from time import perf_counter

from starlette.types import Scope

from rlexport.errors import Error
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics, render
from rlexport.server.options import ServerOptions
from rlexport.server.recorder import Recorder
from rlexport.server.reports import Report, Reporter
from rlexport.server.repository import Repository

# The keys in a request's ASGI scope for the model and the version that answered, and for the request's id.
NAMES_KEY, REQUEST_ID_KEY = "rlexport.names", "rlexport.request_id"
_REPORT_SECONDS = 0.5

_access_log = logging.getLogger("rlexport.access")


class Service:
    def __init__(self, options: ServerOptions, reporter: Reporter | None = None) -> None:
        self.options, self._reporter = options, reporter
        self.metrics = Metrics()
        self.health = Health()
        self.repository = Repository(
            options, self.metrics, self.health, reporter.before if reporter else None
        )
        self.recorder = None
        if options.record is not None:
            folder = Path(options.record).expanduser().absolute()
            self.recorder = Recorder(folder, options.record_share, options.record_bytes)
        self.draining = False

    @property
    def ready(self) -> bool:
        return bool(self.repository.models) and not self.draining

    def count(self, scope: Scope, route: str, status: int, start: float) -> None:
        """Add an answered request to the metrics and the access log."""
        seconds, names = perf_counter() - start, scope.get(NAMES_KEY, ("", ""))
        self.metrics.count_request(route, names, status, seconds)
        if self.options.access_log:
            fields = {
                "client": (scope.get("client") or ["-"])[0],
                "method": scope.get("method", "WS"),
                "path": scope["path"],
                "status": status,
                "ms": round(seconds * 1000, 2),
                "model": names[0],
                "version": names[1],
                "request_id": scope.get(REQUEST_ID_KEY),
            }
            text = "%(client)s %(method)s %(path)s %(status)d %(ms).2f ms %(model)s %(version)s"
            _access_log.info(text if fields["request_id"] is None else f"{text} %(request_id)r", fields)

    def render_metrics(self) -> bytes:
        """Return the sums over all workers. It waits for the supervisor, so call it on a thread."""
        if self._reporter:
            return render(self._reporter.send(self._report, wants_totals=True))
        report = self._report()
        return render(report.counts | report.gauges)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = []
        if self.options.poll:
            tasks.append(asyncio.create_task(self.repository.follower.follow()))
        if self._reporter:
            tasks.append(asyncio.create_task(self._keep_reporting(self._reporter)))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            if self.recorder:
                await asyncio.to_thread(self.recorder.close)

    def _report(self) -> Report:
        versions = {name: model.default.label for name, model in self.repository.models.items()}
        if self.recorder:
            self.metrics.recorded = {"written": self.recorder.written, "dropped": self.recorder.dropped}
        return Report(
            self.metrics.counts(versions), self.metrics.gauges(versions), self.repository.follower.serving()
        )

    async def _keep_reporting(self, reporter: Reporter) -> None:
        with suppress(Error):
            while True:
                await asyncio.to_thread(reporter.send, self._report, False)
                await asyncio.sleep(_REPORT_SECONDS)
