"""The live model's answers, which rlexport then compares the trace with."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import Refusal
from . import nests
from .messages import RecordedStep, TraceRequest
from .traceable import as_array

_TRACED_ROWS = 3  # At one row, exporters take the batch axis for a constant.
_EPISODES = ((1, 12), (2, 6), (7, 4), (37, 2))  # Batch size and steps.
_COMPARED_ROWS = 8


class Recorder:
    def __init__(self, model: Any, request: TraceRequest) -> None:
        self._model, self._samples = model, nests.flatten(request.samples)
        state = nests.flatten(model.traceable.initial_state, ("state",))
        self.initial_state = {path: as_array(item) for path, item in state.items()}
        self._rows = list(range(len(self._samples[("reward",)])))
        self._attempt(self._prepare)

    def inputs(self, rows: list[int], state: nests.Flat | None = None) -> nests.Flat:
        fresh = {path: np.stack([item] * len(rows)) for path, item in self.initial_state.items()}
        return {**{path: array[rows] for path, array in self._samples.items()}, **(state or fresh)}

    def example(self) -> nests.Flat:
        return self.inputs((self._rows * _TRACED_ROWS)[:_TRACED_ROWS])

    def episodes(self) -> list[list[RecordedStep]]:
        """Record the answers to every sample by itself, then to batches over several steps."""
        singles = []
        for row in self._rows:
            with suppress(Exception):  # A model may reject what its environment never gives.
                singles.append([RecordedStep([row], self._model.run(self.inputs([row])))])
        self._rows = [steps[0].rows[0] for steps in singles]
        random, batches = np.random.RandomState(0), []
        for size, length in _EPISODES:
            steps, state = [], None
            for _ in range(length if self.initial_state else 1):
                rows = random.choice(self._rows, size).tolist()
                outputs = self._model.run(self.inputs(rows, state))
                steps.append(RecordedStep(rows, outputs))
                state = self._next_state(outputs, size)
            batches.append(steps)
        return singles + batches

    def agrees_with(self, other: Any) -> bool:
        """Return whether that model, run now, answers as this one does."""
        return all(
            _agree(self._model.run(self.inputs([row])), other.run(self.inputs([row])))
            for row in self._rows[:_COMPARED_ROWS]
        )

    def changed_rows(self, episodes: list[list[RecordedStep]]) -> list[int]:
        """Return the samples to which, each by itself, the model now gives other answers than the recorded ones."""
        singles = [steps[0] for steps in episodes if len(steps[0].rows) == 1]
        return [
            step.rows[0]
            for step in singles
            if not _agree(step.outputs, self._model.run(self.inputs(step.rows)))
        ]

    def _prepare(self, inputs: nests.Flat) -> None:
        self._model.prepare(inputs)
        self._model.run(inputs)

    def _attempt(self, action: Any) -> None:
        """Find a sample that the model takes, without its value if only that fails."""
        traceable, failure = self._model.traceable, None
        for value in dict.fromkeys([traceable.value, None]):
            traceable.value = value
            for row in self._rows[:24]:
                try:
                    return action(self.inputs([row]))  # type: ignore[no-any-return]
                except Refusal:
                    raise
                except Exception as error:
                    failure = error
        assert failure
        raise failure

    def _next_state(self, outputs: nests.Flat, rows: int) -> nests.Flat:
        for path, initial in self.initial_state.items():
            if path not in outputs or outputs[path].size != rows * initial.size:
                found = f"as {outputs[path].shape}" if path in outputs else "not at all"
                raise Refusal(
                    "unsupported",
                    f"The model's state {list(path[1:])} starts as {initial.shape} for each row, and for {rows} "
                    f"rows it comes back {found}.",
                )
        return {
            path: outputs[path].reshape(rows, *initial.shape).astype(initial.dtype)
            for path, initial in self.initial_state.items()
        }


def _agree(ours: nests.Flat, theirs: nests.Flat) -> bool:
    return all(np.allclose(ours[path], theirs[path], 1e-5, 1e-7, equal_nan=True) for path in ours)
