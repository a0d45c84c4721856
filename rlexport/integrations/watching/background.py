"""`watch`: the watcher in a process of its own, which shares no lock and no random generator with training."""

import logging
import os
import threading
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from rlexport.formats.errors import Error
from rlexport.integrations.children import Child, pack
from rlexport.integrations.portable.channel import Channel, forward_logs
from rlexport.integrations.watching.arguments import StrPath, make_plan
from rlexport.integrations.watching.plan import Plan
from rlexport.integrations.watching.watcher import open_watcher


def watch(experiment: StrPath, output: StrPath, **options: Any) -> "Watch":
    """Follow a Tune experiment in the background, and publish its best checkpoints to OUTPUT/NAME/VERSION.

    It returns once the options and the environment have proved sound. The options are those of
    `rlexport watch`, by the same names: env, env_config, episodes, seed, max_steps, explore, agents, envs,
    workers, ray, python, engine, device, name, tensorboard, keep, promote, metric, mode, policy, poll, and for
    converting spaces, settings, code and strict.
    """
    return Watch(make_plan(experiment, output, **options), wait=True)


class Watch:
    """A running watcher. Leaving its `with` block waits for the checkpoints that exist by then."""

    def __init__(self, plan: Plan, *, wait: bool) -> None:
        levels = logging.root.getEffectiveLevel(), logging.getLogger("rlexport.watch").getEffectiveLevel()
        self._child = Child.running(pack(_serve, plan, *levels), "The watcher")
        self._published: list[Path] = []
        self._failures: dict[str, Error] = {}
        self._error: Error | None = None
        self._started, self._abandoned = threading.Event(), False
        self._listener = threading.Thread(
            target=self._listen, args=[wait], name="rlexport-watch", daemon=True
        )
        self._listener.start()
        if wait and self._started.wait() and self._error:
            raise self._error

    @property
    def published(self) -> list[Path]:
        """The versions that it has published so far, oldest first. `keep` may have removed some."""
        return list(self._published)

    @property
    def failures(self) -> dict[str, Error]:
        """After `stop`, the checkpoints that did not convert or evaluate."""
        return dict(self._failures)

    def stop(self, timeout: float | None = None) -> None:
        """Deal with the checkpoints that exist, for at most `timeout` seconds. The next watcher does the rest."""
        self._child.send("finish")
        try:
            self._listener.join(timeout)
        finally:
            self._abandoned = True
            self._child.stop()
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(None if kind is None or issubclass(kind, Exception) else 0)  # Ctrl-C doesn't wait.

    def _listen(self, awaited: bool) -> None:
        try:
            with closing(self._child):
                while (message := self._child.receive())[0] != "done":
                    if message[0] == "published":
                        self._published.append(message[1])
                    self._started.set()
                self._failures = message[1]
        except Error as error:
            if not self._abandoned:
                self._error = error
                if self._started.is_set() or not awaited:  # Nobody may ask before training ends.
                    logging.getLogger("rlexport.watch").error("The watcher has stopped: %s", error)
        finally:
            self._started.set()


def _serve(channel: Channel, plan: Plan, log_level: int, own_level: int) -> None:
    forward_logs(channel.send, log_level)
    logging.getLogger("rlexport.watch").setLevel(own_level)
    finish = threading.Event()

    def listen() -> None:
        while channel.receive()[0] != "closed":
            finish.set()
        os._exit(0)  # The parent is gone, or has given up. The ledger is made for a sudden end.

    threading.Thread(target=listen, daemon=True).start()
    with open_watcher(plan, lambda version: channel.send("published", version)) as watcher:
        channel.send("started")
        watcher.run(finish)
    channel.send("done", watcher.failures)
