"""The wire format between rlexport and a worker, over the worker's standard streams, and the worker's side of it.

A message is a pickle of its kind and its content. Both ends run with the user's rights, and neither passes on a
pickle from a checkpoint.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from .errors import Refusal, user_traceback

# What a worker writes first. A wrapper script or a .pth file may have printed something before it.
_GREETING = b"rlexport channel\n"
_GUEST_NAMES = ("rlexport.isolation.guest.", "_rlexport.")


class _Writer(pickle.Pickler):
    def persistent_id(self, item: Any) -> Any:
        # NumPy 1 can't read what NumPy 2 pickles.
        if isinstance(item, (np.ndarray, np.generic)) and not item.dtype.hasobject:
            return item.dtype.str, item.shape if isinstance(item, np.ndarray) else None, item.tobytes()
        return None


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for prefix in _GUEST_NAMES:  # Each end knows this package by another name.
            if module.startswith(prefix):
                return super().find_class(f"{__package__}.{module[len(prefix) :]}", name)
        return super().find_class(module, name)

    def persistent_load(self, stored: Any) -> Any:
        dtype, shape, data = stored
        array = np.frombuffer(data, dtype)
        return array[0] if shape is None else array.reshape(shape).copy()


class Channel:
    """A message is a kind and its content. Any thread may send."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], awaits_greeting: bool = False) -> None:
        self._incoming, self._outgoing, self._lock = incoming, outgoing, threading.Lock()
        self._awaits_greeting = awaits_greeting

    def send(self, kind: str, content: Any = None) -> None:
        """Send a message.

        Where the other side is gone, the next `receive` tells.
        """
        whole = io.BytesIO()
        _Writer(whole, protocol=4).dump((kind, content))
        with self._lock:
            try:
                self._outgoing.write(whole.getbuffer())
                self._outgoing.flush()
            except (OSError, ValueError):
                return

    def receive(self) -> tuple[str, Any]:
        """Return the next message. Its kind is "closed" once the other side is gone."""
        try:
            while self._awaits_greeting:
                line = self._incoming.readline()
                self._awaits_greeting = bool(line) and not line.endswith(_GREETING)
            kind, content = _Reader(self._incoming).load()
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            return "closed", None
        return kind, content

    def ask(self, question: Any) -> Any:
        """Return the other side's answer."""
        self.send("question", question)
        return self.receive()[1]


def serve() -> None:
    """Run the function that the first message names as MODULE:NAME, where a leading dot means this package.

    For the kind "call", its result or its traceback is sent back. For "consult" likewise, and its last argument
    is `Channel.ask`. For "converse", it gets the Channel as its first argument, and sends what it likes.
    """
    channel = _parent_channel()
    kind, content = channel.receive()
    if kind == "closed":
        return
    if kind != "converse":
        _collect_less()
    module, _, name = content[0].partition(":")
    try:
        function = getattr(importlib.import_module(module, __package__), name)
        if kind == "call":
            channel.send("result", function(*content[1]))
        elif kind == "consult":
            channel.send("result", function(*content[1], channel.ask))
        else:
            function(channel, *content[1])
    except Refusal as refusal:
        channel.send("error", (refusal.code, str(refusal)))
    except BaseException as error:
        if kind == "converse":
            raise
        channel.send(
            "crash", (user_traceback(error), error.name if isinstance(error, ModuleNotFoundError) else None)
        )


def _collect_less() -> None:
    """Collect garbage rarely, and not at the exit.

    A worker that answers once spends most of its time importing frameworks, and a third of that on collections.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _parent_channel() -> Channel:
    """Take the standard streams for messages. What the worker prints goes to stderr from here on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then ends this one.
    os.write(1, _GREETING)
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return channel


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: getattr(record, name) for name in ("name", "levelno", "pathname", "lineno")}
            self._send("log", {**fields, "levelname": record.levelname, "msg": self.format(record)})
        except Exception:
            self.handleError(record)


def forward_logs(send: Callable[[str, Any], None], level: int) -> None:
    """Send this process's log records and warnings on, as text with any traceback."""
    logging.root.handlers[:] = [_Forwarder(send)]
    logging.root.setLevel(level)
    logging.captureWarnings(True)
