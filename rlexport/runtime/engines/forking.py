"""Engines in a forked process, which has its parent's thread pools and none of their threads."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from rlexport.errors import Error
from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.base import Engine, RowCall
from rlexport.runtime.engines.registry import ENGINES
from rlexport.runtime.options import EngineOptions

_GPU = "CUDA"
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_started: set[str] = set()  # The engines' names, and _GPU, in this process or its ancestors.
_inherited: set[str] = set()


def register(engine: Engine) -> None:
    _engines.add(engine)
    _started.update([engine.name] if engine.device == "cpu" else [engine.name, _GPU])


def options_that_work(name: str, options: EngineOptions, on_gpu: bool) -> EngineOptions:
    """Return options with which this engine runs in this process, or raise an Error where it would hang."""
    outcome = ENGINES[name].after_fork if name in _inherited else "works"
    if (on_gpu and _GPU in _inherited) or outcome == "hangs":
        raise Error(
            "no-device" if on_gpu else "unsupported",
            f"{_GPU if on_gpu else name} can't run in a process forked from one that used it. "
            "Load the policy after the fork only, or use multiprocessing's `spawn` start method.",
        )
    return replace(options, threads=1) if outcome == "one thread" else options


class Restarting(Engine):
    """Stands in for an inherited engine, and starts a new one when it is first used. Most children never use it."""

    def __init__(self, inherited: Engine, start: Callable[[], Engine]) -> None:
        self.name, self.device, self.precision = inherited.name, inherited.device, inherited.precision
        self._start = start
        self._engine: Engine | None = None

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._started().run(graph, inputs)

    def row_call(self, graph: GraphName) -> RowCall:
        return self._started().row_call(graph)

    def _started(self) -> Engine:
        self._engine = self._engine or self._start()
        return self._engine


def _after_fork() -> None:
    _inherited.update(_started)
    for engine in _engines:
        # Never freed, not even at exit: its pool's destructor would wait for threads that are not there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


def after_fork(function: Callable[[], None]) -> None:
    """Call a function in each forked child. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


after_fork(_after_fork)
