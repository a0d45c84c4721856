"""Answering one observation."""

from typing import Any

from msgspec import UNSET

from rlexport.formats.errors import Error
from rlexport.formats.state import State, artifact_of
from rlexport.runtime.runner import Outputs
from rlexport.server.messages import ActRequest
from rlexport.server.repository import Repository
from rlexport.server.served import ServedPolicy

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
