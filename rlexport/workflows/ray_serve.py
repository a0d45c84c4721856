"""The server's own ASGI app as a Ray Serve application."""

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from rlexport.errors import Error, import_extra
from rlexport.options import Option
from rlexport.server.app import App, create_app
from rlexport.server.options import ServerOptions
from rlexport.storage.fetching import fetched
from rlexport.storage.paths import as_url
from rlexport.workflows.mirror import mirrored

# Serve's default of 5 would leave nothing to batch.
_ONGOING_REQUESTS = 128
# Ray's dashboard shows the arguments, so the key comes from the environment. Serve has its own access log.
_LEFT_OUT = ("api_key", "access_log")


def _field(name: str, declared: Option) -> tuple[str, Any, Any]:
    kind = str | list[str] if declared.repeatable else declared.type
    return name, kind | None if declared.default is None else kind, declared.default


Arguments = msgspec.defstruct(
    "Arguments",
    [
        ("path", str | list[str]),
        ("num_replicas", Annotated[int, msgspec.Meta(ge=1)], 1),
        ("num_gpus", Annotated[float, msgspec.Meta(ge=0, le=1)], 0),
        *(_field(*item) for item in ServerOptions.declared().items() if item[0] not in _LEFT_OUT),
    ],
    forbid_unknown_fields=True,
)


def ray_serve_app(args: Mapping[str, Any]) -> Any:
    """Return a Ray Serve application with the routes of `rlexport serve`, in one deployment that is named `rlexport`.

    It has the form that `serve run rlexport:ray_serve_app path=...` and a config file's `import_path` expect.

    Args:
        args: `path` is an artifact or a folder of models that every node can read, or a URL.
            `num_replicas` is 1 by default. `num_gpus` is each replica's share of a GPU, up to 1: without one it runs
            on the CPU. The other keys are the flags of `rlexport serve` from `name` on, such as `max_body`. The API
            key comes only from the replicas' RLEXPORT_API_KEY, since Ray's dashboard shows these.
    """
    arguments = _read(args)
    options = ServerOptions.gather({**msgspec.structs.asdict(arguments), "paths": ()})
    serve = import_extra("ray.serve", "ray", "A Ray Serve application")
    # A replica's working folder is not the caller's.
    sources = [as_url(path) or os.path.abspath(os.path.expanduser(path)) for path in _each(arguments.path)]

    def build() -> App:
        return _replica_app(sources, options)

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


def _read(args: Mapping[str, Any]) -> Any:
    try:
        paths = args.get("path") if isinstance(args, Mapping) else None
        if isinstance(paths, os.PathLike | list | tuple):
            args = {
                **args,
                "path": [os.fspath(path) for path in ([paths] if isinstance(paths, os.PathLike) else paths)],
            }
        # Not strict, since `serve run` gives every value as text.
        arguments: Any = msgspec.convert(args, Arguments, strict=False)
        if not (arguments.path and all(_each(arguments.path))):
            raise TypeError("`path` is empty")
    except (msgspec.ValidationError, TypeError) as error:
        raise Error(
            "bad-argument",
            f"The application's args are not valid: {error}. It takes a dict with `path`, and optionally "
            f"{', '.join(Arguments.__struct_fields__[1:])}.",
        ) from error
    return arguments


def _replica_app(sources: list[str], options: ServerOptions) -> App:
    import ray

    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    engine = replace(options.engine, threads=options.engine.threads or max(1, int(cpus)))
    # From Ray 2.61 a replica without a GPU still sees the node's, which others may have been given.
    if not ray.get_gpu_ids():
        if engine.device.startswith("cuda"):
            raise Error(
                "no-device", "Ray gave this replica no GPU: add num_gpus=1 to the args, or use device=cpu."
            )
        engine = replace(engine, device="cpu")
    options = replace(options, engine=engine, api_key=os.environ.get("RLEXPORT_API_KEY"))
    with ExitStack() as downloads:
        paths = tuple(
            mirrored(source, options.poll, downloads) or downloads.enter_context(fetched(source))
            for source in sources
        )
        app = create_app(replace(options, paths=paths))
        weakref.finalize(app, downloads.pop_all().close)
    return app


def _each(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
