"""What every route shares."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

from starlette.types import Scope

from rlexport.server.health import Health
from rlexport.server.metrics import POOL_SECONDS, Metrics
from rlexport.server.options import ServerOptions
from rlexport.server.repository import Repository

# The key in a request's ASGI scope under which a route names the model that answered.
MODEL_KEY = "rlexport.model"

_access_log = logging.getLogger("rlexport.access")


class Service:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.metrics = Metrics(options.metrics_folder)
        self.health = Health()
        self.repository = Repository(options, self.metrics, self.health)
        self.draining = False

    @property
    def ready(self) -> bool:
        return bool(self.repository.models) and not self.draining

    @property
    def versions(self) -> dict[str, str]:
        return {name: model.default.label for name, model in self.repository.models.items()}

    def record(self, scope: Scope, route: str, status: int, start: float) -> None:
        seconds, model = perf_counter() - start, scope.get(MODEL_KEY, "")
        self.metrics.count_request(route, model, status, seconds)
        if self.options.access_log:
            fields = {
                "client": (scope.get("client") or ["-"])[0],
                "method": scope.get("method", "WS"),
                "path": scope["path"],
                "status": status,
                "ms": round(seconds * 1000, 2),
                "model": model,
            }
            _access_log.info("%(client)s %(method)s %(path)s %(status)d %(ms).2f ms %(model)s", fields)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = []
        if self.options.poll:
            tasks.append(asyncio.create_task(self.repository.follow()))
        if self.options.metrics_folder:
            tasks.append(asyncio.create_task(self._pool_metrics()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _pool_metrics(self) -> None:
        while True:
            self.metrics.pool(self.versions)
            await asyncio.sleep(POOL_SECONDS)
