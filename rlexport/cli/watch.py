"""`rlexport watch`."""

import logging
import signal
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlexport.cli.terminal import LogLevelOption, command_line, show_logs
from rlexport.errors import Error
from rlexport.storage.paths import without_secrets
from rlexport.workflows.watch.options import WatchOptions


def watch(
    experiment: Annotated[
        str, Argument(help="A Tune experiment's or trial's folder or URL. It need not exist yet.")
    ],
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="MODELS",
            help="Publish to MODELS/NAME/VERSION, for `serve MODELS`. It may be a URL.",
        ),
    ],
    options: WatchOptions,
    once: Annotated[bool, Option("--once", help="Deal with the checkpoints that exist, and exit.")] = False,
    log_level: LogLevelOption = "info",
) -> None:
    from rlexport.exporter.frontends.rllib.tune.locate import list_checkpoints, no_checkpoint
    from rlexport.workflows.watch.watcher import open_watcher

    show_logs(log_level)
    finish = threading.Event()
    if once:
        if isinstance(options.experiment, Path) and not list_checkpoints(options.experiment):
            raise no_checkpoint(options.experiment)
        finish.set()
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stopping is this command's normal end.
    with nullcontext() if once else suppress(KeyboardInterrupt), open_watcher(options) as watcher:
        if once and not isinstance(options.experiment, Path):
            watcher.require_checkpoint()
        logging.getLogger("rlexport.watch").info(
            "Watching %s. Serve its versions with: %s",
            without_secrets(experiment),
            command_line("rlexport", "serve", output),
        )
        watcher.run(finish)
        for error in watcher.failures.values():
            raise Error(
                error.code, f"{len(watcher.failures)} of the checkpoints failed, as the log above tells."
            )
