"""Answering a request for actions, whichever transport carried it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.inputs import in_row
from rlexport.runtime.runner import Runner, States, StepBatch, StepResult
from rlexport.server.background import computing
from rlexport.server.model import ServedPolicy
from rlexport.server.repository import Repository

MAX_NAME = 1024
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
_Included = Literal["dist_inputs", "value", "logp", "state"]
# More rows than this take too long on the event loop, however short the body is.
LIGHT_ROWS = 256


class ActRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A misspelt field is refused: ignoring "explor" or "rewrad" would give a wrong action in silence."""

    observation: Any = UNSET
    obs: Any = UNSET
    state: str | msgspec.UnsetType | None = UNSET
    reward: Any = None
    observations: Any = UNSET
    states: list[str | None] | None = None
    rewards: Any = None
    model: Name | None = None
    version: Name | int | None = None
    policy: Name | int | None = None
    explore: bool | None = False
    seed: int | float | None = None
    include: Annotated[tuple[_Included, ...], msgspec.Meta(max_length=64)] | None = ()

    @property
    def label(self) -> str | None:
        return None if self.version is None else str(self.version)


Reply = dict[str, Any]
T = TypeVar("T")


async def find_step(
    repository: Repository, request: ActRequest, is_heavy: bool
) -> tuple[ServedPolicy, State]:
    """Return the policy that answers, and the state that it starts from."""
    artifact = (
        await computing(is_heavy, artifact_of, request.state) if isinstance(request.state, str) else None
    )
    policy = await repository.find(request.model, request.label, request.policy, artifact)
    return policy, await computing(is_heavy and artifact is not None, _state_before, policy.runner, request)


def find_default_step(repository: Repository, request: ActRequest) -> tuple[ServedPolicy, State] | None:
    """Return what `find_step` would, if the request is a single step of a model's default version."""
    if request.observations is not UNSET:
        return None
    artifact = artifact_of(request.state) if isinstance(request.state, str) else None
    policy = repository.find_default(request.model, request.label, request.policy, artifact)
    if policy is None:
        return None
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
    if request.observation is UNSET:
        raise Error("bad-argument", "The body needs `observation`, or `observations` for a batch.")
    if request.states is not None or request.rewards is not None:
        raise Error(
            "bad-argument", "`states` and `rewards` go with `observations`. Use `state` and `reward`."
        )
    if request.explore or request.seed is not None:
        runner.check_exploration(bool(request.explore), request.seed)


async def take_step(
    policy: ServedPolicy, state: State, request: ActRequest, is_heavy: bool
) -> tuple[Reply, StepResult]:
    _check_step(policy.runner, request)
    options = request.reward, bool(request.explore), request.seed, "value" in (request.include or ())
    result = await policy.run(
        await computing(is_heavy, policy.runner.prepare_one, request.observation, state, *options)
    )
    return step_reply(policy, request, result, 0), result


def prepare_steps(runner: Runner, requests: list[ActRequest], states: list[State]) -> StepBatch:
    """Check several callers' single steps as one batch. They agree on `explore` and on including the value."""
    first = requests[0]
    explore, value = bool(first.explore), "value" in (first.include or ())
    seeds: list[Any] = [request.seed for request in requests]
    if len(requests) == 1:
        return runner.prepare_one(first.observation, states[0], first.reward, explore, seeds[0], value)
    return runner.prepare(
        [request.observation for request in requests],
        States.stack(states) if any(state.step for state in states) else None,
        [request.reward for request in requests],
        explore=explore,
        seed=seeds,
        rows=[0] * len(requests),  # Each gets the noise that it would get alone.
        value=value,
    )


def step_reply(policy: ServedPolicy, request: ActRequest, result: StepResult, row: int) -> Reply:
    reply = {"action": policy.runner.action(result, row), "version": policy.version}
    for name in request.include or ():
        if name != "state":
            column = getattr(result, name)
            reply[name] = None if column is None else column[row]
    return reply


class Part(NamedTuple):
    """The rows of a batch that one version answered."""

    policy: ServedPolicy
    rows: list[int]
    result: StepResult


async def step_by_version(
    artifacts: Sequence[str | None],
    find: Callable[[str | None], Awaitable[ServedPolicy]],
    prepare: Callable[[Runner, list[int]], StepBatch],
    is_heavy: bool,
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
        parts.append(
            Part(policy, rows, await policy.run(await computing(is_heavy, prepare, policy.runner, rows)))
        )
    return parts, np.argsort([row for part in parts for row in part.rows])


_REPLY_KEYS = {"dist_inputs": "dist_inputs", "value": "values", "logp": "logps"}


async def act_in_batch(
    repository: Repository, request: ActRequest, is_heavy: bool
) -> tuple[ServedPolicy, Reply]:
    if request.observation is not UNSET or request.state is not UNSET or request.reward is not None:
        raise Error(
            "bad-argument", "`observations` goes with `states` and `rewards`, not with their singular forms."
        )
    if not isinstance(request.observations, list | np.ndarray):
        raise Error("bad-observation", f"`observations` must be a list, not {brief(request.observations)}.")
    count = len(request.observations)
    check_batch_size(count, repository.options.max_batch)
    for name, column in (("states", request.states), ("rewards", request.rewards)):
        if column is not None and (not isinstance(column, list | np.ndarray) or len(column) != count):
            raise Error("bad-argument", f"`{name}` must be a list of {count}, one for each observation.")

    find = partial(repository.find, request.model, request.label, request.policy)
    if not count:
        policy = await find(None)
        _check_batch_options(policy.runner, request)
        keys = ["actions", *_included(request).values()] + ([] if request.states is None else ["states"])
        return policy, {**{key: [] for key in keys}, "version": policy.version}

    is_heavy, before = is_heavy or count > LIGHT_ROWS, dict[int, State]()
    artifacts = await computing(is_heavy, _artifacts, request.states or [None] * count)
    prepare = partial(_prepare_rows, request, repository.options.max_body, before)
    parts, order = await step_by_version(artifacts, find, prepare, is_heavy)
    return await computing(is_heavy, _batch_reply, request, before, parts, order)


def _artifacts(tokens: list[str | None]) -> list[str | None]:
    return [None if token is None else _in_row(row, artifact_of, token) for row, token in enumerate(tokens)]


def _batch_reply(
    request: ActRequest, before: dict[int, State], parts: list[Part], order: Array
) -> tuple[ServedPolicy, Reply]:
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
    request: ActRequest, max_body: int, before: dict[int, State], runner: Runner, rows: list[int]
) -> StepBatch:
    """Check these rows of a request. Each one's state goes into `before`."""
    _check_batch_options(runner, request)
    check_state_size(runner, len(rows), max_body)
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


def check_state_size(runner: Runner, rows: int, limit: int) -> None:
    """Refuse a batch whose states no request could bring back. A short body that starts episodes asks for them."""
    size = rows * sum(array.nbytes for array in runner.initial_state.arrays)
    if rows > 1 and size > limit:
        raise Error(
            "too-large", f"The batch's states take {size} bytes, and the limit is {limit}. Send it in parts."
        )
