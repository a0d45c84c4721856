"""A step of several episodes in one request, which may be on different versions."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import UNSET

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.inputs import in_row, read_episode_id
from rlexport.runtime.runner import Runner, States, StepBatch, StepResult
from rlexport.server.background import computing
from rlexport.server.inference.request import LIGHT_ROWS, ActRequest, Reply
from rlexport.server.model import ServedPolicy, ServedVersion
from rlexport.server.recorder import Recorder, Row
from rlexport.server.repository import Repository

T = TypeVar("T")


class Part(NamedTuple):
    """The rows of a batch that one version answered."""

    policy: ServedPolicy
    rows: list[int]
    batch: StepBatch
    result: StepResult


async def step_by_version(
    artifacts: Sequence[str | None],
    begin: Callable[[int], ServedVersion | None],
    find: Callable[[str | None], Awaitable[ServedVersion]],
    choose: Callable[[ServedVersion], ServedPolicy],
    prepare: Callable[[Runner, list[int]], StepBatch],
    is_heavy: bool,
) -> tuple[list[Part], Array]:
    """Step each row on the artifact that its episode began on.

    Environments that run side by side have episodes from before and after a reload. Return the parts, and for
    each row its position among all the parts' rows.

    Args:
        begin: Draws the version for a row that has no artifact yet, where there is a canary.
        find: Finds an artifact, or for None the requested version.
    """
    groups: dict[ServedVersion | str | None, list[int]] = {}
    for row, artifact in enumerate(artifacts):
        groups.setdefault(artifact or begin(row), []).append(row)
    parts = []
    for key, rows in groups.items():
        policy = choose(key if isinstance(key, ServedVersion) else await find(key))
        batch = await computing(is_heavy, prepare, policy.runner, rows)
        parts.append(Part(policy, rows, batch, await policy.run(batch)))
    return parts, np.argsort([row for part in parts for row in part.rows])


async def act_in_batch(
    repository: Repository,
    request: ActRequest,
    recorder: Recorder | None,
    request_id: str | None,
    is_heavy: bool,
) -> tuple[ServedPolicy, Reply]:
    count = _checked_count(request, repository.options.max_batch)
    find = partial(repository.find, request.model, request.label)

    def choose(version: ServedVersion) -> ServedPolicy:
        return version.policy(request.one_policy)

    if not count:
        policy = choose(await find(None))
        _check_batch_options(policy.runner, request)
        keys = ["actions", *request.included.values()] + (["states"] if request.states == [] else [])
        return policy, {**{key: [] for key in keys}, "version": policy.version}

    is_heavy, before = is_heavy or count > LIGHT_ROWS, dict[int, State]()
    tokens: Any = request.states or [None] * count
    artifacts, ids = await computing(is_heavy, _read_ids, tokens, request.episode_ids or [None] * count)
    draw = partial(repository.draw, request.model, request.label)
    # Rows that are no episodes are answered by one version.
    drawn = None if request.states or request.episode_ids else draw(None)
    prepare = partial(_prepare_rows, request, repository.options.max_body, before)
    parts, order = await step_by_version(
        artifacts, lambda row: drawn or draw(ids[row]), find, choose, prepare, is_heavy
    )
    if recorder:
        before = {row: recorder.numbered(state, ids[row]) for row, state in before.items()}
        rewards = [None] * count if request.rewards is None else request.rewards
        for policy, rows, batch, result in parts:
            noted = [Row(before.get(row), rewards[row], ids[row], request_id, None) for row in rows]
            recorder.add(policy, batch, result, noted)
    return await computing(is_heavy, _batch_reply, request, before, parts, order)


def _checked_count(request: ActRequest, max_batch: int) -> int:
    request.require_plural()
    if not isinstance(request.observations, list | np.ndarray):
        raise Error(
            "bad-observation",
            f"`observations` must be a list, or a dict by agent, not {brief(request.observations)}.",
        )
    if request.episode_id is not None:
        raise Error("bad-argument", "A batch's rows are different episodes. Use `episode_ids`.")
    count = len(request.observations)
    check_batch_size(count, max_batch)
    for name in ("states", "rewards", "action_masks", "episode_ids"):
        column = getattr(request, name)
        is_given = column is not None and column is not UNSET
        if is_given and (not isinstance(column, list | np.ndarray) or len(column) != count):
            raise Error("bad-argument", f"`{name}` must be a list of {count}, one for each observation.")
    return count


def _read_ids(tokens: list[str | None], episode_ids: list[Any]) -> tuple[list[str | None], list[str | None]]:
    """Return each row's artifact and episode id."""
    return (
        [None if token is None else _in_row(row, artifact_of, token) for row, token in enumerate(tokens)],
        [_in_row(row, read_episode_id, given) for row, given in enumerate(episode_ids)],
    )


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
    if runner.stateful and not isinstance(request.states, list):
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
    is_whole = len(rows) == len(request.observations)

    def select(column: Any) -> Any:
        return column if is_whole or column is None else [column[row] for row in rows]

    states = None
    if isinstance(request.states, list):
        for row, token in zip(rows, select(request.states), strict=True):
            before[row] = runner.initial_state if token is None else _in_row(row, runner.states.decode, token)
        states = States.stack([before[row] for row in rows])
    seed: Any = request.seed
    return runner.prepare(
        select(request.observations),
        states,
        select(request.rewards),
        explore=bool(request.explore),
        seed=seed,
        rows=None if is_whole else rows,
        value=request.wants_value,
        masks=select(request.action_masks),
    )


def _part_reply(part: Part, request: ActRequest, before: dict[int, State]) -> Reply:
    runner, result = part.policy.runner, part.result
    reply = columns(runner, result, request)
    if request.states:
        after = (result.next_state(before[row], at) for at, row in enumerate(part.rows))
        reply["states"] = list(map(runner.states.encode, after))
    return reply


def columns(runner: Runner, result: StepResult, request: ActRequest) -> Reply:
    """Return the rows' actions, and whatever else the request includes."""
    reply: Reply = {"actions": runner.actions(result)}
    for name, key in request.included.items():
        column = getattr(result, name)
        reply[key] = [None] * len(result.dist_inputs) if column is None else column
    return reply


def _in_row(row: int, read: Callable[[Any], T], value: object) -> T:
    try:
        return read(value)
    except Error as error:
        raise in_row(row, error) from None


def check_batch_size(rows: int, limit: int) -> None:
    if rows > limit:
        raise Error(
            "too-large", f"The batch has {rows} observations, and the limit is {limit}. Send it in parts."
        )


def check_state_size(runner: Runner, rows: int, limit: int) -> None:
    """Refuse a batch whose states no request could bring back. A short body that starts episodes asks for them."""
    size = rows * runner.state_bytes
    if rows > 1 and size > limit:
        raise Error(
            "too-large", f"The batch's states take {size} bytes, and the limit is {limit}. Send it in parts."
        )
