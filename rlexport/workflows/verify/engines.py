"""An artifact's probes, on every engine and device that this machine has."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.runtime.engines.gpus import Gpu, list_gpus
from rlexport.runtime.engines.registry import FRAMEWORKS
from rlexport.runtime.engines.selection import start_engine
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import probe_differences


@dataclass(frozen=True)
class Probed:
    """The outcome of the probes on one engine and device.

    It has neither passed nor failed if it would not run the policy at all: then it can't answer wrongly.
    """

    engine: str
    device: str
    outcome: str
    passed: bool = False
    failed: bool = False


def probe_everywhere(bundle: Bundle) -> Iterator[Probed]:
    gpus: list[Gpu | None] = [None]
    with suppress(Error):  # There is no GPU.
        gpus += list_gpus()
    for gpu in gpus:
        device = gpu.device if gpu else "cpu"
        for name in FRAMEWORKS:
            try:
                engine = start_engine(name, bundle, EngineOptions(name, device), gpu)
            except Error as error:
                outcome = "not installed" if error.code == "needs-extra" else error.message
                yield Probed(name, device, outcome, failed=error.code in ("mismatch", "corrupt"))
            else:
                worst = max(probe_differences(bundle, engine).values())
                yield Probed(name, device, f"passed, largest difference {worst:.2g}", passed=True)
