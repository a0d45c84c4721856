"""Answering a request for actions, whichever transport carried it."""

from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET

from rlexport.errors import Error, brief
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.runner import Outputs
from rlexport.server.model import ServedPolicy, check_batch_size
from rlexport.server.repository import Repository


class ActRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A misspelt field is refused: ignoring "explor" or "rewrad" would give a wrong action in silence."""

    observation: Any = UNSET
    obs: Any = UNSET
    state: str | msgspec.UnsetType | None = UNSET
    reward: Any = None
    observations: Any = UNSET
    states: list[str | None] | None = None
    rewards: Any = None
    model: str | None = None
    version: str | int | None = None
    policy: str | int | None = None
    explore: bool | None = False
    seed: int | float | None = None
    include: tuple[Literal["dist_inputs", "value", "logp", "state"], ...] | None = ()

    @property
    def label(self) -> str | None:
        return None if self.version is None else str(self.version)


Reply = dict[str, Any]


async def find_step(repository: Repository, request: ActRequest) -> tuple[ServedPolicy, State]:
    """The policy that answers, and the state that it starts from."""
    token = request.state
    if isinstance(token, str):
        policy = await repository.find(request.model, request.label, request.policy, artifact_of(token))
        return policy, policy.runner.states.decode(token)
    policy = await repository.find(request.model, request.label, request.policy)
    if token is UNSET and policy.runner.stateful:
        raise Error(
            "bad-state",
            'This policy remembers earlier steps, so it needs `state`. Send "state": null to start an episode, '
            "and from then on the state of the previous reply.",
        )
    return policy, policy.runner.initial_state


async def take_step(policy: ServedPolicy, state: State, request: ActRequest) -> tuple[Reply, Outputs]:
    if request.observation is UNSET:
        raise Error("bad-argument", "The body needs `observation`, or `observations` for a batch.")
    if request.states is not None or request.rewards is not None:
        raise Error(
            "bad-argument", "`states` and `rewards` go with `observations`. Use `state` and `reward`."
        )
    runner, explore, include = policy.runner, bool(request.explore), request.include or ()
    seed: Any = request.seed
    if explore or seed is not None:
        runner.check_exploration(explore, seed)
    inputs = runner.step_inputs(request.observation, state, request.reward, explore, seed)
    outputs = await policy.run([array[None] for array in inputs], explore, "value" in include)
    reply = {"action": runner.action(outputs, 0), "version": policy.version}
    for name in include:
        if name != "state":
            column = getattr(outputs, name)
            reply[name] = None if column is None else column[0]
    return reply, outputs


def next_state(state: State, outputs: Outputs, row: int = 0) -> State:
    return State(state.step + 1, [column[row].copy() for column in outputs.state])


_REPLY_KEYS = {"dist_inputs": "dist_inputs", "value": "values", "logp": "logps"}


async def act_in_batch(repository: Repository, request: ActRequest) -> tuple[ServedPolicy, Reply]:
    if request.observation is not UNSET or request.state is not UNSET or request.reward is not None:
        raise Error(
            "bad-argument", "`observations` goes with `states` and `rewards`, not with their singular forms."
        )
    if not isinstance(request.observations, list | np.ndarray):
        raise Error("bad-observation", f"`observations` must be a list, not {brief(request.observations)}.")
    count = len(request.observations)
    check_batch_size(count, repository.max_batch)
    for name, column in (("states", request.states), ("rewards", request.rewards)):
        if column is not None and (not isinstance(column, list | np.ndarray) or len(column) != count):
            raise Error("bad-argument", f"`{name}` must be a list of {count}, one for each observation.")

    # Environments that run side by side have episodes from before and after a reload.
    groups: dict[str | None, list[int]] = {}
    for row, token in enumerate(request.states or [None] * count):
        try:
            groups.setdefault(None if token is None else artifact_of(token), []).append(row)
        except Error as error:
            raise _in_row(row, error) from None
    parts = []
    for artifact, rows in groups.items() or [(None, [])]:
        policy = await repository.find(request.model, request.label, request.policy, artifact)
        parts.append((policy, rows, await _act_on_rows(policy, request, rows)))

    policy, _, reply = parts[0]
    if len(parts) > 1:
        order = np.argsort([row for _, rows, _ in parts for row in rows])
        if any(other.version != policy.version for other, _, _ in parts):
            for other, rows, part in parts:
                part["versions"] = [other.version] * len(rows)
        merged = {key: [item for _, _, part in parts for item in part[key]] for key in reply}
        reply = {key: [column[at] for at in order] for key, column in merged.items()}
    return policy, {**reply, "version": policy.version}


async def _act_on_rows(policy: ServedPolicy, request: ActRequest, rows: list[int]) -> Reply:
    runner, explore, include = policy.runner, bool(request.explore), request.include or ()
    seed: Any = request.seed
    runner.check_exploration(explore, seed)
    if runner.stateful and request.states is None:
        raise Error(
            "bad-state",
            "This policy remembers earlier steps, so it needs `states`: for each observation, null to start "
            "an episode, or the state of its previous reply.",
        )
    wanted = {name: key for name, key in _REPLY_KEYS.items() if name in include}
    if not rows:
        return {key: [] for key in ["actions", *["states"] * (request.states is not None), *wanted.values()]}
    states, steps = [], []
    for row in rows if request.states else ():
        token = request.states[row] if request.states else None
        reward = None if request.rewards is None else request.rewards[row]
        try:
            states.append(runner.initial_state if token is None else runner.states.decode(token))
            steps.append(
                runner.step_inputs(request.observations[row], states[-1], reward, explore, seed, row)
            )
        except Error as error:
            raise _in_row(row, error) from None
    if steps:
        inputs = [np.stack(column) for column in zip(*steps, strict=True)]
    else:
        inputs = runner.observations.read_batch(request.observations)
        inputs += [runner.batch_noise(seed, len(rows), 0)] if explore else []

    outputs = await policy.run(inputs, explore, "value" in include)
    reply: Reply = {"actions": runner.actions(outputs)}
    if request.states:
        reply["states"] = [
            runner.states.encode(next_state(old, outputs, at)) for at, old in enumerate(states)
        ]
    for name, key in wanted.items():
        column = getattr(outputs, name)
        reply[key] = [None] * len(rows) if column is None else column
    return reply


def _in_row(row: int, error: Error) -> Error:
    return Error(error.code, f"In row {row} of the batch: {error}")
