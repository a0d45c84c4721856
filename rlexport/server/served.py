"""An artifact that is checked, warmed and ready for requests."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlexport.formats.artifact import Bundle, read_bundle
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Array, leaves
from rlexport.formats.spec import Spec
from rlexport.runtime.runner import Outputs, Runner
from rlexport.server.batching import Batcher
from rlexport.server.health import Health
from rlexport.server.metrics import Metrics
from rlexport.server.settings import Settings

_SMALL_WEIGHTS = 2**23
_SMALL_OBSERVATION = 2**12


class ServedPolicy:
    def __init__(
        self, model: str, version: str, runner: Runner, settings: Settings, metrics: Metrics, health: Health
    ) -> None:
        self.model, self.version, self.runner = model, version, runner
        self._max_batch = settings.max_batch
        counts = metrics.for_policy(model, runner.bundle.policy_id)
        self._batcher = Batcher(runner, settings.max_queue, counts, health)

    def run(self, inputs: Sequence[Array], explore: bool, value: bool) -> "asyncio.Future[Outputs]":
        """Run one or more checked steps. The inputs have a batch axis."""
        check_batch_size(len(inputs[0]), self._max_batch)
        return self._batcher.submit(inputs, explore, value)


class ServedVersion:
    def __init__(
        self,
        model: str,
        label: str,
        folder: Path,
        spec: Spec,
        settings: Settings,
        metrics: Metrics,
        health: Health,
    ) -> None:
        self.label, self.artifact, self.spec = label, spec.id, spec
        assumed = [item.message for policy in spec.policies.values() for item in policy.assumptions]
        self.assumptions = list(dict.fromkeys(assumed))
        if settings.strict and assumed:
            raise Error(
                "strict",
                f"{folder} rests on assumptions, which --strict refuses: {' '.join(self.assumptions)} "
                "`rlexport inspect` shows how to settle them.",
            )
        self.policies: dict[str, ServedPolicy] = {}
        for name in spec.policies:
            bundle = read_bundle(folder, name, spec)
            runner = Runner(bundle, replace(settings.engine, threads=_threads(bundle, settings)))
            self.policies[name] = ServedPolicy(model, label, runner, settings, metrics, health)
        self.engine = next(iter(self.policies.values())).runner.engine

    def policy(self, wanted: str | int | None) -> ServedPolicy:
        return self.policies[self.spec.choose_policy(wanted)]


def check_batch_size(rows: int, limit: int) -> None:
    if rows > limit:
        raise Error(
            "too-large", f"The batch has {rows} observations, and the limit is {limit}. Send it in parts."
        )


def _threads(bundle: Bundle, settings: Settings) -> int | None:
    """A small network takes less time than waking a second thread does."""
    numbers = sum(math.prod(leaf.shape) for _, leaf in leaves(bundle.policy.observation_space))
    small = len(bundle.weights) < _SMALL_WEIGHTS and numbers < _SMALL_OBSERVATION
    return settings.engine.threads or (1 if small else settings.cores)
