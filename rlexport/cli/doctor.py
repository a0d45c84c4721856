"""`rlexport doctor`."""

import platform
from typing import Annotated

from typer import Exit, Option

import rlexport
from rlexport.cli.terminal import print_json, print_table, printable


def doctor(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    from rlexport.runtime.cpus import usable_cpus
    from rlexport.runtime.doctor import examine
    from rlexport.runtime.engines.gpus import NoGpuError
    from rlexport.runtime.engines.selection import NO_GPU_FOUND

    gpus, no_gpus, findings = examine()
    python, system = platform.python_version(), f"{platform.system()} {platform.machine()}"
    if as_json:
        print_json(
            {
                "rlexport": rlexport.__version__,
                "python": python,
                "system": system,
                "cpus": usable_cpus(),
                "cards": [{"device": gpu.device, "name": gpu.name, "memory": gpu.memory} for gpu in gpus],
                "engines": [{**found._asdict(), "works": found.problem is None} for found in findings],
            }
        )
    else:
        print(f"rlexport {rlexport.__version__}, Python {python}, {system}, usable cores: {usable_cpus()}")
        for gpu in gpus:
            print(printable(f"{gpu.device} is {gpu.name}, with {gpu.memory / 2**30:.1f} GiB"))
        if isinstance(no_gpus, NoGpuError):
            print(f"{NO_GPU_FOUND} If there is one, `--device cuda` says what hides it.")
        elif no_gpus:
            print(printable(no_gpus.message))
        rows = [
            (found.engine, found.version or "-", found.device, found.problem or "works")
            for found in findings
            if found.device != "cuda"
        ]
        print_table(["engine", "version", "device", "state"], rows)
    if all(found.problem for found in findings):
        raise Exit(1)
