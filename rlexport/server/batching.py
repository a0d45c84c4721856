"""Running the requests that are waiting anyway as one batch. There is no timer, so a lone one never waits."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rlexport.errors import Error
from rlexport.formats.spaces import Array, Box, Space, leaves, tensor_dtype
from rlexport.formats.spaces.sampling import sample
from rlexport.runtime.runner import Runner, StepBatch, StepResult
from rlexport.server.health import Health, failed_error
from rlexport.server.metrics import PolicyMetrics

_Result = StepResult | Exception


class _Job(NamedTuple):
    batch: StepBatch
    rows: int
    done: Callable[[_Result], None]


class Batcher:
    """One policy's queue. A batch that would hold up the event loop runs on the policy's or the GPU's thread."""

    def __init__(self, runner: Runner, max_queue: int, metrics: PolicyMetrics, health: Health) -> None:
        self._runner, self._max_queue, self._metrics, self._health = runner, max_queue, metrics, health
        self._latency = LatencyEstimate(runner)
        self._bounds = BoundsCheck(runner.spec.observation_space)
        device = runner.engine.device
        self._thread = ThreadPoolExecutor(1, "rlexport-policy") if device == "cpu" else _gpu_thread(device)
        self._waiting: deque[_Job] = deque()
        self._rows = 0  # Waiting or running.

    @property
    def largest_batch(self) -> int:
        """The most rows that are worth joining."""
        self._latency.measure()
        return min(self._latency.largest_batch, self._max_queue)

    def submit(self, batch: StepBatch, done: Callable[[_Result], None]) -> None:
        """Queue a batch. In a later turn of the event loop, `done` gets its result or its exception."""
        rows, loop = len(batch.inputs[0]), asyncio.get_running_loop()
        if not self._rows:
            self._latency.measure()
            loop.call_soon(self._start, loop)
        elif self._rows + rows > self._max_queue:
            raise Error("busy", f"The queue of {self._max_queue} observations is full. Try again shortly.")
        self._rows += rows
        self._metrics.queued += rows
        self._waiting.append(_Job(batch, rows, done))

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs = [self._waiting.popleft()]
        rows, most = jobs[0].rows, self._latency.largest_batch
        while self._waiting and rows + self._waiting[0].rows <= most:
            jobs.append(self._waiting.popleft())
            rows += jobs[-1].rows
        finish = partial(self._finish, loop, jobs, rows)
        if rows <= self._latency.largest_inline_batch:
            finish(self._run(jobs))
        else:
            loop.run_in_executor(self._thread, self._run, jobs).add_done_callback(
                lambda done: finish(done.result())
            )

    def _finish(
        self, loop: asyncio.AbstractEventLoop, jobs: list[_Job], rows: int, results: dict[int, _Result]
    ) -> None:
        self._rows -= rows
        self._metrics.queued -= rows
        if self._waiting:
            loop.call_soon(self._start, loop)
        for job in jobs:
            job.done(results[id(job)])

    def _run(self, jobs: list[_Job]) -> dict[int, _Result]:
        results: dict[int, _Result] = {}
        by_graphs: dict[tuple[bool, bool], list[_Job]] = {}
        for job in jobs:
            by_graphs.setdefault((job.batch.explore, job.batch.value), []).append(job)
        for alike in by_graphs.values():
            results.update(zip(map(id, alike), self._run_alike(alike), strict=True))
        return results

    def _run_alike(self, jobs: list[_Job]) -> list[_Result]:
        try:
            self._health.require()
            batch = jobs[0].batch
            if len(jobs) > 1:
                batch = StepBatch.join([job.batch for job in jobs])
            result = self._runner.run(batch)
        except Exception as error:
            if not isinstance(error, Error) and not self._health.check(self._runner):
                return [failed_error() for _ in jobs]
            # Run each alone, so that only the one at fault fails.
            return [error] if len(jobs) == 1 else [self._run_alike([job])[0] for job in jobs]
        self._metrics.count_batch(len(batch.inputs[0]), self._bounds.count_outside(batch.inputs))
        if len(jobs) == 1:
            return [result]
        starts = accumulate((job.rows for job in jobs), initial=0)
        return [result.select(slice(*rows)) for rows in pairwise(starts)]


@cache
def _gpu_thread(device: str) -> ThreadPoolExecutor:
    """Return the thread that all policies on a GPU share.

    Their batches take turns anyway, and cuBLAS keeps a workspace of 32 MiB for each thread that calls it.
    """
    return ThreadPoolExecutor(1, f"rlexport-{device}")


# The longest that a batch may hold up the event loop, in seconds. For less, a thread costs more than it frees.
_LOOP_BUDGET = 0.001
# Longer than a loading thread waits for the interpreter's lock while the loop is busy.
_SURELY_SLOW = 0.02
_TIMED_ROWS = 16


class LatencyEstimate:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._observation = sample(runner.spec.observation_space, np.random.default_rng(0))
        # However quick a GPU is, a batch may have to wait for a reload, another model or another process.
        self._known = runner.engine.device != "cpu" or self._seconds(1) > _SURELY_SLOW
        self.largest_inline_batch = 0  # The largest batch for the event loop.

    @property
    def largest_batch(self) -> int:
        """Larger batches are no faster, and the engine would keep their memory."""
        return 256 if self.largest_inline_batch or self._runner.engine.device != "cpu" else 8

    def measure(self) -> None:
        """Call it on the event loop, where no other thread distorts the time. Only the first call counts."""
        if not self._known:
            self._known = True
            with suppress(Exception):  # The request's own batch meets a broken engine too, and reports it.
                if self._seconds(1) <= _LOOP_BUDGET:
                    self.largest_inline_batch = max(
                        1, int(_LOOP_BUDGET * _TIMED_ROWS / self._seconds(_TIMED_ROWS))
                    )

    def _seconds(self, rows: int) -> float:
        batch = self._runner.prepare([self._observation] * rows)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._runner.run(batch)
            times.append(time.perf_counter() - start)
        return min(times)


class BoundsCheck:
    def __init__(self, space: Space) -> None:
        self._bounded: list[tuple[int, Array, Array]] = []
        for index, (_, leaf) in enumerate(leaves(space)):
            if not isinstance(leaf, Box):
                continue
            low, high = (bound.ravel() for bound in leaf.bounds())
            least, most = (0, 255) if leaf.dtype == "uint8" else (-np.inf, np.inf)
            if leaf.is_float:
                with np.errstate(over="ignore"):  # Rounded as the observation is.
                    low, high = low.astype(tensor_dtype(leaf)), high.astype(tensor_dtype(leaf))
            if (low > least).any() or (high < most).any():
                self._bounded.append((index, low, high))

    def count_outside(self, inputs: Sequence[Array]) -> int:
        outside: set[int] = set()
        for index, low, high in self._bounded:
            rows = inputs[index].reshape(-1, len(low))
            beyond = (rows < low) | (rows > high)
            if np.count_nonzero(beyond):
                outside.update(np.flatnonzero(beyond.any(axis=1)).tolist())
        return len(outside)
