"""One step of a multi-agent episode, which `load` and the server share. Agents on one policy make one batch."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from rlexport.errors import Error, brief, listing
from rlexport.formats.spec import Spec
from rlexport.formats.state import State, StateCodec, agents_hash_of, policy_of
from rlexport.runtime.inputs import read_id, read_reward
from rlexport.runtime.runner import Runner, States, StepBatch, StepResult, overflow_error, overflowed_rows

T = TypeVar("T")


class Agent(NamedTuple):
    """An agent that has acted. It stays with its policy."""

    policy_id: str
    state: State


Agents = dict[str, Agent]


def by_agent(values: Mapping[Any, T] | None, name: str) -> dict[str, T]:
    """Return a dict with its agents' ids as text, as JSON has them."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise Error("bad-argument", f"`{name}` must be a dict by agent, not {brief(values)}.")
    named = {read_id(agent, "An agent's id"): value for agent, value in values.items()}
    if len(named) < len(values):
        raise Error("bad-argument", f"`{name}` has an agent twice, as a number and as text.")
    return named


def observations_by_agent(observations: Any) -> dict[str, Any]:
    if not isinstance(observations, Mapping):
        raise Error("bad-observation", f"`observations` must be a dict by agent, not {brief(observations)}.")
    return by_agent(observations, "observations")


def rewards_by_agent(rewards: Any) -> dict[str, float]:
    read = {}
    for agent, reward in by_agent(rewards, "rewards").items():
        if reward is not None:
            with for_agent(agent):
                read[agent] = float(read_reward(reward))
    return read


@contextmanager
def for_agent(agent: str) -> Iterator[None]:
    """Name the agent in any Error."""
    try:
        yield
    except Error as error:
        raise Error(error.code, f"For the agent {brief(agent)}: {error}") from None


class AgentPolicies:
    """Says which policy plays an agent. `stated` is one for all agents, or a dict for some."""

    def __init__(self, spec: Spec, stated: Any) -> None:
        self._spec = spec
        is_dict = isinstance(stated, Mapping)
        self._for_all = None if is_dict or stated is None else spec.choose_policy(stated)
        each = by_agent(stated, "policy") if is_dict else {}
        self._each = {agent: spec.choose_policy(policy) for agent, policy in each.items()}

    @property
    def stated(self) -> str | dict[str, str] | None:
        """What was stated, as plain text."""
        return self._each or self._for_all

    def of(self, agent: str, so_far: str | None = None) -> str:
        """Return the agent's policy. `so_far` is the one that has played it in this episode."""
        stated = self._each.get(agent, self._for_all)
        if stated is not None and so_far not in (None, stated):
            raise Error(
                "bad-state",
                f"The agent {brief(agent)} began on the policy {brief(so_far)}, not {brief(stated)}. "
                "Set its state to null to start it anew.",
            )
        found = (so_far, stated, self._spec.policy_of(agent), self._spec.shared_policy)
        if (name := next((name for name in found if name is not None), None)) is None:
            known = [agent for policy in self._spec.policies.values() for agent in policy.agents]
            raise Error(
                "not-found",
                f"Nothing says which policy plays the agent {brief(agent)}. The policies are "
                f"{listing(self._spec.policies)}{f', for the agents {listing(known)}' if known else ''}. "
                "Set `policy` to {AGENT: POLICY} or to one policy for all agents, or convert with --agent.",
            )
        return name


def decode_agents(spec: Spec, codecs: Mapping[str, StateCodec], states: Mapping[str, object]) -> Agents:
    """Read each agent's state. One whose state is None is left out, and so starts when it next acts."""
    agents = {}
    for agent, text in states.items():
        if text is not None:
            with for_agent(agent):
                policy_id = policy_of(text, spec)
                agents[agent] = Agent(policy_id, codecs[policy_id].decode(text, of_agent=True))
    return agents


def encode_agents(codecs: Mapping[str, StateCodec], agents: Agents) -> dict[str, str]:
    everyone = _hash(agents)
    return {agent: codecs[policy_id].encode(state, everyone) for agent, (policy_id, state) in agents.items()}


def are_all_agents(states: Mapping[str, object]) -> bool:
    """Return whether these are the states of every agent that has acted. `decode_agents` has checked them."""
    texts = {agent: text for agent, text in states.items() if text is not None}
    return {agents_hash_of(text) for text in texts.values()} <= {_hash(texts), _hash(states)}


