"""Which agents a multi-agent RLModule serves. RLlib keeps that only as a pickled function."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from rlexport.errors import Error, brief, listing, shell_word
from rlexport.exporter.frontends.rllib.context import BY_AGENT, Context
from rlexport.exporter.frontends.rllib.module_stack.connectors import is_built_in, module_input
from rlexport.exporter.frontends.rllib.notes import Notes
from rlexport.formats.spaces.comparison import mismatches


@dataclass(frozen=True)
class Role:
    """One entry of the artifact: a module behind one agent's connectors."""

    name: str
    agent: str | None = None
    serves: tuple[str, ...] = ()  # Agents that it is known or assumed to be for.


def roles(context: Context) -> list[Role]:
    checkpoint, policy_id = context.checkpoint, context.policy_id
    connectors, own_filters = context.stored.observation_connectors or [], _filtered_agents(context)
    stated = [agent for agent, policy in context.options.agents.items() if policy == policy_id]
    if not checkpoint.agent_spaces and not own_filters:
        return [Role(policy_id, serves=tuple(stated))]
    every = list(checkpoint.agent_spaces or sorted(own_filters))
    if unknown := [agent for agent in stated if agent not in every]:
        raise Error(
            "bad-argument",
            f"--agent names {listing(unknown)}, and the checkpoint's agents are {listing(every)}.",
        )
    if not all(map(is_built_in, connectors)):
        _fits(
            context, every[0]
        )  # This traces the user's connectors, which shows whether they tell agents apart.
    differ = bool(own_filters) or BY_AGENT in context.traces
    agents = stated or _guess(
        context, [agent for agent in every if agent not in context.options.agents], differ
    )
    if len(agents) > 1 and (differ or not _interchangeable(context, agents)):
        return [Role(agent, agent, (agent,)) for agent in agents]
    serves = agents if stated or differ else _paired(context)
    return [Role(policy_id, agents[0], tuple(serves))]


def tells_agents_apart(context: Context) -> bool:
    """Return whether a module acts differently for some agents, so that one entry can't stand for them all."""
    agents = list(context.checkpoint.agent_spaces)
    has_own_steps = len(_filtered_agents(context)) > 1 or BY_AGENT in context.traces
    return has_own_steps or not _interchangeable(context, agents)


def _filtered_agents(context: Context) -> set[str]:
    connectors = context.stored.observation_connectors or []
    return {agent for connector in connectors for agent in connector.filters if agent is not None}


def _paired(context: Context) -> list[str]:
    """Return the agents that a module served, where it acts alike for any and they only name it to callers.

    So nothing is refused here. Agents that neither their spaces nor their names pair stay unpaired, and under
    `strict` so do those that only their names would.
    """
    checkpoint, policy_id = context.checkpoint, context.policy_id
    names = [*checkpoint.policies, *checkpoint.unread_policies]
    certain, by_name = [], {}
    for agent in checkpoint.agent_spaces:
        if agent in context.options.agents or agent in names:
            continue
        fitting = [
            name for name in names if name not in checkpoint.policies or _fits(_as(context, name), agent)
        ]
        if fitting == [policy_id]:
            certain.append(agent)
        elif len(fitting) > 1:
            by_name[agent] = next((name for name in fitting if _named_alike(agent, name, fitting)), None)
    # One name that matches may be chance, as the agent 1 and the snapshot main_v1 do.
    if context.options.strict or None in by_name.values() or policy_id not in by_name.values():
        return certain
    context.notes.assume(
        "Nothing records which module served each agent, so they are paired by their names.",
        _agent_options(by_name),
    )
    return certain + [agent for agent, name in by_name.items() if name == policy_id]


def _as(context: Context, policy_id: str) -> Context:
    return dataclasses.replace(context, policy_id=policy_id, stored=context.checkpoint.policies[policy_id])


def _agent_options(policies: Mapping[str, object]) -> str:
    return " ".join("--agent " + shell_word(f"{agent}={policy}") for agent, policy in policies.items())


def _guess(context: Context, agents: list[str], has_filters: bool) -> list[str]:
    policy_id, policies = context.policy_id, context.checkpoint.policies
    if not agents and not has_filters:  # Such as a league's frozen copy, which any agent that fits could use.
        agents = list(context.checkpoint.agent_spaces)
    if not agents:
        raise Error(
            "needs-settings",
            f"--agent leaves no agent, and so no filter, for {brief(policy_id)}. Convert it in a run of its own, "
            "or leave it out by naming the others with --policy.",
        )
    fitting = [agent for agent in agents if _fits(context, agent)] or agents
    if not has_filters and _interchangeable(context, fitting):
        return fitting
    rivals = [_as(context, name) for name in policies if name != policy_id]
    unread = context.checkpoint.unread_policies
    only_here = (
        [] if unread else [agent for agent in fitting if not any(_fits(rival, agent) for rival in rivals)]
    )
    if only_here == fitting:
        return fitting
    chosen = [
        agent
        for agent in fitting
        if agent in only_here or _named_alike(agent, policy_id, [*policies, *unread])
    ]
    if not chosen and (declared := [item for item in fitting if _has_its_actions(context, item)]) != fitting:
        chosen = declared
    if not chosen:
        raise Error(
            "needs-settings",
            f"The agents {listing(fitting)} differ in their filters or spaces, and nothing records which of them "
            f"{brief(policy_id)} served. Say so with --agent AGENT=POLICY.",
        )
    context.notes.assume(
        f"Nothing records which agents {brief(policy_id)} served. Their names and spaces suggest {listing(chosen)}.",
        _agent_options(dict.fromkeys(chosen, policy_id)),
    )
    return chosen


def _named_alike(agent: str, policy_id: str, policies: list[str]) -> bool:
    """Return whether no other policy's name is as like the agent's: the same, one inside the other, or of the
    same number.
    """

    def likeness(name: str) -> int:
        digits = ["".join(filter(str.isdigit, text)) for text in (agent, name)]
        if name in agent or agent in name:
            return 3 if agent == name else 2
        return int(bool(digits[0]) and digits[0] == digits[1])

    return likeness(policy_id) > max(likeness(name) for name in policies if name != policy_id)


def _fits(context: Context, agent: str) -> bool:
    """Return whether the module can have served the agent.

    RLlib rescales an action to the agent's own bounds, whatever the module was declared with. So other bounds
    rule a module out only where another has the agent's.
    """
    if not _takes_its_observation(context, agent):
        return False
    if _has_its_actions(context, agent):
        return True
    declared, checkpoint = context.stored.model_action_space, context.checkpoint
    assert declared is not None
    return not mismatches(checkpoint.agent_spaces[agent][1], declared) and not any(
        _has_its_actions(rival, agent) and _takes_its_observation(rival, agent)
        for rival in (
            _as(context, name) for name, item in checkpoint.policies.items() if item.weights is not None
        )
    )


def _has_its_actions(context: Context, agent: str) -> bool:
    spaces = context.checkpoint.agent_spaces.get(agent)
    return spaces is None or context.stored.model_action_space in (None, spaces[1])


def _takes_its_observation(context: Context, agent: str) -> bool:
    spaces = context.checkpoint.agent_spaces.get(agent)
    if spaces is None:
        return True
    try:
        module_input(dataclasses.replace(context, notes=Notes(), traced={}), spaces, agent, {})
    except Error:
        return False
    return True


def _interchangeable(context: Context, agents: list[str]) -> bool:
    spaces = [context.checkpoint.agent_spaces.get(agent) for agent in agents]
    return all(pair == spaces[0] for pair in spaces)
