"""Starting a worker process, under this Python or the user's, and talking to it.

Workers trace models, ask RLlib for its answers, host environments, play episodes and watch experiments.
`multiprocessing` would run the user's script again, and can start no other Python.
"""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from rlexport.errors import Code, Error, brief, import_extra
from rlexport.isolation.guest.channel import Channel
from rlexport.isolation.guest.errors import Refusal
from rlexport.storage.paths import StrPath

_LAUNCH = Path(__file__).with_name("guest") / "launch.py"
_QUIET = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
# The extra that brings each module.
_EXTRAS = {
    **dict.fromkeys(("h5py", "keras", "tensorflow", "tf_keras"), "tensorflow"),
    "ray": "ray",
    "torch": "torch",
}
_SECONDS_TO_END = 5
_TAIL_LINES = 14


class Worker:
    """A child process that runs one function. `guest/channel.py` is its other end.

    Args:
        name: Starts the message if it dies.
        python: The user's interpreter. Only guest code can run there.
        label: Starts each of its log records and errors.
        path: Its `sys.path`, for code that is not guest code.
        output: A file for what it prints, which otherwise goes to stderr.
    """

    def __init__(
        self,
        name: str,
        python: StrPath | None = None,
        *,
        label: str = "",
        path: list[str] | None = None,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        interpreter = find_python(python)
        try:
            self._process = subprocess.Popen(
                [interpreter, _LAUNCH, *(path or ())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**os.environ, **(environment or {})},
            )
        except OSError as error:
            raise Error(
                "bad-argument", f"{brief(interpreter, 200)} does not run: {error.strerror}."
            ) from error
        assert self._process.stdin and self._process.stdout
        self._incoming, self._outgoing = self._process.stdout, self._process.stdin
        self._name, self._label = name, label
        self.channel = Channel(self._incoming, self._outgoing, awaits_greeting=True)

    @classmethod
    def running(cls, task: bytes, name: str, label: str = "") -> Self:
        """Start what `pack` made under this Python, with the worker's Channel as its first argument."""
        worker = cls(name, label=label, path=list(map(str, sys.path)))
        worker.channel.send("converse", (f"{__name__}:run_packed", [task]))
        return worker

    def receive(self) -> tuple[str, Any]:
        """Return the next message that is no log record. The worker's error, or its death, is raised."""
        while True:
            kind, content = self.channel.receive()
            if kind == "log":
                replay_log(content, self._label)
            elif kind == "error":
                raise Error(content[0], self._label + content[1])
            elif kind == "closed":
                raise WorkerDied(
                    "code-failed", f"{self._name} ended with status {self.stop()} before it was done."
                )
            else:
                return kind, content

    def stop(self, seconds: float = _SECONDS_TO_END) -> int:
        """End its input, and return its exit status. One that has not ended after `seconds` is killed."""
        with suppress(OSError):
            self._outgoing.close()
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def close(self) -> None:
        """Stop it and free its pipes. Call this from the thread that receives."""
        self.stop()
        self._incoming.close()


class WorkerDied(Error):
    """A worker ended without an answer."""


def call_guest(
    function: str,
    argument: Any,
    *,
    python: StrPath | None,
    purpose: str,
    environment: Mapping[str, str] | None = None,
    answer: Callable[[Any], Any] | None = None,
) -> Any:
    """Return what a guest function, such as ".tracing.trace:main", returns in a worker that answers once.

    `purpose` starts the messages: "Tracing the model". What the worker prints is shown only if it dies. With
    `answer`, the function gets a second argument with which it can call that.
    """
    variables = {**_QUIET, **(environment or {})}
    with (
        tempfile.TemporaryFile() as output,
        closing(Worker(purpose, python, environment=variables, output=output)) as worker,
    ):
        try:
            worker.channel.send("consult" if answer else "call", (function, [argument]))
            kind, content = worker.receive()
            while answer and kind == "question":
                worker.channel.send("answer", answer(content))
                kind, content = worker.receive()
        except WorkerDied:
            output.seek(0)
            raise Error(
                "code-failed",
                f"{purpose} ended with status {worker.stop()} and no result, under {find_python(python)}. That "
                f"must be Python 3.7 or later, with NumPy. Its last output:\n"
                f"{_tail(output.read().decode(errors='replace'))}",
            ) from None
        except KeyboardInterrupt:
            worker.stop(0)
            raise
    if kind == "crash":
        raise _crash(purpose, python, *content)
    return content


@contextmanager
def refusals_as_errors() -> Iterator[None]:
    """Raise a Refusal as an Error, for guest code that runs in this process."""
    try:
        yield
    except Refusal as refusal:
        raise Error(cast(Code, refusal.code), str(refusal)) from None


def find_python(python: StrPath | None) -> str:
    """Return the interpreter that a path, a command or an environment's folder names.

    Links are not resolved, since they choose the virtual environment.
    """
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


def pack(function: Callable[..., None], *arguments: Any) -> bytes:
    """Pickle a call for another process. Lambdas, and what a script or notebook defines, go by value."""
    cloudpickle = import_extra("cloudpickle", "eval", "Working in another process")
    try:
        return bytes(cloudpickle.dumps((function, arguments)))
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise Error(
            "bad-argument",
            f"The environment or an option can't be sent to another process: {error}. "
            "Name the environment as MODULE:CALLABLE.",
        ) from error


def run_packed(channel: Any, task: bytes) -> None:
    """Make the call that `pack` pickled, and send back any Error."""
    try:
        function, arguments = pickle.loads(task)
    except ImportError as error:
        channel.send("error", ("not-found", f"The environment's code does not import here: {error}."))
        return
    try:
        function(channel, *arguments)
    except Error as error:
        channel.send("error", (error.code, error.message))


def replay_log(fields: dict[str, Any], label: str) -> None:
    """Hand another process's log record to this one's handlers."""
    logging.getLogger(fields["name"]).handle(logging.makeLogRecord({**fields, "msg": label + fields["msg"]}))


def _crash(purpose: str, python: StrPath | None, traceback: str, missing: str | None) -> Error:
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
