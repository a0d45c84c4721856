"""Running the requests that are waiting anyway as one batch. There is no timer, so a lone one never waits."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rlexport.formats.errors import Error
from rlexport.formats.spaces import Array
from rlexport.runtime.runner import Outputs, Runner, overflow_error, overflowed_rows
from rlexport.server.bounds import BoundsCheck
from rlexport.server.health import Health, failed_error
from rlexport.server.metrics import PolicyMetrics
from rlexport.server.pace import Pace

_Result = Outputs | Exception


class _Job(NamedTuple):
    inputs: Sequence[Array]
    rows: int
    mode: tuple[bool, bool]  # Whether to explore, and whether to give the value.
    future: "asyncio.Future[Outputs]"


class Batcher:
    """One policy's queue. A batch that would hold up the event loop runs on the policy's or the GPU's thread."""

    def __init__(self, runner: Runner, max_queue: int, metrics: PolicyMetrics, health: Health) -> None:
        self._runner, self._max_queue, self._metrics, self._health = runner, max_queue, metrics, health
        self._pace = Pace(runner)
        self._bounds = BoundsCheck(runner.spec.observation_space)
        device = runner.engine.device
        self._thread = ThreadPoolExecutor(1, "rlexport-policy") if device == "cpu" else _gpu_thread(device)
        self._waiting: deque[_Job] = deque()
        self._rows = 0  # Waiting or running.

    def submit(self, inputs: Sequence[Array], explore: bool, value: bool) -> "asyncio.Future[Outputs]":
        rows, loop = len(inputs[0]), asyncio.get_running_loop()
        if not self._rows:
            self._pace.measure()
            loop.call_soon(self._start, loop)
        elif self._rows + rows > self._max_queue:
            raise Error("busy", f"The queue of {self._max_queue} observations is full. Try again shortly.")
        self._rows += rows
        self._metrics.queued += rows
        future: asyncio.Future[Outputs] = loop.create_future()
        self._waiting.append(_Job(inputs, rows, (explore, value), future))
        return future

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs = [self._waiting.popleft()]
        rows, most = jobs[0].rows, self._pace.merged_rows
        while self._waiting and rows + self._waiting[0].rows <= most:
            jobs.append(self._waiting.popleft())
            rows += jobs[-1].rows
        finish = partial(self._finish, loop, jobs, rows)
        if rows <= self._pace.quick_rows:
            finish(self._run(jobs))
        else:
            loop.run_in_executor(self._thread, self._run, jobs).add_done_callback(
                lambda done: finish(done.result())
            )

    def _finish(
        self, loop: asyncio.AbstractEventLoop, jobs: list[_Job], rows: int, results: dict[int, _Result]
    ) -> None:
        for job in jobs:
            result = results[id(job)]
            if job.future.cancelled():
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
        self._rows -= rows
        self._metrics.queued -= rows
        if self._waiting:
            loop.call_soon(self._start, loop)

    def _run(self, jobs: list[_Job]) -> dict[int, _Result]:
        results: dict[int, _Result] = {}
        for mode in {job.mode for job in jobs}:
            alike = [job for job in jobs if job.mode == mode]
            results.update(zip(map(id, alike), self._run_alike(alike), strict=True))
        return results

    def _run_alike(self, jobs: list[_Job]) -> list[_Result]:
        try:
            self._health.require()
            inputs = jobs[0].inputs
            if len(jobs) > 1:
                inputs = [
                    np.concatenate(column) for column in zip(*[job.inputs for job in jobs], strict=True)
                ]
            outputs = self._runner.run_batch(inputs, *jobs[0].mode)
            overflowed = overflowed_rows(outputs)
        except Exception as error:
            if not isinstance(error, Error) and not self._health.check(self._runner):
                return [failed_error() for _ in jobs]
            # Run each alone, so that only the one at fault fails.
            return [error] if len(jobs) == 1 else [self._run_alike([job])[0] for job in jobs]
        self._metrics.count_batch(len(inputs[0]), self._bounds.count_outside(inputs))
        results: list[_Result] = []
        start = 0
        for job in jobs:
            stop = start + job.rows
            if overflowed and (bad := [row - start for row in overflowed if start <= row < stop]):
                results.append(
                    overflow_error(f"row {bad[0]} of the batch") if job.rows > 1 else overflow_error()
                )
            else:
                results.append(outputs if len(jobs) == 1 else _rows_of(outputs, slice(start, stop)))
            start = stop
        return results


@cache
def _gpu_thread(device: str) -> ThreadPoolExecutor:
    """Return the thread that all policies on a GPU share.

    Their batches take turns anyway, and cuBLAS keeps a workspace of 32 MiB for each thread that calls it.
    """
    return ThreadPoolExecutor(1, f"rlexport-{device}")


def _rows_of(outputs: Outputs, rows: slice) -> Outputs:
    action_leaves, dist_inputs, state, logp, value = outputs
    return Outputs(
        [column[rows] for column in action_leaves],
        dist_inputs[rows],
        state and [column[rows] for column in state],
        logp if logp is None else logp[rows],
        value if value is None else value[rows],
    )
