"""Answering a request with several observations."""

from typing import Any

import numpy as np
from msgspec import UNSET

from rlexport.formats.errors import Error, brief
from rlexport.formats.state import artifact_of
from rlexport.server.acting import Reply, next_state
from rlexport.server.messages import ActRequest
from rlexport.server.served import ServedPolicy, check_batch_size
from rlexport.server.service import Service

_REPLY_KEYS = {"dist_inputs": "dist_inputs", "value": "values", "logp": "logps"}


async def act_in_batch(service: Service, request: ActRequest) -> tuple[ServedPolicy, Reply]:
    if request.observation is not UNSET or request.state is not UNSET or request.reward is not None:
        raise Error(
            "bad-argument", "`observations` goes with `states` and `rewards`, not with their singular forms."
        )
    if not isinstance(request.observations, list | np.ndarray):
        raise Error("bad-observation", f"`observations` must be a list, not {brief(request.observations)}.")
    count = len(request.observations)
    check_batch_size(count, service.settings.max_batch)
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
        policy = await service.repository.find(request.model, request.label, request.policy, artifact)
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
