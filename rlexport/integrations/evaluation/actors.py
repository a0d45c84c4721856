"""One policy answering many agents at once."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rlexport.formats.artifact import Bundle
from rlexport.formats.state import State
from rlexport.integrations.evaluation.options import Options
from rlexport.runtime.policy import Policy
from rlexport.runtime.runner import Runner, overflow_error, overflowed_rows


@dataclasses.dataclass(slots=True)
class Seat:
    """An agent in an episode. With `explore`, it draws from its episode's seed and its own number."""

    actor: "Actor"
    seed: int
    number: int
    memory: Any = None


# A seat with its observation and its reward, which is None where its memory starts afresh.
Request = tuple[Seat, Any, float | None]


class Actor(Protocol):
    def act(self, requests: Sequence[Request]) -> list[Any]: ...


class BatchActor:
    def __init__(self, bundle: Bundle, options: Options) -> None:
        # A fixed number of threads keeps the results alike on unlike machines; --workers brings the cores.
        engine = dataclasses.replace(options.engine, threads=options.engine.threads or 1)
        self._runner, self._explore = Runner(bundle, engine), options.explore
        self._runner.check_exploration(options.explore, None)

    def act(self, requests: Sequence[Request]) -> list[Any]:
        runner = self._runner
        remembers = runner.stateful or self._explore
        if remembers or len(requests) == 1:
            rows = [self._row(*request) for request in requests]
            if len(rows) == 1:
                outputs = runner.run_row(rows[0], self._explore, False)
            else:
                outputs = runner.run_batch(list(map(np.stack, zip(*rows, strict=True))), self._explore, False)
        else:
            outputs = runner.run_batch(
                runner.observations.read_batch([row[1] for row in requests]), False, False
            )
        if overflowed := overflowed_rows(outputs):
            raise overflow_error(
                f"an observation of the episode with the seed {requests[overflowed[0]][0].seed}"
            )
        for at, (seat, _, _) in enumerate(requests) if remembers else ():
            seat.memory = State(seat.memory.step + 1, [array[at].copy() for array in outputs.state])
        return runner.actions(outputs)

    def _row(self, seat: Seat, observation: Any, reward: float | None) -> list[Any]:
        if reward is None or seat.memory is None:
            seat.memory = self._runner.initial_state
        return self._runner.step_inputs(
            observation, seat.memory, reward, self._explore, seat.seed, seat.number
        )


class EpisodeActor:
    """For a Policy that runs elsewhere, such as on a server."""

    def __init__(self, policy: Policy, options: Options) -> None:
        self._policy, self._explore = policy, options.explore

    def act(self, requests: Sequence[Request]) -> list[Any]:
        for seat, _, reward in requests:
            if reward is None:
                seed = seat.seed + (seat.number << 32) if self._explore else None
                seat.memory = self._policy.episode(explore=self._explore, seed=seed)
        return [seat.memory.act(observation, reward) for seat, observation, reward in requests]
