"""The interface for a whole multi-agent step, which `load` and `connect` give with `multi_agent=True`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from rlexport.errors import Error, listing
from rlexport.formats.spec import Spec
from rlexport.runtime.inputs import check_exploration, read_episode_id
from rlexport.runtime.policy import Decision
from rlexport.types import Action, ActionMask, AgentId, Observation

Observations = Mapping[AgentId, Observation]
Rewards = Mapping[AgentId, float]
Masks = Mapping[AgentId, ActionMask]


class MultiAgentEpisode(ABC):
    """Every agent's memory in one episode. Use it from one thread at a time. A step that fails changes nothing."""

    def __init__(
        self, policy: "MultiAgentPolicy", explore: bool, seed: int | None, episode_id: str | None
    ) -> None:
        policy._check_exploration(explore, seed)
        self._policy, self._explore, self._seed = policy, explore, seed
        self._id = read_episode_id(episode_id)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the states, so that a copy goes on from this step, apart from the original."""
        return _resume, (self._policy, self._explore, self._seed, self.states, self._id)

    def act(
        self, observations: Observations, rewards: Rewards | None = None, *, action_masks: Masks | None = None
    ) -> dict[AgentId, Action]:
        """Return the action of each agent that has an observation. One that is new joins.

        `rewards` is what the last step gave, to any agent. An agent's rewards add up until it acts again.
        """
        actions = self._step(observations, rewards, action_masks, False)
        return {agent: actions[str(agent)] for agent in observations}

    def decide(
        self, observations: Observations, rewards: Rewards | None = None, *, action_masks: Masks | None = None
    ) -> dict[AgentId, Decision]:
        """Return each action with the distribution's inputs and the value."""
        decisions = self._step(observations, rewards, action_masks, True)
        return {agent: decisions[str(agent)] for agent in observations}

    @property
    @abstractmethod
    def states(self) -> dict[str, str]:
        """What each agent remembers, as the opaque text that /act uses. Set it without an agent to forget that one."""

    @states.setter
    @abstractmethod
    def states(self, states: Mapping[AgentId, str | None]) -> None: ...

    @abstractmethod
    def _step(
        self, observations: Observations, rewards: Rewards | None, masks: Masks | None, decides: bool
    ) -> dict[str, Any]:
        """Return each agent's action, or with `decides` its Decision."""


def _resume(
    policy: "MultiAgentPolicy",
    explore: bool,
    seed: int | None,
    states: dict[str, str],
    episode_id: str | None,
) -> MultiAgentEpisode:
    episode = policy.episode(explore=explore, seed=seed, episode_id=episode_id)
    episode.states = states
    return episode


class MultiAgentPolicy(ABC):
    """All of an artifact's policies: `{agent: observation}` in, `{agent: action}` out. Threads can share it."""

    _spec: Spec

    @property
    def artifact_id(self) -> str:
        """The id of its artifact."""
        return self._spec.id

    @property
    def stateful(self) -> bool:
        """Whether any of the policies remembers earlier steps. If so, it acts only through `episode()`."""
        return any(policy.stateful for policy in self._spec.policies.values())

    def act(
        self,
        observations: Observations,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Masks | None = None,
    ) -> dict[AgentId, Action]:
        """Return the action of each agent that has an observation."""
        return self._lone_step(explore, seed).act(observations, action_masks=action_masks)

    def decide(
        self,
        observations: Observations,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Masks | None = None,
    ) -> dict[AgentId, Decision]:
        """Return each action with the distribution's inputs and the value."""
        return self._lone_step(explore, seed).decide(observations, action_masks=action_masks)

    @abstractmethod
    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> MultiAgentEpisode:
        """Start an episode. A server that records notes `episode_id`."""

    def close(self) -> None:  # noqa: B027
        """Close any connections to a server. A later call opens new ones."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Return the policy itself. It never changes, so a copied episode shares it."""
        return self

    def __repr__(self) -> str:
        return f"<MultiAgentPolicy of {listing(self._spec.policies)}>"

    def _lone_step(self, explore: bool, seed: int | None) -> MultiAgentEpisode:
        if self.stateful:
            raise Error(
                "bad-state",
                "A policy here remembers earlier steps, so it can't act on lone observations. "
                "Use `episode = policy.episode()`, then `episode.act(observations, rewards)` on every step.",
            )
        return self.episode(explore=explore, seed=seed)

    def _check_exploration(self, explore: bool, seed: int | None) -> None:
        """Check against a policy that can explore, if any can. Each step checks those that act."""
        policies = self._spec.policies
        check_exploration(
            self._spec, max(policies, key=lambda name: "explore" in policies[name].graphs), explore, seed
        )
