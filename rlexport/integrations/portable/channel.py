"""Messages between a process and a child that it started, over the child's standard streams."""

from __future__ import annotations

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


class _Writer(pickle.Pickler):
    def persistent_id(self, item: Any) -> Any:
        # NumPy 1 can't read what NumPy 2 pickles.
        if isinstance(item, (np.ndarray, np.generic)) and not item.dtype.hasobject:
            return item.dtype.str, item.shape if isinstance(item, np.ndarray) else None, item.tobytes()
        return None


class _Reader(pickle.Unpickler):
    def persistent_load(self, stored: Any) -> Any:
        dtype, shape, data = stored
        array = np.frombuffer(data, dtype)
        return array[0] if shape is None else array.reshape(shape).copy()


class Channel:
    """A message is a kind and its content. Any thread may send."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing, self._lock = incoming, outgoing, threading.Lock()

    def send(self, kind: str, content: Any = None) -> None:
        """Where the other side is gone, the next `receive` tells."""
        whole = io.BytesIO()
        _Writer(whole, protocol=4).dump((kind, content))
        with self._lock:
            try:
                self._outgoing.write(whole.getvalue())
                self._outgoing.flush()
            except (OSError, ValueError):
                return

    def receive(self) -> tuple[str, Any]:
        """The kind is "closed" once the other side is gone."""
        try:
            kind, content = _Reader(self._incoming).load()
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            return "closed", None
        return kind, content


def parent_channel() -> Channel:
    """Take the standard streams for messages. What the child prints goes to stderr from here on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then ends this one.
    del sys.argv[1:]  # Training scripts often parse their arguments on import.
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
