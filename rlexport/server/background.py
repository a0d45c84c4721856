"""Work that must not hold up the event loop: a large request's, and looking at a disk that may hang."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_LOOK = "rlexport-look"
# Seconds between two looks, however many requests ask for one. A slow look adds to it.
_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class Stage:
    """One stage of answering a request. Heavy requests take turns on its thread, which bounds their memory."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"rlexport-{name}")

    async def __call__(self, is_heavy: bool, function: Callable[..., T], *arguments: Any) -> T:
        if not is_heavy:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


# Apart, so that a decoded body never waits in memory behind others that are still compressed.
decoding, computing = Stage("decoding"), Stage("computing")


class Look:
    """A look at a folder, one at a time, each on a thread that nothing has to wait for."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._thread: threading.Thread | None = None
        self._began = self._last_whole = self._rested = -math.inf

    @property
    def seconds(self) -> float:
        """How long the current look has taken, or 0 if there is none."""
        return time.monotonic() - self._began if self.is_running else 0

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        if not self.is_running:
            self._began = time.monotonic()
            self._thread = threading.Thread(target=self._run, name=_LOOK, daemon=True)
            self._thread.start()

    def block(self, is_hung: Callable[[], bool]) -> None:
        """Look once, before there is an event loop."""
        self.start()
        while self._thread and self.is_running and not is_hung():
            self._thread.join(0.1)

    async def wait(self, seconds: float) -> None:
        """Return when the current look has ended, or has taken this long."""
        while self.is_running and self.seconds < seconds:
            await _pause(self.seconds)

    async def anew(self, is_hung: Callable[[], bool]) -> bool:
        """Wait for a look that begins after this call. Return whether it has ended."""
        asked = time.monotonic()
        while self._last_whole < asked:
            if is_hung():
                return False
            if time.monotonic() >= self._rested:
                self.start()
            await _pause(time.monotonic() - asked)
        return True

    def _run(self) -> None:
        try:
            self._function()
        except Exception:  # What is loaded keeps serving.
            logging.getLogger("rlexport").exception("A look at the model folders failed")
        now = time.monotonic()
        self._rested = now + min(_PAUSE + 2 * (now - self._began), _LONGEST_PAUSE)
        self._last_whole = self._began


async def _pause(waited: float) -> None:
    """Sleep before asking again. A callback for each waiter would pile up on a look that never ends."""
    await asyncio.sleep(min(0.001 + waited / 8, 0.1))


def is_looking() -> bool:
    return any(thread.name == _LOOK for thread in threading.enumerate())
