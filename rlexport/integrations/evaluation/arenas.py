"""Opening the environment, here or under another Python."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import numpy as np

from rlexport.exporter.tracing.child import find_python
from rlexport.exporter.tracing.exchange import Refusal
from rlexport.formats.errors import Code, Error
from rlexport.integrations.children import Child
from rlexport.integrations.evaluation.options import Options
from rlexport.integrations.portable.arena import Arena, checked_env


class _Hosted:
    """Has Arena's methods, and runs them in the child."""

    def __init__(self, child: Child) -> None:
        self._child = child

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            self._child.send(method, arguments)
            return self._child.receive()[1]

        return call


def made_env(source: str) -> Any:
    """Make one environment in this process."""
    try:
        return checked_env(source, {}, 0)
    except Refusal as refusal:
        raise Error(cast(Code, refusal.code), str(refusal)) from None


@contextmanager
def open_arena(options: Options) -> Iterator[Arena]:
    arguments = options.env, dict(options.env_config or {}), int(options.seed), int(options.max_steps)
    if options.python is not None:
        with closing(Child.hosting(find_python(options.python))) as child:
            child.send("open", (options.log_level, arguments))
            yield cast(Arena, _Hosted(child))
        return
    callers = random.getstate(), np.random.get_state()
    try:
        with closing(Arena(*arguments)) as arena:
            yield arena
    except Refusal as refusal:
        raise Error(cast(Code, refusal.code), str(refusal)) from None
    finally:
        random.setstate(callers[0])
        np.random.set_state(callers[1])
