"""Spreading the groups of episodes over processes. Each worker asks for the next when it is free."""

import logging
import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any

from rlexport.integrations.children import Child, pack
from rlexport.integrations.evaluation.playing import Job, play
from rlexport.integrations.evaluation.results import Score
from rlexport.integrations.portable.channel import Channel, forward_logs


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
    """A worker's whole life, on this machine or on Ray."""

    def next_group() -> Any:
        channel.send("ready")
        return channel.receive()[1]

    forward_logs(channel.send, job.options.log_level)
    for score in play(job, iter(next_group, None)):
        channel.send("score", score)
    channel.send("done")


def play_on_workers(job: Job) -> Generator[Score]:
    groups = job.options.groups()
    count = worker_count(job.options.workers, groups)
    events: queue.SimpleQueue[tuple[Child, str, Any]] = queue.SimpleQueue()

    def listen(child: Child) -> None:
        with closing(child):
            try:
                while (message := child.receive())[0] != "done":
                    events.put((child, *message))
                events.put((child, *message))
            except Exception as error:
                events.put((child, "failed", error))

    children: list[Child] = []
    try:
        for number in range(1, count + 1):
            task = pack(work, job.for_worker(number - 1))
            children.append(Child.running(task, f"Worker {number}", worker_label(number)))
            threading.Thread(target=listen, args=[children[-1]], daemon=True).start()
        waiting = iter(groups)
        while count:
            child, kind, content = events.get()
            if kind == "ready":
                child.send("group", next(waiting, None))
            elif kind == "score":
                yield content
            elif kind == "done":
                count -= 1
            else:
                raise content
    finally:
        # All at once, since each that is busy takes its time.
        stoppers = [threading.Thread(target=child.stop) for child in children]
        for stopper in stoppers:
            stopper.start()
        for stopper in stoppers:
            stopper.join()
