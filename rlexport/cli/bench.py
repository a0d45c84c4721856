"""`rlexport bench`."""

from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlexport.cli.terminal import paragraph, print_json, print_table, printable
from rlexport.errors import Error
from rlexport.runtime.options import EngineOptions

if TYPE_CHECKING:
    from rlexport.formats.artifact import Bundle
    from rlexport.runtime.timing import Timing

_MOST_NUMBERS = 2**28


def bench(
    artifact: Annotated[str, Argument(help="An artifact: a folder, an archive or a URL.")],
    policy: Annotated[str | None, Option(metavar="ID", help="The policy, where there are several.")] = None,
    engines: Annotated[
        list[str] | None,
        Option("--engine", metavar="NAME", help="Repeatable. By default, every installed engine."),
    ] = None,
    devices: Annotated[
        list[str] | None,
        Option("--device", metavar="NAME", help="Repeatable. By default, the CPU and every GPU."),
    ] = None,
    batch: Annotated[
        list[int] | None, Option(metavar="N", min=1, help="Repeatable. By default 1, 32 and 1024.")
    ] = None,
    seconds: Annotated[
        float, Option(metavar="S", min=0.01, max=3600, help="How long to time each line.")
    ] = 1,
    *,
    shared: EngineOptions,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    from rlexport.runtime.cpus import usable_cpus
    from rlexport.runtime.engines.registry import FRAMEWORKS
    from rlexport.runtime.local import fetch_bundle

    installed = (
        [name for name in FRAMEWORKS if find_spec(name)] if shared.precision == "float32" else shared.offering
    )
    threads = shared.threads or usable_cpus()
    every = [
        replace(shared, engine=name, device=place, threads=threads)
        for place in devices or _devices()
        for name in engines or installed
    ]
    bundle = fetch_bundle(artifact, policy)
    batches = _check_batches(bundle, batch)
    timings: list[Timing] = []
    failures: list[tuple[EngineOptions, Error]] = []
    for options in every:
        try:
            timings += _time_apart(bundle, options, batches, seconds)
        except Error as error:
            failures.append((options, error))
    if not timings:
        raise failures[0][1]
    if as_json:
        skipped = [
            {"engine": options.engine, "device": options.device, "code": error.code, "error": error.message}
            for options, error in failures
        ]
        about = {"artifact": bundle.spec.id, "policy": bundle.policy_id, "threads": threads}
        print_json({**about, "timings": [item._asdict() for item in timings], "skipped": skipped})
        return
    print(printable(f"Artifact {bundle.spec.id}, policy {bundle.policy_id}, CPU threads: {threads}"))
    print_table(
        ["engine", "device", "precision", "batch", "median ms", "p99 ms", "actions/s"], map(_cells, timings)
    )
    for options, cause in failures:
        print(paragraph(f"Skipped {options.engine} on {options.device}: {cause}"))


def _devices() -> list[str]:
    from rlexport.runtime.engines.gpus import list_gpus

    with suppress(Error):
        return ["cpu", *(gpu.device for gpu in list_gpus())]
    return ["cpu"]


def _check_batches(bundle: "Bundle", batches: list[int] | None) -> list[int]:
    import math

    most = max(1, _MOST_NUMBERS // sum(math.prod(item.shape) for item in bundle.policy.graphs["act"].inputs))
    if batches and max(batches) > most:
        raise Error("too-large", f"--batch {max(batches)} is past this policy's limit of {most}.")
    return batches or sorted({min(rows, most) for rows in (1, 32, 1024)})


def _time_apart(
    bundle: "Bundle", options: EngineOptions, batches: list[int], seconds: float
) -> "list[Timing]":
    """Time one engine in a process of its own, since a framework's threads and GPU memory would weigh on the next."""
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    from rlexport.runtime.timing import time_policy

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(time_policy, bundle, options, batches, seconds).result()
        except BrokenProcessPool as error:
            raise Error(
                "io", "The measuring process died. If memory ran out, try a smaller --batch."
            ) from error


def _cells(item: "Timing") -> list[str]:
    figures = [f"{item.median_ms:.3f}", f"{item.p99_ms:.3f}", f"{item.actions_per_second:,.0f}"]
    return [item.engine, item.device, item.precision, str(item.batch), *figures]
