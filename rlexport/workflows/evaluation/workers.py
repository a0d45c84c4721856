"""Spreading the groups of episodes over processes. Each worker asks for the next when it is free."""

import logging
import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any

from rlexport.isolation.guest.channel import Channel, forward_logs
from rlexport.isolation.launcher import Worker, pack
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
