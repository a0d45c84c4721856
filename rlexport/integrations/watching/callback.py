"""The watcher as a Tune callback."""

import logging
from typing import Any

from rlexport.formats.errors import import_extra
from rlexport.integrations.watching.arguments import StrPath, make_plan
from rlexport.integrations.watching.background import Watch

_log = logging.getLogger("rlexport.watch")


def watch_callback(output: StrPath, *, timeout: float | None = 600, **options: Any) -> Any:
    """A `ray.tune.Callback` that runs `watch` on its experiment. It never fails or holds up a trial.

    After the last trial it waits for the remaining checkpoints, for at most `timeout` seconds.
    """
    tune = import_extra("ray.tune", "ray", "The Tune callback")
    output = make_plan(".", output, **options).output  # A wrong option is told now, before any training.
    return type("WatchCallback", (_Hooks, tune.Callback), {})(output, timeout, options)


class _Hooks:
    def __init__(self, output: StrPath, timeout: float | None, options: dict[str, Any]) -> None:
        self._output, self._timeout, self._options = output, timeout, options
        self._begun = False
        self._watch: Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks, and a restored run starts a watcher of its own."""
        return {**vars(self), "_begun": False, "_watch": None}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """The first trial tells where the experiment is stored."""
        if self._begun:
            return
        self._begun = True
        try:
            storage = trial.storage
            kind, path = storage.storage_filesystem.type_name, storage.experiment_fs_path
            experiment = path if kind == "local" else f"{kind}://{path}"
            self._watch = Watch(make_plan(experiment, self._output, **self._options), wait=False)
        except Exception as error:
            _log.error("The watcher did not start, and training goes on without it: %s", error)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        running, self._watch, self._begun = self._watch, None, False
        try:
            if running:
                running.stop(self._timeout)
        except Exception as error:
            _log.error("The watcher failed, so checkpoints may be unpublished: %s", error)
