"""Choosing an engine and a device."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle
from rlexport.runtime.engines import forking
from rlexport.runtime.engines.base import Engine
from rlexport.runtime.engines.gpus import Gpu, NoGpuError, find_gpu, list_gpus
from rlexport.runtime.engines.memory import is_out_of_memory, no_memory
from rlexport.runtime.engines.registry import ENGINES, FRAMEWORKS
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import replay_probes, report_changed_actions

NO_GPU_FOUND = "No GPU was found, so policies run on the CPU."
_log = logging.getLogger("rlexport")


def open_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    """Return a warm engine that has passed the artifact's probes."""
    gpus = gpus_to_try(options)
    failures: list[Error] = []
    engine = _first(bundle, options, gpus, failures)
    if engine is None and not options.device.startswith("cuda"):
        if gpus:
            _log_once(logging.WARNING, f"A policy runs on the CPU, and not on the GPU. {_reasons(failures)}")
        failures = []
        engine = _first(bundle, options, [None], failures)
    if engine is None:
        # A framework that is merely not installed is the least telling cause.
        telling = next((error for error in failures if error.code != "needs-extra"), failures[0])
        raise telling if len(failures) == 1 else Error(telling.code, _reasons(failures, "\n"))
    why = _reasons(failures) or "It passed the probes."
    _log.info("%s runs on %s, %s. %s", brief(bundle.policy_id), engine.name, engine.device, why)
    if engine.precision != options.precision:
        text = "%s on %s has no %s for this policy: it runs in float32."
        _log.warning(text, engine.name, engine.device, options.precision)
    elif engine.precision != "float32":
        report_changed_actions(
            bundle, engine, start_engine(FRAMEWORKS[0], bundle, EngineOptions(threads=1), None)
        )
    return engine


def gpus_to_try(options: EngineOptions) -> list[Gpu]:
    """Return the GPUs that the options allow, this worker's own first. Where `auto` finds none, say so once."""
    if options.device == "cpu" or options.needs_cpu:
        return []
    if options.device != "auto":
        return [find_gpu(options.device, options.worker)]
    try:
        gpus = list_gpus()
    except NoGpuError:
        _log_once(logging.INFO, NO_GPU_FOUND)
        return []
    except Error as error:
        _log_once(logging.WARNING, f"Policies run on the CPU. {error}")
        return []
    own = options.worker % len(gpus)
    return gpus[own:] + gpus[:own]


def start_engine(name: str, bundle: Bundle, options: EngineOptions, gpu: Gpu | None) -> Engine:
    """Start this engine on this device and replay the probes, or raise an Error."""
    device = gpu.device if gpu else "cpu"
    options = forking.options_that_work(name, options, gpu is not None)
    if name not in options.offering:
        options = replace(options, precision="float32")
    try:
        module = import_module(f"{__package__}.{ENGINES[name].module}")
        engine: Engine = getattr(module, ENGINES[name].class_name)(bundle, options, gpu)
        forking.register(engine)
        replay_probes(bundle, engine)
    except Error:
        raise
    except Exception as error:  # Each framework has exceptions of its own.
        if is_out_of_memory(error):
            raise no_memory(device) from error
        raise Error(
            "no-device" if gpu else "unsupported",
            f"{name} on {device} can't start ({brief(str(error), 300)}): use another engine or device.",
        ) from error
    return engine


def _first(
    bundle: Bundle, options: EngineOptions, gpus: Sequence[Gpu | None], failures: list[Error]
) -> Engine | None:
    for gpu in gpus:
        order = sorted(FRAMEWORKS, key=lambda name: ENGINES[name].gpu_rank or 0) if gpu else FRAMEWORKS
        for name in order if options.engine == "auto" else [options.engine]:
            try:
                return start_engine(name, bundle, options, gpu)
            except Error as error:
                # A copy, since the traceback would keep the failed engine's memory.
                failures.append(Error(error.code, error.message))
                if gpu is None and error.code not in ("unsupported", "needs-extra"):
                    return None  # On the CPU the fault is the artifact's, and no other engine would help.
    return None


def _reasons(errors: Sequence[Error], separator: str = " ") -> str:
    return separator.join(dict.fromkeys(error.message for error in errors))


@cache
def _log_once(level: int, message: str) -> None:
    """Log a fact about the machine, which is the same for every policy and every reload."""
    _log.log(level, "%s", message)
