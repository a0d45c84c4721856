"""One step of a multi-agent episode."""

import asyncio
from typing import Any, NamedTuple

from msgspec import UNSET

from rlexport.errors import Error, brief, listing
from rlexport.formats.state import artifact_of
from rlexport.runtime.agents import (
    AgentPolicies,
    Agents,
    AgentsStep,
    are_all_agents,
    by_agent,
    decode_agents,
    encode_agents,
    for_agent,
    observations_by_agent,
)
from rlexport.runtime.runner import StepResult
from rlexport.server.background import computing
from rlexport.server.inference.batch import check_batch_size, columns
from rlexport.server.inference.request import LIGHT_ROWS, ActRequest, Reply
from rlexport.server.model import ServedVersion
from rlexport.server.recorder import Recorder, Row
from rlexport.server.repository import Repository

_AGENT_BYTES = 256  # What an agent takes besides its id and its arrays.


class AgentsEpisode(NamedTuple):
    """Holding the version keeps it loaded, whatever happens on disk."""

    version: ServedVersion
    agents: Agents

    async def states(self, is_heavy: bool) -> dict[str, str]:
        is_heavy = is_heavy or len(self.agents) > LIGHT_ROWS
        return await computing(is_heavy, encode_agents, self.version.codecs, self.agents)


async def find_episode(repository: Repository, request: ActRequest, is_heavy: bool) -> AgentsEpisode:
    """Return the episode that a request's `states` hold, or a new one."""
    _check_fields(request, repository.options.max_batch)
    given: Any = None if request.states is UNSET else request.states
    states = await computing(is_heavy, by_agent, given, "states")
    first = next((agent for agent, text in states.items() if text is not None), None)
    with for_agent(first or ""):
        artifact = None if first is None else await computing(is_heavy, artifact_of, states[first])
    version = await repository.find(request.model, request.label, artifact, request.episode_id)
    return AgentsEpisode(version, await computing(is_heavy, _read_agents, version, request, states))


def _check_fields(request: ActRequest, max_batch: int) -> None:
    request.require_plural()
    check_batch_size(len(request.observations), max_batch)
    if request.episode_ids is not None:
        raise Error("bad-argument", "The agents are in one episode. Use `episode_id`.")


def _read_agents(version: ServedVersion, request: ActRequest, states: dict[str, str | None]) -> Agents:
    """Decode the states. An agent that lacks one joins only if none is missing: else it would forget in silence."""
    agents = decode_agents(version.spec, version.codecs, states)
    policies = AgentPolicies(version.spec, request.policy)
    lacking = [
        agent
        for agent in observations_by_agent(request.observations)
        if agent not in states and version.runners[policies.of(agent)].stateful
    ]
    if lacking and request.states is UNSET:
        raise Error(
            "bad-state",
            f"The policy of the agent {brief(lacking[0])} remembers earlier steps, so it needs `states`. "
            'Send "states": null to start an episode, and from then on the states of the previous reply.',
        )
    if lacking and not are_all_agents(states):
        raise Error(
            "bad-state",
            f"`states` has nothing for {listing(lacking)}, and is not all of the previous reply's. "
            "Send each one's state, or null for one that starts.",
        )
    return agents


async def step_agents(
    repository: Repository,
    episode: AgentsEpisode,
    request: ActRequest,
    recorder: Recorder | None,
    request_id: str | None,
    is_heavy: bool,
) -> tuple[Reply, AgentsEpisode]:
    """Return the reply without its states, and the episode after this step."""
    _check_fields(request, repository.options.max_batch)
    version, before = episode
    is_heavy = is_heavy or len(before) + len(request.observations) > LIGHT_ROWS
    number = next((agent.state.episode for agent in before.values()), 0)
    if recorder and not number:
        number = recorder.new_number(request.episode_id)
    step = await computing(is_heavy, _prepare, episode, request, number, repository.options.max_body)
    policies = [version.policies[group.policy_id] for group in step.groups]
    results = await asyncio.gather(
        *(policy.submit(group.batch) for policy, group in zip(policies, step.groups, strict=True))
    )
    after = await computing(is_heavy, step.after, results)
    if recorder:
        is_episode = bool(before) or request.states is not UNSET
        for policy, group, result in zip(policies, step.groups, results, strict=True):
            rows = [
                Row(state, reward, request.episode_id, request_id, agent)
                if is_episode
                else Row(None, step.rewards.get(agent), request.episode_id, request_id, agent)
                for agent, state, reward in zip(group.agents, group.states, group.rewards, strict=True)
            ]
            recorder.add(policy, group.batch, result, rows, None if is_episode else number)
    return await computing(is_heavy, _reply, version, request, step, results), AgentsEpisode(version, after)


def _prepare(episode: AgentsEpisode, request: ActRequest, number: int, max_body: int) -> AgentsStep:
    version, before = episode
    policies = AgentPolicies(version.spec, request.policy)
    played = {agent: item.policy_id for agent, item in before.items()}
    played |= {
        agent: policies.of(agent, played.get(agent)) for agent in observations_by_agent(request.observations)
    }
    size = sum(
        _AGENT_BYTES + len(agent) + version.runners[name].state_bytes for agent, name in played.items()
    )
    if len(played) > 1 and size > max_body:
        raise Error(
            "too-large",
            f"The states of the episode's {len(played)} agents take {size} bytes, and the limit is {max_body}. "
            "Send `states` without the agents that have left.",
        )
    seed: Any = request.seed
    return AgentsStep(
        version.runners,
        before,
        request.observations,
        request.rewards,
        request.action_masks,
        policy=request.policy,
        explore=bool(request.explore),
        seed=seed,
        value=request.wants_value,
        episode=number,
    )


def _reply(version: ServedVersion, request: ActRequest, step: AgentsStep, results: list[StepResult]) -> Reply:
    reply: Reply = {key: dict.fromkeys(step.agents) for key in ("actions", *request.included.values())}
    for group, result in zip(step.groups, results, strict=True):
        for key, column in columns(version.runners[group.policy_id], result, request).items():
            reply[key].update(zip(group.agents, column, strict=True))
    return {**reply, "version": version.label}
