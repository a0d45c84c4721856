"""`rlexport serve`."""

import os
import signal
import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from typer import Argument, Option

from rlexport.cli.engine_options import (
    DeviceOption,
    EngineOption,
    GpuMemoryOption,
    PrecisionOption,
    ThreadsOption,
)
from rlexport.errors import Error, brief


def _option(name: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    envvar = f"RLEXPORT_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=envvar, help=text, metavar=metavar, **more)


def serve(
    paths: Annotated[
        list[str],
        Argument(
            metavar="PATH...",
            envvar="RLEXPORT_PATH",
            help="An artifact, a folder of models or a checkpoint: a path, an archive or a URL.",
        ),
    ],
    host: Annotated[str, _option("host", "The address to listen on.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[str, _option("port", "0 takes a free one.", "PORT")] = "8000",
    workers: Annotated[int, _option("workers", "Processes.", "N", min=1)] = 1,
    engine: EngineOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    precision: PrecisionOption = "float32",
    gpu_memory: GpuMemoryOption = None,
    strict: Annotated[bool, _option("strict", "Refuse an artifact that rests on an assumption.")] = False,
    poll: Annotated[
        float, _option("poll", "How often to look for new artifacts. 0 never does.", "SECONDS", min=0)
    ] = 1,
    keep: Annotated[int, _option("keep", "Earlier versions of a model that stay loaded.", "N", min=0)] = 1,
    api_key: Annotated[str | None, _option("api-key", "Require this key, except for health.", "KEY")] = None,
    cors_origin: Annotated[
        list[str] | None, _option("cors-origin", "Let this site's pages call the server. Repeatable.", "URL")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        _option("allow-host", "A name by which clients reach the server. Repeatable.", "NAME"),
    ] = None,
    max_body: Annotated[int, _option("max-body", "The largest request.", "BYTES", min=1)] = 8 * 2**20,
    max_batch: Annotated[int, _option("max-batch", "Observations in one request.", "N", min=1)] = 1024,
    max_queue: Annotated[int, _option("max-queue", "Observations waiting for a policy.", "N", min=1)] = 4096,
    timeout: Annotated[
        float,
        _option("timeout", "How long a client may take to send a request.", "SECONDS", min=0.1, max=3600),
    ] = 30,
    drain: Annotated[float, _option("drain", "How long to go on after SIGTERM.", "SECONDS", min=0)] = 3,
    log_format: Annotated[Literal["text", "json"], _option("log-format", "The form of a line.")] = "text",
    log_level: Annotated[
        Literal["info", "warning", "error"], _option("log-level", "The least that is logged.")
    ] = "info",
    access_log: Annotated[bool, _option("access-log", "Log every request.")] = False,
) -> None:
    """Answer POST /act with the actions of one or more policies."""
    from rlexport.runtime.cpus import usable_cpus
    from rlexport.runtime.engines.base import EngineOptions
    from rlexport.server.logs import configure_logs
    from rlexport.server.options import ProcessSettings, Settings
    from rlexport.server.workers import is_loopback, run

    if api_key is None and os.environ.get("RLEXPORT_API_KEY") == "":
        api_key = ""  # A secret that failed to arrive must not leave the server open.
    if api_key is not None and not api_key.strip():
        raise Error("bad-argument", "The API key is empty. Give one, or unset RLEXPORT_API_KEY.")
    process = ProcessSettings(host, _read_port(port), workers, timeout, drain, log_format, log_level)
    hosts = tuple(name.lower() for name in _split(allow_host))
    configure_logs(log_format, log_level)
    # Until it serves. Exiting this way removes the temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        settings = Settings(
            paths=tuple(_prepare(path, strict, stack) for path in paths),
            engine=EngineOptions(engine, device, threads, precision, gpu_memory),
            cores=max(1, usable_cpus() // workers),
            strict=strict,
            poll=poll,
            keep=keep,
            api_key=api_key and api_key.strip(),
            cors_origins=tuple(map(_read_origin, _split(cors_origin))),
            allowed_hosts=hosts if hosts or (is_loopback(host) and not api_key) else None,
            max_body=max_body,
            max_batch=max_batch,
            max_queue=max_queue,
            access_log=access_log,
        )
        run(settings, process)


def _prepare(source: str, strict: bool, stack: ExitStack) -> Path:
    """A folder that the server can read. A checkpoint is converted into a temporary one."""
    from rlexport.exporter.frontends.rllib.tune.trials import fetched
    from rlexport.server.folders import find_models, is_empty

    path = stack.enter_context(fetched(source))
    if find_models(path) or is_empty(path):
        return path

    from rlexport.exporter.convert import ASSUMPTION_WARNING, convert

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlexport-")))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ASSUMPTION_WARNING)  # The server logs them.
        return convert(path, folder / (path.resolve().name.lstrip(".") or "policy"), strict=strict).path


def _read_port(text: str) -> int:
    if text.startswith("tcp://") and text == os.environ.get("RLEXPORT_PORT"):
        return 8000  # Kubernetes sets this for a Service that is named rlexport.
    if not (text.isascii() and text.strip().isdigit() and len(text) < 9 and int(text) < 2**16):
        raise Error("bad-argument", f"The port must be a number from 0 to 65535, not {brief(text)}.")
    return int(text)


def _read_origin(text: str) -> str:
    parts = urlsplit(text.lower())
    if text != "*" and not (parts.scheme and parts.netloc and parts.path in ("", "/")):
        raise Error(
            "bad-argument", f"--cors-origin takes a site such as https://example.com, not {brief(text)}."
        )
    return text if text == "*" else f"{parts.scheme}://{parts.netloc}"


def _split(values: list[str] | None) -> list[str]:
    return [item for value in values or [] for item in value.replace(",", " ").split()]
