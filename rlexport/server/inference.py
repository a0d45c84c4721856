"""Answering a request for actions, whichever transport carried it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.inputs import in_row
from rlexport.runtime.runner import Runner, States, StepBatch, StepResult
from rlexport.server.model import ServedPolicy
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
T = TypeVar("T")


async def find_step(repository: Repository, request: ActRequest) -> tuple[ServedPolicy, State]:
    """Return the policy that answers, and the state that it starts from."""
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


async def take_step(policy: ServedPolicy, state: State, request: ActRequest) -> tuple[Reply, StepResult]:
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
    result = await policy.run(
        runner.prepare_one(request.observation, state, request.reward, explore, seed, "value" in include)
    )
    reply = {"action": runner.action(result, 0), "version": policy.version}
    for name in include:
        if name != "state":
            column = getattr(result, name)
            reply[name] = None if column is None else column[0]
    return reply, result


class Part(NamedTuple):
    """The rows of a batch that one version answered."""

    policy: ServedPolicy
    rows: list[int]
    result: StepResult


async def step_by_version(
    artifacts: Sequence[str | None],
    find: Callable[[str | None], Awaitable[ServedPolicy]],
    prepare: Callable[[Runner, list[int]], StepBatch],
) -> tuple[list[Part], Array]:
    """Step each row on the artifact that its episode began on, or on the requested version if it has none.

    Environments that run side by side have episodes from before and after a reload. Return the parts, and for
    each row its position among all the parts' rows.
    """
    groups: dict[str | None, list[int]] = {}
    for row, artifact in enumerate(artifacts):
        groups.setdefault(artifact, []).append(row)
    parts = []
    for artifact, rows in groups.items():
        policy = await find(artifact)
        parts.append(Part(policy, rows, await policy.run(prepare(policy.runner, rows))))
    return parts, np.argsort([row for part in parts for row in part.rows])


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

    find = partial(repository.find, request.model, request.label, request.policy)
    if not count:
        policy = await find(None)
        _check_batch_options(policy.runner, request)
        keys = ["actions", *_included(request).values()] + ([] if request.states is None else ["states"])
        return policy, {**{key: [] for key in keys}, "version": policy.version}

    tokens, before = request.states or [None] * count, dict[int, State]()
    artifacts = [
        None if token is None else _in_row(row, artifact_of, token) for row, token in enumerate(tokens)
    ]
    parts, order = await step_by_version(artifacts, find, partial(_prepare_rows, request, before))
    replies = [_part_reply(part, request, before) for part in parts]
    policy, reply = parts[0].policy, replies[0]
    if len(parts) > 1:
        if any(part.policy.version != policy.version for part in parts):
            for part, own in zip(parts, replies, strict=True):
                own["versions"] = [part.policy.version] * len(part.rows)
        joined = {key: [item for own in replies for item in own[key]] for key in reply}
        reply = {key: [column[at] for at in order] for key, column in joined.items()}
    return policy, {**reply, "version": policy.version}


def _check_batch_options(runner: Runner, request: ActRequest) -> None:
    runner.check_exploration(bool(request.explore), request.seed)
    if runner.stateful and request.states is None:
        raise Error(
            "bad-state",
            "This policy remembers earlier steps, so it needs `states`: for each observation, null to start "
            "an episode, or the state of its previous reply.",
        )


def _prepare_rows(
    request: ActRequest, before: dict[int, State], runner: Runner, rows: list[int]
) -> StepBatch:
    """Check these rows of a request. Each one's state goes into `before`."""
    _check_batch_options(runner, request)
    seed: Any = request.seed
    explore, value = bool(request.explore), "value" in _included(request)
    if not request.states:
        return runner.prepare(request.observations, explore=explore, seed=seed, value=value)
    for row in rows:
        token = request.states[row]
        before[row] = runner.initial_state if token is None else _in_row(row, runner.states.decode, token)
    return runner.prepare(
        [request.observations[row] for row in rows],
        States.stack([before[row] for row in rows]),
        None if request.rewards is None else [request.rewards[row] for row in rows],
        explore=explore,
        seed=seed,
        rows=rows,
        value=value,
    )


def _part_reply(part: Part, request: ActRequest, before: dict[int, State]) -> Reply:
    runner, result = part.policy.runner, part.result
    reply: Reply = {"actions": runner.actions(result)}
    if request.states:
        after = (result.next_state(before[row], at) for at, row in enumerate(part.rows))
        reply["states"] = list(map(runner.states.encode, after))
    for name, key in _included(request).items():
        column = getattr(result, name)
        reply[key] = [None] * len(part.rows) if column is None else column
    return reply


def _included(request: ActRequest) -> dict[str, str]:
    """Return the reply's key for each field of a StepResult that the request includes."""
    return {name: key for name, key in _REPLY_KEYS.items() if name in (request.include or ())}


def _in_row(row: int, read: Callable[[str], T], token: str) -> T:
    try:
        return read(token)
    except Error as error:
        raise in_row(row, error) from None


def check_batch_size(rows: int, limit: int) -> None:
    if rows > limit:
        raise Error(
            "too-large", f"The batch has {rows} observations, and the limit is {limit}. Send it in parts."
        )
