"""Everything that a GPU must pass, in one command: python -m benchmarks.gpu_check

It runs `rlexport doctor`, the GPU tests, a server under load through reloads, and the benchmark, and writes
one file of results. It needs neither the network nor Ray: see docs/contributing.md. Without a GPU it runs on the CPU.
This module imports only the standard library, since the rest may still be in wheels.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).parent.parent
WHEELS = ROOT / "build" / "wheels" / f"{sys.version_info.major}.{sys.version_info.minor}"
# The most seconds for each step. Together they stay under eight minutes.
LIMITS = {"doctor": 60, "tests": 200, "server": 80, "benchmark": 130}
KEPT_CHARACTERS = 20_000


class Check:
    """Runs each step in a process of its own, and saves the results after each."""

    def __init__(self, output, scratch):
        self.output, self.scratch = output, scratch
        self.results = {
            "passed": False,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "python": platform.python_version(),
            "device": None,
            "steps": {},
        }

    def save(self):
        self.output.write_text(json.dumps(self.results, indent=1) + "\n")

    def run(self, device, wheels):
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.scratch / "site")
        device = self.results["device"] = self.choose_device(device)
        parallel = ["-p", "xdist.plugin", "-n", "auto", "--maxprocesses", "4"]
        self.step("tests", "pytest", "-q", "-m", "gpu", *parallel, "--durations", "5")
        self.step("server", "benchmarks.reloading", "--device", device, "--json", self.scratch / "server")
        brief = ["--sizes", 1, 16, "--seconds", 0.1] if device == "cpu" else []
        self.step(
            "benchmark", "benchmarks.gpu", "--device", device, "--json", self.scratch / "benchmark", *brief
        )
        self.results["passed"] = all(step["passed"] for step in self.results["steps"].values())

    def choose_device(self, wanted):
        """Return `cuda` or `cpu`. A GPU that torch can't use is an error, since the tests would only skip."""
        step = self.step("doctor", "rlexport", "doctor", "--json")
        if not step["passed"]:
            raise SystemExit(
                "rlexport does not start. On a machine with a network, run `make gpu-wheels` first."
            )
        report = step["results"] = json.loads(step.pop("output"))
        device = wanted or ("cuda" if report["cards"] else "cpu")
        for found in report["engines"]:
            if found["engine"] == "torch" and found["device"] in (device, f"{device}:0") and found["problem"]:
                raise SystemExit(found["problem"])
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return device

    def step(self, name, *arguments):
        print(f"== {name}", flush=True)
        start = time.monotonic()
        status, output, errors = self.run_module(arguments, LIMITS[name])
        step = {"passed": status == 0, "seconds": round(time.monotonic() - start, 1)}
        if status is None:
            errors += f"\nStopped after {LIMITS[name]} seconds."
        step |= {"output": output[-KEPT_CHARACTERS:], "errors": errors[-KEPT_CHARACTERS:]}
        if (self.scratch / name).exists():
            step["results"] = json.loads((self.scratch / name).read_text())
        self.results["steps"][name] = step
        self.save()
        if name != "doctor" or status != 0:
            print(step["output"], step["errors"], sep="", flush=True)
        return step

    def run_module(self, arguments, seconds):
        """Return the exit status, which is None past the time limit, then stdout and stderr."""
        paths = [self.scratch / "site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A warning from one of the machine's would stop the tests.
        }
        logs = [self.scratch / "stdout", self.scratch / "stderr"]
        with open(logs[0], "wb") as stdout, open(logs[1], "wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=environment,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):  # With any server that it started.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, *(log.read_text(errors="replace") for log in logs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default cuda, if there is a GPU")
    parser.add_argument(
        "--wheels", type=Path, default=WHEELS, help="the folder that `make gpu-wheels` filled"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check.json")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The check was terminated."))
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options.output, Path(scratch))
        check.save()
        try:
            check.run(options.device, options.wheels)
        except BaseException as error:
            check.results["error"] = str(error) or type(error).__name__
            raise
        finally:
            check.results["seconds"] = round(time.monotonic() - start, 1)
            check.save()
            print(f"The results are in {options.output}.")
    if failed := [name for name, step in check.results["steps"].items() if not step["passed"]]:
        sys.exit(f"Failed: {', '.join(failed)}.")
    print(
        "Passed on the GPU." if check.results["device"] == "cuda" else "Passed on the CPU. No GPU was used."
    )


if __name__ == "__main__":
    main()
