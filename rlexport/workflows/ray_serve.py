"""The server's own ASGI app as a Ray Serve application."""

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rlexport.errors import Error, import_extra
from rlexport.runtime.engines.base import EngineOptions
from rlexport.server.app import App, create_app
from rlexport.server.options import Settings
from rlexport.storage.fetching import fetched
from rlexport.storage.paths import as_url

Count = Annotated[int, msgspec.Meta(ge=1)]
# Serve's default of 5 would leave nothing to batch.
_ONGOING_REQUESTS = 128


class Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Named and defaulted as the flags of `rlexport serve`."""

    path: str | list[str]
    num_replicas: Count = 1
    num_gpus: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
    engine: str = "auto"
    device: str = "auto"
    threads: Count | None = None
    precision: str = "float32"
    gpu_memory: str | None = None
    strict: bool = False
    poll: Annotated[float, msgspec.Meta(ge=0)] = Settings.poll
    keep: Annotated[int, msgspec.Meta(ge=0)] = Settings.keep
    cors_origin: str | list[str] = []
    allow_host: str | list[str] = []
    max_body: Count = Settings.max_body
    max_batch: Count = Settings.max_batch
    max_queue: Count = Settings.max_queue


def ray_serve_app(args: Mapping[str, Any]) -> Any:
    """A Ray Serve application with the routes of `rlexport serve`, in one deployment that is named `rlexport`.

    It has the form that `serve run rlexport:ray_serve_app path=...` and a config file's `import_path` expect.

    Args:
        args: `path` is an artifact or a folder of models that every node can read, or a URL.
            `num_replicas` and the other keys are optional.
    """
    arguments = _read(args)
    _engine(arguments, 1)  # Refuse here what every replica would refuse.
    serve = import_extra("ray.serve", "ray", "A Ray Serve application")
    # A replica's working folder is not the caller's.
    sources = [as_url(path) or os.path.abspath(os.path.expanduser(path)) for path in _each(arguments.path)]

    def build() -> App:
        return _replica_app(sources, arguments)

    @serve.ingress(build)
    class Replica:
        app: App  # Serve sets it.

        def check_health(self) -> None:
            """Serve replaces a replica for which this raises."""
            self.app.service.health.require()

    deploy = serve.deployment(
        name="rlexport",
        num_replicas=arguments.num_replicas,
        max_ongoing_requests=_ONGOING_REQUESTS,
        ray_actor_options={"num_gpus": arguments.num_gpus} if arguments.num_gpus else {},
    )
    return deploy(Replica).bind()


def _read(args: Mapping[str, Any]) -> Arguments:
    try:
        paths = args.get("path") if isinstance(args, Mapping) else None
        if isinstance(paths, os.PathLike | list | tuple):
            args = {
                **args,
                "path": [os.fspath(path) for path in ([paths] if isinstance(paths, os.PathLike) else paths)],
            }
        # Not strict, since `serve run` gives every value as text.
        arguments = msgspec.convert(args, Arguments, strict=False)
        if not (arguments.path and all(_each(arguments.path))):
            raise TypeError("`path` is empty")
    except (msgspec.ValidationError, TypeError) as error:
        raise Error(
            "bad-argument",
            f"The application's args are not valid: {error}. It takes a dict with `path`, and optionally "
            f"{', '.join(Arguments.__struct_fields__[1:])}.",
        ) from error
    return arguments


def _replica_app(sources: list[str], arguments: Arguments) -> App:
    import ray

    # Not an argument: Ray's dashboard shows those.
    key = os.environ.get("RLEXPORT_API_KEY")
    if key is not None and not key.strip():
        raise Error("bad-argument", "The API key is empty. Give one, or unset RLEXPORT_API_KEY.")
    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    if (
        not ray.get_gpu_ids()
    ):  # From Ray 2.61 it still sees the node's GPUs, which others may have been given.
        if arguments.device.startswith("cuda"):
            raise Error(
                "no-device", "Ray gave this replica no GPU: add num_gpus=1 to the args, or use device=cpu."
            )
        arguments = msgspec.structs.replace(arguments, device="cpu")
    with ExitStack() as downloads:
        paths: tuple[Path, ...] = tuple(downloads.enter_context(fetched(source)) for source in sources)
        app = create_app(
            Settings(
                paths=paths,
                engine=_engine(arguments, max(1, int(cpus))),
                strict=arguments.strict,
                poll=arguments.poll,
                keep=arguments.keep,
                api_key=key and key.strip(),
                cors_origins=tuple(origin.lower().rstrip("/") for origin in _each(arguments.cors_origin)),
                allowed_hosts=tuple(name.lower() for name in _each(arguments.allow_host)) or None,
                max_body=arguments.max_body,
                max_batch=arguments.max_batch,
                max_queue=arguments.max_queue,
            )
        )
        weakref.finalize(app, downloads.pop_all().close)
    return app


def _engine(arguments: Arguments, cpus: int) -> EngineOptions:
    threads = arguments.threads or cpus
    return EngineOptions(
        arguments.engine, arguments.device, threads, arguments.precision, arguments.gpu_memory
    )


def _each(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
