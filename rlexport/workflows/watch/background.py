"""`watch` and `watch_callback`: the watcher in a process of its own.

There it shares no lock and no random generator with training.
"""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self

from rlexport.errors import Error, import_extra
from rlexport.isolation.guest.channel import Channel, forward_logs
from rlexport.isolation.launcher import Worker, pack
from rlexport.storage.paths import StrPath
from rlexport.storage.stores import Place, as_source
from rlexport.types import EnvSource, Spaces
from rlexport.workflows.evaluation.options import Agents
from rlexport.workflows.watch.options import WatchOptions
from rlexport.workflows.watch.watcher import open_watcher


def watch(
    experiment: StrPath,
    output: StrPath,
    *,
    env: EnvSource | None = None,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int = 100_000,
    explore: bool = False,
    agents: Agents | None = None,
    envs: int | None = None,
    workers: int = 0,
    ray: str | None = None,
    python: StrPath | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
    name: str | None = None,
    tensorboard: StrPath | None = None,
    keep: int | None = None,
    promote: Literal["best", "all"] = "best",
    metric: str | None = None,
    mode: Literal["max", "min"] = "max",
    policy: str | None = None,
    poll: float = 2,
    spaces: Spaces | None = None,
    settings: Mapping[str, Any] | None = None,
    code: StrPath | Sequence[StrPath] | None = None,
    wrappers: EnvSource | None = None,
    after: str | None = None,
    strict: bool = False,
) -> "Watch":
    """Follow a Tune experiment in the background, and publish its best checkpoints to OUTPUT/NAME/VERSION.

    It returns once the options and the environment have proved sound. The keywords are the flags of
    `rlexport watch`. Those for playing episodes are as for `evaluate`, and the last six as for `convert`.
    """
    return Watch(WatchOptions.gather(locals()), wait=True)


class Watch:
    """A running watcher. Leaving its `with` block waits for the checkpoints that exist by then."""

    def __init__(self, plan: WatchOptions, *, wait: bool) -> None:
        levels = logging.root.getEffectiveLevel(), logging.getLogger("rlexport.watch").getEffectiveLevel()
        self._worker = Worker.running(pack(_serve, plan, *levels), "The watcher")
        self._published: list[Place] = []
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
    def published(self) -> list[Any]:
        """The versions that it has published so far, oldest first: Paths, or URLs. `keep` may have removed some."""
        return list(map(as_source, self._published))

    @property
    def failures(self) -> dict[str, Error]:
        """After `stop`, the checkpoints that did not convert or evaluate."""
        return dict(self._failures)

    def stop(self, timeout: float | None = None) -> None:
        """Deal with the checkpoints that exist, for at most `timeout` seconds. The next watcher does the rest."""
        self._worker.channel.send("finish")
        try:
            self._listener.join(timeout)
        finally:
            self._abandoned = True
            self._worker.stop()
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(None if kind is None or issubclass(kind, Exception) else 0)  # Ctrl-C doesn't wait.

    def _listen(self, awaited: bool) -> None:
        try:
            with closing(self._worker):
                while (message := self._worker.receive())[0] != "done":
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


def _serve(channel: Channel, options: WatchOptions, log_level: int, own_level: int) -> None:
    forward_logs(channel.send, log_level)
    logging.getLogger("rlexport.watch").setLevel(own_level)
    finish = threading.Event()

    def listen() -> None:
        while channel.receive()[0] != "closed":
            finish.set()
        os._exit(0)  # The parent is gone, or has given up. The state store is made for a sudden end.

    threading.Thread(target=listen, daemon=True).start()
    with open_watcher(options, lambda version: channel.send("published", version)) as watcher:
        channel.send("started")
        watcher.run(finish)
    channel.send("done", watcher.failures)


_log = logging.getLogger("rlexport.watch")


def watch_callback(
    output: StrPath,
    *,
    timeout: float | None = 600,
    env: EnvSource | None = None,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int = 100_000,
    explore: bool = False,
    agents: Agents | None = None,
    envs: int | None = None,
    workers: int = 0,
    ray: str | None = None,
    python: StrPath | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
    name: str | None = None,
    tensorboard: StrPath | None = None,
    keep: int | None = None,
    promote: Literal["best", "all"] = "best",
    metric: str | None = None,
    mode: Literal["max", "min"] = "max",
    policy: str | None = None,
    poll: float = 2,
    spaces: Spaces | None = None,
    settings: Mapping[str, Any] | None = None,
    code: StrPath | Sequence[StrPath] | None = None,
    wrappers: EnvSource | None = None,
    after: str | None = None,
    strict: bool = False,
) -> Any:
    """Return a `ray.tune.Callback` that runs `watch` on its experiment. It never fails or holds up a trial.

    After the last trial it waits for the remaining checkpoints, for at most `timeout` seconds.
    """
    arguments = dict(locals())
    keywords = {name: arguments[name] for name in WatchOptions.declared()}
    tune = import_extra("ray.tune", "ray", "The Tune callback")
    # A wrong option is told before training.
    output = as_source(WatchOptions.gather({**arguments, "experiment": "."}).output)
    return type("WatchCallback", (_Hooks, tune.Callback), {})(output, timeout, keywords)


class _Hooks:
    def __init__(self, output: StrPath, timeout: float | None, options: dict[str, Any]) -> None:
        self._output, self._timeout, self._options = output, timeout, options
        self._begun = False
        self._watch: Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the running watcher: Tune pickles its callbacks, and a restored run starts its own."""
        return {**vars(self), "_begun": False, "_watch": None}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Start the watcher at the first trial, which tells where the experiment is stored."""
        if self._begun:
            return
        self._begun = True
        try:
            storage = trial.storage
            kind, path = storage.storage_filesystem.type_name, storage.experiment_fs_path
            experiment = path if kind == "local" else f"{kind}://{path}"
            options = WatchOptions.gather({**self._options, "experiment": experiment, "output": self._output})
            self._watch = Watch(options, wait=False)
        except Exception as error:
            _log.error("The watcher did not start, and training goes on without it: %s", error)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        running, self._watch, self._begun = self._watch, None, False
        try:
            if running:
                running.stop(self._timeout)
        except Exception as error:
            _log.error("The watcher failed, so checkpoints may be unpublished: %s", error)