def _hash(agents: Iterable[str]) -> int:
    return zlib.crc32("\0".join(sorted(agents)).encode()) | 1


class Group(NamedTuple):
    """The agents that one policy plays in this step. The lists are in the order of the batch's rows."""

    policy_id: str
    agents: list[str]
    states: list[State]
    rewards: list[float | None]  # Since each one's last action.
    batch: StepBatch


class AgentsStep:
    """Checks a step, and makes a batch for each policy. `after` then gives the agents' next states.

    Only the agents in `observations` act. As in RLlib, what the others earn meanwhile adds up until their turn.
    """

    def __init__(
        self,
        runners: Mapping[str, Runner],
        before: Agents,
        observations: Any,
        rewards: Any,
        masks: Any,
        *,
        policy: Any,
        explore: bool,
        seed: int | None,
        value: bool,
        episode: int = 0,
    ) -> None:
        self._before = before
        self._observations = observations_by_agent(observations)
        self.agents = list(self._observations)
        self._masks = by_agent(masks, "action_masks")
        self._explore, self._seed, self._value = explore, seed, value
        self.rewards = rewards_by_agent(rewards)
        self._has_rewards = rewards is not None
        # A mask under a misspelt id would leave the real agent unmasked.
        self._refuse_strangers("action_masks", self._masks, self._observations.keys() - self._masks.keys())
        policies = AgentPolicies(next(iter(runners.values())).bundle.spec, policy)
        played: dict[str, list[str]] = {}
        for agent in self._observations:
            so_far = before[agent].policy_id if agent in before else None
            played.setdefault(policies.of(agent, so_far), []).append(agent)
        self.groups = [self._group(runners[name], agents, episode) for name, agents in played.items()]

    def after(self, results: Sequence[StepResult]) -> Agents:
        """Return every agent's next state, given each group's result."""
        agents = {
            agent: Agent(policy_id, state._replace(pending_reward=self._earned(agent, state)))
            for agent, (policy_id, state) in self._before.items()
        }
        for group, result in zip(self.groups, results, strict=True):
            if rows := overflowed_rows(result):
                raise overflow_error(f"the agent {brief(group.agents[rows[0]])}")
            for row, (agent, state) in enumerate(zip(group.agents, group.states, strict=True)):
                agents[agent] = Agent(group.policy_id, result.next_state(state, row))
        return agents

    def _earned(self, agent: str, state: State) -> float:
        return state.pending_reward + self.rewards.get(agent, 0.0)

    def _refuse_strangers(self, name: str, given: Mapping[str, object], lacking: set[str]) -> None:
        strangers = lacking and [
            key for key in given if key not in self._observations and key not in self._before
        ]
        if strangers:
            raise Error(
                "bad-argument",
                f"`{name}` has nothing for {listing(sorted(lacking))}, and names {listing(strangers)}, "
                "which has not acted. Correct the id, or give a value for each agent that acts.",
            )

    def _group(self, runner: Runner, agents: list[str], episode: int) -> Group:
        runner.check_exploration(self._explore, self._seed)
        states = [
            self._before[agent].state if agent in self._before else runner.initial_state for agent in agents
        ]
        if episode:
            states = [state._replace(episode=episode) for state in states]
        if runner.uses_reward:
            lacking = {agent for agent in agents if agent in self._before and agent not in self.rewards}
            self._refuse_strangers("rewards", self.rewards, lacking)
        rewards = [
            self._earned(agent, state) if state.step and self._has_rewards else None
            for agent, state in zip(agents, states, strict=True)
        ]
        observations = [self._observations[agent] for agent in agents]
        masks = [self._masks.get(agent) for agent in agents]
        # An agent's noise then depends neither on who else acts nor on their order.
        rows = [zlib.crc32(agent.encode()) for agent in agents]
        try:
            batch = runner.prepare(
                observations,
                States.stack(states),
                rewards,
                explore=self._explore,
                seed=self._seed,
                rows=rows,
                value=self._value,
                masks=masks,
            )
        except Error:
            for at, agent in enumerate(agents):  # Finds the one at fault.
                with for_agent(agent):
                    runner.prepare_one(
                        observations[at], states[at], rewards[at], False, None, False, masks[at]
                    )
            raise
        return Group(runner.bundle.policy_id, agents, states, rewards, batch)
