"""An artifact that is checked, warmed and ready for requests."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlexport.formats.artifact import read_bundle
from rlexport.formats.errors import Error
from rlexport.formats.samples import sample
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Spec
from rlexport.runtime.runner import Outputs, Runner
from rlexport.server.batching import Batcher
from rlexport.server.metrics import Metrics
from rlexport.server.settings import Settings

# The longest that a batch may hold up the event loop, in seconds. For less, a thread costs more than it frees.
_LOOP_BUDGET = 0.001
_TIMED_ROWS = 16


class ServedPolicy:
    def __init__(
        self, model: str, version: str, runner: Runner, settings: Settings, metrics: Metrics
    ) -> None:
        self.model, self.version, self.runner = model, version, runner
        self._max_batch = settings.max_batch
        counts = metrics.for_policy(model, runner.bundle.policy_id)
        self._batcher = Batcher(runner, _quick_rows(runner), settings.max_queue, counts)

    def run(self, inputs: Sequence[Array], explore: bool, value: bool) -> "asyncio.Future[Outputs]":
        """Run one or more checked steps. The inputs have a batch axis."""
        check_batch_size(len(inputs[0]), self._max_batch)
        return self._batcher.submit(inputs, explore, value)


class ServedVersion:
    def __init__(
        self, model: str, label: str, folder: Path, spec: Spec, settings: Settings, metrics: Metrics
    ) -> None:
        self.label, self.spec = label, spec
        assumed = [item.message for policy in spec.policies.values() for item in policy.assumptions]
        self.assumptions = list(dict.fromkeys(assumed))
        if settings.strict and assumed:
            raise Error(
                "strict",
                f"{folder} rests on assumptions, which --strict refuses: {' '.join(self.assumptions)} "
                "`rlexport inspect` shows how to settle them.",
            )
        self.policies = {
            name: ServedPolicy(
                model, label, Runner(read_bundle(folder, name, spec), settings.engine), settings, metrics
            )
            for name in spec.policies
        }
        self.engine = next(iter(self.policies.values())).runner.engine

    def policy(self, wanted: str | None) -> ServedPolicy:
        return self.policies[self.spec.choose_policy(wanted)]


def check_batch_size(rows: int, limit: int) -> None:
    if rows > limit:
        raise Error(
            "too-large", f"The batch has {rows} observations, and the limit is {limit}. Send it in parts."
        )


def _quick_rows(runner: Runner) -> int:
    """Warm the policy, and find how many rows it runs within the loop's budget."""
    observation = sample(runner.spec.observation_space, np.random.default_rng(0))
    step = runner.step_inputs(observation, runner.initial_state, None, False, None)

    def seconds(rows: int) -> float:
        inputs = [np.stack([array] * rows) for array in step]
        best = float("inf")
        for _ in range(3):
            start = time.perf_counter()
            runner.run_batch(inputs, False, False)
            best = min(best, time.perf_counter() - start)
        return best

    if seconds(1) > _LOOP_BUDGET:
        return 0
    return max(1, int(_LOOP_BUDGET * _TIMED_ROWS / seconds(_TIMED_ROWS)))
