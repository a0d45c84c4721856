"""How fast a policy acts here, from checking the observations to the finished actions."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array, leaves, nest
from rlexport.formats.spaces.sampling import sample_leaf
from rlexport.runtime.local import LocalPolicy
from rlexport.runtime.options import EngineOptions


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


def sample_batch(policy: LocalPolicy, rows: int) -> list[Array]:
    """The same observations on every call: one array for each leaf."""
    random = np.random.default_rng(0)
    return [sample_leaf(leaf, random, rows) for _, leaf in leaves(policy._runner.spec.observation_space)]


def step_call(policy: LocalPolicy, rows: int) -> Callable[[], object]:
    """One step of as many environments."""
    runner, columns = policy._runner, sample_batch(policy, rows)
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
    state = [np.repeat(array[None], rows, axis=0) for array in runner.initial_state.arrays]
    reward = [np.zeros(rows, np.float32)] * runner.uses_reward

    def call() -> object:
        outputs = runner.run_batch([*runner.observations.read_batch(batch), *state, *reward], False, False)
        state[:] = outputs.state
        return runner.actions(outputs)

    return call
