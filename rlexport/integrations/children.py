"""Child processes that talk back: evaluation workers, an environment's own Python, the background watcher.

`multiprocessing` would run the user's script again, and can start no other Python.
"""

import logging
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rlexport.formats.errors import Error, brief, import_extra
from rlexport.integrations.portable.channel import Channel, parent_channel

_OWN = "import sys; sys.path[:] = sys.argv[1:]; from rlexport.integrations.children import main; main()"
# The package gets another name there, so that its __init__ and any installed release stay out of it.
_FOREIGN = (
    "import sys, types; del sys.path[0]; sys.dont_write_bytecode = True; "
    "package = sys.modules['_rlexport'] = types.ModuleType('_rlexport'); package.__path__ = sys.argv[1:]; "
    "from _rlexport.integrations.portable.host import main; main()"
)
_SECONDS_TO_END = 5


class Child:
    """`name` starts the message if it dies, and `label` each of its log records."""

    def __init__(self, command: list[str], name: str, label: str = "") -> None:
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            raise Error(
                "bad-argument", f"{brief(command[0], 200)} does not run: {error.strerror}."
            ) from error
        assert self._process.stdin and self._process.stdout
        self._pipes = self._process.stdout, self._process.stdin
        self._channel, self._name, self._label = Channel(*self._pipes), name, label
        self.send = self._channel.send

    @classmethod
    def running(cls, task: bytes, name: str, label: str = "") -> Self:
        """Call what `pack` made, under this Python, with the child's Channel as the first argument."""
        child = cls([sys.executable, "-c", _OWN, *map(str, sys.path)], name, label)
        child.send("task", task)
        return child

    @classmethod
    def hosting(cls, python: str) -> Self:
        """Run portable/host.py under another Python."""
        name = f"The environment's process under {python}, which must be Python 3.7 or later with NumPy,"
        return cls([python, "-c", _FOREIGN, str(Path(__file__).parents[1])], name)

    def receive(self) -> tuple[str, Any]:
        """The next message that is no log record. The child's error, or its death, is raised."""
        while True:
            kind, content = self._channel.receive()
            if kind == "log":
                replay_log(content, self._label)
            elif kind == "error":
                raise Error(content[0], self._label + content[1])
            elif kind == "closed":
                raise Error(
                    "code-failed", f"{self._name} ended with status {self.stop()} before it was done."
                )
            else:
                return kind, content

    def stop(self) -> int:
        """A child ends when its input does. One that is stuck is killed."""
        with suppress(OSError):
            self._pipes[1].close()
        try:
            return self._process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def close(self) -> None:
        """Call it from the thread that receives."""
        self.stop()
        self._pipes[0].close()


def pack(function: Callable[..., None], *arguments: Any) -> bytes:
    """Lambdas, and what a script or notebook defines, go by value."""
    cloudpickle = import_extra("cloudpickle", "eval", "Working in another process")
    try:
        return bytes(cloudpickle.dumps((function, arguments)))
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise Error(
            "bad-argument",
            f"The environment or an option can't be sent to another process: {error}. "
            "Name the environment as MODULE:CALLABLE.",
        ) from error


def run_packed(task: bytes, channel: Any) -> None:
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
    """Hand another process's record to this one's handlers."""
    logging.getLogger(fields["name"]).handle(logging.makeLogRecord({**fields, "msg": label + fields["msg"]}))


def main() -> None:
    channel = parent_channel()
    kind, task = channel.receive()
    if kind == "task":
        run_packed(task, channel)
