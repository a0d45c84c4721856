"""How fast a policy is, which decides where its batches run and how large they get."""

import time
from contextlib import suppress

import numpy as np

from rlexport.formats.samples import sample
from rlexport.runtime.runner import Runner

# The longest that a batch may hold up the event loop, in seconds. For less, a thread costs more than it frees.
_LOOP_BUDGET = 0.001
# Longer than a loading thread waits for the interpreter's lock while the loop is busy.
_SURELY_SLOW = 0.02
_TIMED_ROWS = 16


class Pace:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        observation = sample(runner.spec.observation_space, np.random.default_rng(0))
        self._step = runner.step_inputs(observation, runner.initial_state, None, False, None)
        # However quick a GPU is, a batch may have to wait for a reload, another model or another process.
        self._known = runner.engine.device != "cpu" or self._seconds(1) > _SURELY_SLOW
        self.quick_rows = 0  # The largest batch for the event loop.

    @property
    def merged_rows(self) -> int:
        """Larger batches are no faster, and the engine would keep their memory."""
        return 256 if self.quick_rows or self._runner.engine.device != "cpu" else 8

    def measure(self) -> None:
        """Call it on the event loop, where no other thread distorts the time. Only the first call counts."""
        if not self._known:
            self._known = True
            with suppress(Exception):  # The request's own batch meets a broken engine too, and reports it.
                if self._seconds(1) <= _LOOP_BUDGET:
                    self.quick_rows = max(1, int(_LOOP_BUDGET * _TIMED_ROWS / self._seconds(_TIMED_ROWS)))

    def _seconds(self, rows: int) -> float:
        inputs = [np.stack([array] * rows) for array in self._step]
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._runner.run_batch(inputs, False, False)
            times.append(time.perf_counter() - start)
        return min(times)
