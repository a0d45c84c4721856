"""Spreading the groups of episodes over processes or Ray tasks. Each worker asks for the next when it is free."""

import logging
import os
import queue
import threading
import traceback
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest import mock

from rlexport.errors import Error, brief, import_extra
from rlexport.isolation.guest.channel import Channel, forward_logs
from rlexport.isolation.launcher import Worker, pack, replay_log, run_packed
from rlexport.runtime.cpus import usable_cpus
from rlexport.workflows.evaluation.results import Score
from rlexport.workflows.evaluation.rollout import Job, play


def worker_label(number: int) -> str:
    return f"[worker {number}] "


def worker_count(wanted: int, groups: list[range]) -> int:
    if wanted > len(groups) and len(groups[0]) > 1:
        logging.getLogger("rlexport").warning(
            "Only %d of %d workers have work, as each plays %d episodes at once. A smaller --envs spreads them.",
            *(len(groups), wanted, len(groups[0])),
        )
    return min(wanted, len(groups))


def work(channel: Channel, job: Job) -> None:
    """Play groups of episodes until there are no more, as a worker on this machine or on Ray."""

    def next_group() -> Any:
        channel.send("ready")
        return channel.receive()[1]

    forward_logs(channel.send, job.log_level)
    for score in play(job, iter(next_group, None)):
        channel.send("score", score)
    channel.send("done")


def play_on_workers(job: Job) -> Generator[Score]:
    groups = job.options.groups()
    count = worker_count(job.options.workers, groups)
    events: queue.SimpleQueue[tuple[Worker, str, Any]] = queue.SimpleQueue()

    def listen(worker: Worker) -> None:
        with closing(worker):
            try:
                while (message := worker.receive())[0] != "done":
                    events.put((worker, *message))
                events.put((worker, *message))
            except Exception as error:
                events.put((worker, "failed", error))

    workers: list[Worker] = []
    try:
        for number in range(1, count + 1):
            task = pack(work, job.for_worker(number - 1))
            workers.append(Worker.running(task, f"Worker {number}", worker_label(number)))
            threading.Thread(target=listen, args=[workers[-1]], daemon=True).start()
        waiting = iter(groups)
        while count:
            worker, kind, content = events.get()
            if kind == "ready":
                worker.channel.send("group", next(waiting, None))
            elif kind == "score":
                yield content
            elif kind == "done":
                count -= 1
            else:
                raise content
    finally:
        # All at once, since each that is busy takes its time.
        stoppers = [threading.Thread(target=worker.stop) for worker in workers]
        for stopper in stoppers:
            stopper.start()
        for stopper in stoppers:
            stopper.join()


_PRIVATE_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class _Queues:
    """Stands in for a worker's Channel. All workers draw their groups from one queue."""

    def __init__(self, number: int, groups: Any, events: Any) -> None:
        self._number, self._groups, self._events = number, groups, events

    def send(self, kind: str, content: Any = None) -> None:
        self._events.put((self._number, kind, content))

    def receive(self) -> tuple[str, Any]:
        return "group", self._groups.get()


def _run(task: bytes, channel: _Queues, folder: str) -> None:
    if os.path.isdir(folder):  # The user's modules, on a node that shares the disk.
        os.chdir(folder)
    run_packed(channel, task)


def play_on_ray(job: Job) -> Generator[Score]:
    ray = import_extra("ray", "ray", "Evaluating on Ray")
    queues = import_extra("ray.util.queue", "ray", "Evaluating on Ray")
    options, groups = job.options, job.options.groups()
    with _connected(ray, str(options.ray), options.workers):
        cpus = max(1, int(ray.cluster_resources().get("CPU", 1)))
        count = worker_count(options.workers, groups) or min(cpus, len(groups))
        waiting, events = (queues.Queue(actor_options={"num_cpus": 0}) for _ in range(2))
        waiting.put_nowait_batch([*groups, *[None] * count])
        # Each task changes its process's logging and folder, so that process serves no other.
        remote = ray.remote(max_calls=1, max_retries=0)(_run)
        task = ray.put(pack(work, job))
        tasks = {
            remote.remote(task, _Queues(number, waiting, events), os.getcwd()): number
            for number in range(1, count + 1)
        }
        try:
            yield from _collect(ray, tasks, events, queues.Empty, options.episodes)
        finally:
            for running in tasks:
                ray.cancel(running, force=True)
            waiting.shutdown(force=True)
            events.shutdown(force=True)


def _collect(
    ray: Any, tasks: dict[Any, int], events: Any, empty: type[Exception], due: int
) -> Iterator[Score]:
    """Yield the workers' scores.

    A worker that the cluster has no room for is not waited on.
    """
    busy: set[int] = set()
    while due or busy:
        try:
            number, kind, content = events.get(timeout=0.5)
        except empty:
            for ended in ray.wait(list(tasks), num_returns=len(tasks), timeout=0)[0]:
                try:
                    ray.get(ended)
                except ray.exceptions.RayError as error:
                    text = "".join(traceback.format_exception_only(error)).rstrip()
                    raise Error(
                        "code-failed",
                        f"Worker {tasks[ended]} ended before it was done: {text}\n"
                        "Every node needs rlexport and the environment.",
                    ) from error
            continue
        busy.add(number)
        if kind == "log":
            replay_log(content, worker_label(number))
        elif kind == "error":
            raise Error(content[0], worker_label(number) + content[1])
        elif kind == "done":
            busy.remove(number)
        elif kind == "score":
            due -= 1
            yield content


@contextmanager
def _connected(ray: Any, address: str, workers: int) -> Iterator[None]:
    """Connect to Ray for the block.

    A connection that the caller has made is used, and left open.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        own = {}
        if address == "local":
            own = {"num_cpus": workers or usable_cpus(), "include_dashboard": False}
            # Else Ray takes the network's address for its node. Its import has read the variable already.
            stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_RAY))
            stack.enter_context(
                mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True)
            )
        try:
            ray.init(address, logging_level=logging.WARNING, **own)
        except Exception as error:  # It raises plain ones too.
            advice = "" if own else " `--ray local` starts one on this machine."
            raise Error("io", f"Ray can't be reached at {brief(address)}: {error}{advice}") from error
        stack.callback(ray.shutdown)
        yield
