"""One step of one episode, alone or beside other callers' steps."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET

from rlexport.errors import Error
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.runner import Runner, States, StepBatch, StepResult
from rlexport.server.background import computing
from rlexport.server.inference.request import ActRequest, Reply
from rlexport.server.model import ServedPolicy
from rlexport.server.recorder import Recorder, Row
from rlexport.server.repository import Repository


async def find_step(
    repository: Repository, request: ActRequest, is_heavy: bool
) -> tuple[ServedPolicy, State]:
    """Return the policy that answers, and the state that it starts from."""
    artifact = (
        await computing(is_heavy, artifact_of, request.state) if isinstance(request.state, str) else None
    )
    version = await repository.find(request.model, request.label, artifact, request.episode_id)
    policy = version.policy(request.one_policy)
    return policy, await computing(is_heavy and artifact is not None, _state_before, policy.runner, request)


def find_current_step(repository: Repository, request: ActRequest) -> tuple[ServedPolicy, State] | None:
    """Return what `find_step` would, if the request is a single step of a default version or a canary."""
    if request.observations is not UNSET:
        return None
    artifact = artifact_of(request.state) if isinstance(request.state, str) else None
    version = repository.find_current(request.model, request.label, artifact, request.episode_id)
    if version is None:
        return None
    policy = version.policy(request.one_policy)
    _check_step(policy.runner, request)
    return policy, _state_before(policy.runner, request)


def _state_before(runner: Runner, request: ActRequest) -> State:
    if isinstance(request.state, str):
        return runner.states.decode(request.state)
    if request.state is UNSET and runner.stateful:
        raise Error(
            "bad-state",
            'This policy remembers earlier steps, so it needs `state`. Send "state": null to start an episode, '
            "and from then on the state of the previous reply.",
        )
    return runner.initial_state


def _check_step(runner: Runner, request: ActRequest) -> None:
    request.require_singular()
    if request.explore or request.seed is not None:
        runner.check_exploration(bool(request.explore), request.seed)


async def take_step(
    policy: ServedPolicy,
    state: State,
    request: ActRequest,
    recorder: Recorder | None,
    request_id: str | None,
    is_heavy: bool,
) -> tuple[Reply, State]:
    """Return the reply without its state, and the next state."""
    _check_step(policy.runner, request)
    batch = await computing(is_heavy, prepare_steps, policy.runner, [request], [state])
    result = await policy.run(batch)
    if recorder:
        row = recorded_row(recorder, request, state, request_id)
        recorder.add(policy, batch, result, [row])
        state = row.state or state
    return step_reply(policy, request, result, 0), result.next_state(state)


def prepare_steps(runner: Runner, requests: Sequence[ActRequest], states: Sequence[State]) -> StepBatch:
    """Check several callers' single steps as one batch. They agree on `explore` and on including the value."""
    first = requests[0]
    explore, value = bool(first.explore), first.wants_value
    seeds: list[Any] = [request.seed for request in requests]
    if len(requests) == 1:
        return runner.prepare_one(
            first.observation, states[0], first.reward, explore, seeds[0], value, first.action_mask
        )
    return runner.prepare(
        [request.observation for request in requests],
        States.stack(states) if any(state.step for state in states) else None,
        [request.reward for request in requests],
        explore=explore,
        seed=seeds,
        rows=[0] * len(requests),  # Each gets the noise that it would get alone.
        value=value,
        masks=[request.action_mask for request in requests],
    )


def recorded_row(recorder: Recorder, request: ActRequest, state: State, request_id: str | None) -> Row:
    """Return what a recording notes of a step. The episode must go on from the row's state, if it has one."""
    is_episode = state.step or request.state is not UNSET
    numbered = recorder.numbered(state, request.episode_id) if is_episode else None
    return Row(numbered, request.reward, request.episode_id, request_id, None)


def step_reply(policy: ServedPolicy, request: ActRequest, result: StepResult, row: int) -> Reply:
    reply = {"action": policy.runner.action(result, row), "version": policy.version}
    if request.include:
        for name in request.included:
            column = getattr(result, name)
            reply[name] = None if column is None else column[row]
    return reply
