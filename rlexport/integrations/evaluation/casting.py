"""Which policy plays each agent."""

import fnmatch
import operator
from collections.abc import Mapping
from typing import Any

from rlexport.formats.errors import Error, brief, listing
from rlexport.formats.spaces import Box
from rlexport.formats.spec import Spec
from rlexport.integrations.evaluation.fitting import SpacePair, misfits, read_pair
from rlexport.integrations.evaluation.options import Options
from rlexport.integrations.portable.games import SOLO


class Cast:
    """Every agent that the environment declares is checked at once, and any other when it appears."""

    def __init__(self, spec: Spec, options: Options, sketch: dict[str, Any]) -> None:
        self._spec, self._options, self._sketch = spec, options, sketch
        self.policies: dict[str, str] = {}
        self.atari: dict[str, Any] | None = None  # AtariGame's arguments, where its wrappers are due.
        if isinstance(options.agents, Mapping) and (known := list(sketch["spaces"])):
            for pattern in map(str, options.agents):
                if not any(_matches(agent, pattern) for agent in known):
                    raise Error("bad-argument", f"There is no agent {brief(pattern)}, only {listing(known)}.")
        for agent in sorted(sketch["spaces"]):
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
        if own := self._sketch["spaces"].get(agent):
            return read_pair(own)
        shared = self._sketch["shared"] or []
        parts = [_part_of(half, agent) for half in shared]
        # An old multi-agent environment declares one pair even where its agents differ.
        first, *others = self._spec.policies.values()
        alike = not any(misfits((item.observation_space, item.action_space), first) for item in others)
        return read_pair(parts) if alike or not any(map(operator.is_, parts, shared)) else None

    def _choose(self, agent: str, spaces: SpacePair | None) -> str:
        spec, stated = self._spec, self._stated(agent)
        if stated is not None or agent == SOLO or len(spec.policies) == 1:
            return spec.choose_policy(stated)
        paired = [name for name, policy in spec.policies.items() if agent in policy.agents]
        if paired or agent in spec.policies:  # An agent may have the name of a policy that does not play it.
            return next(iter(paired), agent)
        fitting = [name for name, policy in spec.policies.items() if spaces and not misfits(spaces, policy)]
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
        raw_screen = self._sketch["atari"] and isinstance(seen, Box) and seen.shape[2:] == (3,)
        if policy.env_wrappers and raw_screen and isinstance(wanted, Box):
            wrappers = {wrapper.name: wrapper.arguments for wrapper in policy.env_wrappers}
            self.atari, spaces = {"wrappers": wrappers, "shape": wanted.shape}, (wanted, spaces[1])
        if problems := misfits(spaces, policy):
            who = "The environment" if agent == SOLO else f"The agent {brief(agent)}"
            raise Error(
                "mismatch",
                f"{who} does not fit the policy {brief(name)}: its {'; its '.join(problems)}. "
                "Give the environment the config and the wrappers that it had in training.",
            )


def _matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatch.fnmatchcase(agent, pattern)


def _part_of(space: dict[str, Any], agent: str) -> Any:
    """The agent's member, if the space is a Dict by agent."""
    members = space.get("spaces")
    named = {str(key): member for key, member in members.items()} if isinstance(members, Mapping) else {}
    return named.get(agent, space)
