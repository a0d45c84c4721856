"""`rlexport serve`."""

import signal
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from rlexport.server.options import ProcessOptions, ServerOptions


def serve(
    paths: Annotated[
        list[str],
        Argument(
            metavar="PATH...",
            envvar="RLEXPORT_PATH",
            help="An artifact, a folder of models or a checkpoint: a path, an archive or a URL.",
        ),
    ],
    process: ProcessOptions,
    options: ServerOptions,
) -> None:
    from rlexport.server.logs import configure_logs
    from rlexport.server.workers import leave_if_looking, run

    configure_logs(process.log_format, process.log_level)
    # Until it serves. Exiting this way removes the temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(SystemExit), ExitStack() as stack:
        run(replace(options, paths=tuple(_prepare(path, options, stack) for path in paths)), process)
    leave_if_looking()


def _prepare(source: str, options: ServerOptions, stack: ExitStack) -> Path:
    """Return a folder that the server can read.

    Models at a URL are mirrored to a temporary one, which all workers share. A checkpoint is converted into one.
    """
    from rlexport.exporter.frontends.rllib.tune.trials import fetched
    from rlexport.formats.folders import holds_models, is_empty
    from rlexport.server.following import local_models
    from rlexport.workflows.mirror import mirrored

    if served := local_models(source) or mirrored(source, options.poll, stack):
        return served
    path = stack.enter_context(fetched(source))
    if holds_models(path) or is_empty(path):
        return path

    from rlexport.exporter.convert import ASSUMPTION_WARNING, convert

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlexport-")))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ASSUMPTION_WARNING)  # The server logs them.
        return convert(
            path, folder / (path.resolve().name.lstrip(".") or "policy"), strict=options.strict
        ).path
