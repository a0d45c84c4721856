"""An Arena in a child process, which answers its parent's calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...exporter.tracing.exchange import Refusal
from .arena import Arena
from .channel import forward_logs, parent_channel


def main() -> None:
    channel = parent_channel()
    log_level, arguments = channel.receive()[1]
    forward_logs(channel.send, log_level)
    arena = Arena(*arguments)
    try:
        while True:
            method, arguments = channel.receive()
            if method == "closed":
                return
            channel.send("result", _plain(getattr(arena, method)(*arguments)))
    except Refusal as refusal:
        channel.send("error", (refusal.code, str(refusal)))
    finally:
        arena.close()


def _plain(value: Any) -> Any:
    """The parent can't import the environment's own classes."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        return str(value)
    return array if array.ndim else array.item()
