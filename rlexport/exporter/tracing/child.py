"""Running one of this package's scripts in a child process, under any Python."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlexport.exporter.tracing import exchange
from rlexport.formats.errors import Error, brief

Python = str | os.PathLike[str] | None

_QUIET = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_EXTRAS = {
    "h5py": "tensorflow",
    "keras": "tensorflow",
    "ray": "ray",
    "tensorflow": "tensorflow",
    "tf_keras": "tensorflow",
    "torch": "torch",
}
_TAIL_LINES = 14


def run_script(
    module: str, request: Any, *, python: Python, purpose: str, environment: Mapping[str, str] | None = None
) -> Any:
    """What `main(request)` of a module returns, such as "scripts.trace" for tracing/scripts/trace.py.

    `purpose` starts the messages: "Tracing the model". The child's own output is shown only if it crashes.
    """
    interpreter = find_python(python)
    with tempfile.TemporaryDirectory(prefix="rlexport-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        exchange.write(folder / "request", request)
        with (folder / "log").open("wb") as log:
            try:
                status = subprocess.run(
                    [interpreter, Path(__file__).with_name("launch.py"), module, folder],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **_QUIET, **(environment or {})},
                    check=False,
                ).returncode
            except OSError as error:
                raise Error(
                    "bad-argument", f"{brief(interpreter, 200)} does not run: {error.strerror}."
                ) from error
        if not (folder / "result.json").exists():
            output = _tail((folder / "log").read_text(encoding="utf-8", errors="replace"))
            raise Error(
                "code-failed",
                f"{purpose} ended with status {status} and no result, under {interpreter}. "
                f"That must be Python 3.7 or later, with NumPy. Its last output:\n{output}",
            )
        answer = exchange.read(folder / "result")
    if "result" in answer:
        return answer["result"]
    if "code" in answer:
        raise Error(answer["code"], answer["message"])
    raise _failure(purpose, python, answer["traceback"], answer["missing"])


def find_python(python: Python) -> str:
    """An interpreter from a path, a command's name or an environment's folder. Links stay: they choose the venv."""
    if python is None:
        return sys.executable
    given = Path(python).expanduser()
    inside = [given / name for name in ("bin/python", "Scripts/python.exe", "python.exe")]
    for candidate in inside if given.is_dir() else [os.path.expanduser(python)]:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise Error(
        "not-found",
        f"--python {brief(os.fspath(python), 200)} is neither a Python executable nor an environment's folder.",
    )


def _failure(purpose: str, python: Python, traceback: str, missing: str | None) -> Error:
    elsewhere = "name the training environment with --python PATH"
    if python is None and missing in _EXTRAS:
        return Error(
            "needs-extra",
            f"{purpose} needs {missing}, which is not installed. Install rlexport's `{_EXTRAS[missing]}` extra "
            f"(pip install '.[{_EXTRAS[missing]}]' in its source folder), or {elsewhere}.",
        )
    advice = "" if python else f"\nIf this needs other packages or an older Ray, {elsewhere}."
    return Error("code-failed", f"{purpose} failed:\n{_tail(traceback)}{advice}")


def _tail(text: str) -> str:
    lines = text.rstrip().splitlines()[-_TAIL_LINES:]
    return "\n".join("  " + "".join(filter(str.isprintable, line[:400])) for line in lines)
