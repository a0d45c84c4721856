"""Which policy plays each agent, and whether the agent's spaces fit it."""

import fnmatch
import logging
import operator
from collections.abc import Mapping
from typing import Any

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Box, SpacePair
from rlexport.formats.spaces.comparison import mismatches
from rlexport.formats.spaces.gym import from_guest
from rlexport.formats.spec import PolicySpec, Spec
from rlexport.isolation.guest.envs.adapters import SINGLE_AGENT
from rlexport.workflows.evaluation.options import EvaluationOptions


def read_pair(forms: Any) -> SpacePair | None:
    """Return the spaces of one entry of an env spec, or None where the environment declares none."""
    return (from_guest(forms[0]), from_guest(forms[1])) if forms else None


def policy_mismatches(spaces: SpacePair, policy: PolicySpec) -> list[str]:
    """Return how an agent's spaces differ from those that a policy was trained for.

    An observation's bounds may differ, since they don't enter the network. An action's may not if it is scaled to
    them. Types count, since pixels as bytes and pixels as floats are seldom on one scale.
    """
    bounds = None if policy.action_scaling == "none" and not policy.folding else 1e-6
    return [
        *mismatches(spaces[0], policy.observation_space, "observation", dtypes=True),
        *mismatches(spaces[1], policy.action_space, "action", dtypes=True, bounds=bounds),
    ]


class PolicyMapping:
    """Every agent that the environment declares is checked at once, and any other when it appears."""

    def __init__(self, spec: Spec, options: EvaluationOptions, env_spec: dict[str, Any]) -> None:
        self._spec, self._options, self._env_spec = spec, options, env_spec
        self.policies: dict[str, str] = {}
        self.atari: dict[str, Any] | None = None  # AtariAdapter's arguments, where its wrappers are due.
        if isinstance(options.agents, Mapping) and (known := list(env_spec["spaces"])):
            for pattern in map(str, options.agents):
                if not any(_matches(agent, pattern) for agent in known):
                    raise Error("bad-argument", f"There is no agent {brief(pattern)}, only {listing(known)}.")
        for agent in sorted(env_spec["spaces"]):
            self.policy_of(agent)

    def policy_of(self, agent: str) -> str:
        if agent not in self.policies:
            spaces = self._spaces(agent)
            chosen = self._choose(agent, spaces)
            if spaces:
                self._require_fit(agent, spaces, chosen)
            self.policies[agent] = chosen
        return self.policies[agent]

    def _spaces(self, agent: str) -> SpacePair | None:
        if own := self._env_spec["spaces"].get(agent):
            return read_pair(own)
        shared = self._env_spec["shared"] or []
        parts = [_part_of(half, agent) for half in shared]
        # An old multi-agent environment declares one pair even where its agents differ.
        first, *others = self._spec.policies.values()
        alike = not any(
            policy_mismatches((item.observation_space, item.action_space), first) for item in others
        )
        return read_pair(parts) if alike or not any(map(operator.is_, parts, shared)) else None

    def _choose(self, agent: str, spaces: SpacePair | None) -> str:
        spec, stated = self._spec, self._stated(agent)
        if stated is not None or agent == SINGLE_AGENT or len(spec.policies) == 1:
            return spec.choose_policy(stated)
        if (paired := spec.policy_of(agent)) is not None:
            return paired
        fitting = [
            name for name, policy in spec.policies.items() if spaces and not policy_mismatches(spaces, policy)
        ]
        if len(fitting) == 1:
            return fitting[0]
        raise Error(
            "bad-argument",
            f"Nothing says which of the policies {listing(fitting or spec.policies)} plays the agent {brief(agent)}. "
            "Say so with --agent AGENT=POLICY, where AGENT may hold a *.",
        )

    def _stated(self, agent: str) -> str | None:
        agents = self._options.agents
        if callable(agents):
            return str(agents(agent))
        patterns = {str(pattern): str(policy) for pattern, policy in (agents or {}).items()}
        matching = (policy for pattern, policy in patterns.items() if _matches(agent, pattern))
        return patterns.get(agent) or next(matching, self._options.policy)

    def _require_fit(self, agent: str, spaces: SpacePair, name: str) -> None:
        policy, seen = self._spec.policies[name], spaces[0]
        wanted = policy.observation_space
        if policy.after:
            logging.getLogger("rlexport").warning(
                "The policy %s takes the output of %s, so the environment must give that.",
                brief(name),
                policy.after,
            )
        raw_screen = self._env_spec["atari"] and isinstance(seen, Box) and seen.shape[2:] == (3,)
        if policy.env_wrappers and raw_screen and isinstance(wanted, Box):
            wrappers = {wrapper.name: wrapper.arguments for wrapper in policy.env_wrappers}
            self.atari, spaces = {"wrappers": wrappers, "shape": wanted.shape}, (wanted, spaces[1])
        if problems := policy_mismatches(spaces, policy):
            who = "The environment" if agent == SINGLE_AGENT else f"The agent {brief(agent)}"
            raise Error(
                "mismatch",
                f"{who} does not fit the policy {brief(name)}: its {'; its '.join(problems)}. "
                "Give the environment the config and the wrappers that it had in training.",
            )


def _matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatch.fnmatchcase(agent, pattern)


def _part_of(space: dict[str, Any], agent: str) -> Any:
    """Return the agent's member, if the space is a Dict by agent."""
    members = space.get("spaces")
    named = {str(key): member for key, member in members.items()} if isinstance(members, Mapping) else {}
    return named.get(agent, space)
