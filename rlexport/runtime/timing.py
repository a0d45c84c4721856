"""How fast a policy acts here, from checking the observations to the finished actions."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array, nest
from rlexport.formats.spaces.sampling import sample_batch
from rlexport.runtime.local import LocalPolicy
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.runner import States


class Timing(NamedTuple):
    engine: str
    device: str
    precision: str
    batch: int
    calls: int
    median_ms: float
    p99_ms: float
    actions_per_second: float


def time_policy(
    bundle: Bundle, options: EngineOptions, batches: Sequence[int], seconds: float
) -> list[Timing]:
    policy = LocalPolicy(bundle, options)
    timings = []
    for rows in batches:
        call = step_call(policy, rows)
        time_calls(call, seconds / 5)  # An engine may compile or allocate for a new size.
        times = time_calls(call, seconds)
        median, p99 = (np.percentile(times, [50, 99]) * 1000).tolist()
        runs_on = (policy.engine, policy.device, policy._runner.engine.precision)
        timings.append(Timing(*runs_on, rows, len(times), median, p99, rows * len(times) / sum(times)))
    return timings


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def timed_batch(policy: LocalPolicy, rows: int) -> list[Array]:
    """Return the observations that are timed, as one array for each leaf."""
    return sample_batch(policy._runner.spec.observation_space, np.random.default_rng(0), rows)


def step_call(policy: LocalPolicy, rows: int) -> Callable[[], object]:
    """Return a function that takes one step of as many episodes."""
    runner, columns = policy._runner, timed_batch(policy, rows)
    if rows == 1:
        obs, episode = (
            nest(runner.spec.observation_space, (column[0] for column in columns)),
            policy.episode(),
        )
        return (lambda: episode.act(obs, 0.0)) if policy.stateful else (lambda: policy.act(obs))
    batch = nest(runner.spec.observation_space, iter(columns))
    if not policy.stateful:
        return lambda: policy.act_batch(batch)
    # `act_batch` takes no state. This is what the server runs for a batch of episodes.
    states: States | None = None
    rewards, steps = [0.0] * rows, [1] * rows

    def call() -> object:
        nonlocal states
        result = runner.run(runner.prepare(batch, states, rewards))
        states = States(steps, result.state)
        return runner.actions(result)

    return call
