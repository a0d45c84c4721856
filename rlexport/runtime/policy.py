"""The interface that a loaded policy and a remote one share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from rlexport.formats.errors import Error
from rlexport.formats.gym_spaces import to_gym
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Spec, spec_to_json


@dataclass(frozen=True, eq=False, slots=True)
class Decision:
    """An action with what lay behind it."""

    action: Any
    dist_inputs: Array  # Flat: logits, means then log standard deviations, or Q-values.
    value: float | None  # None where the algorithm or the checkpoint has no value estimate.
    logp: float | None  # The sampled action's log-probability; None unless exploring.


class Episode(ABC):
    """One episode's memory. Use it from one thread at a time. A step that fails changes nothing."""

    @abstractmethod
    def act(self, obs: Any, reward: float | None = None) -> Any:
        """The next action. `reward` is what the previous one earned."""

    @abstractmethod
    def decide(self, obs: Any, reward: float | None = None) -> Decision:
        """Like `act`, with the distribution's inputs and the value."""

    @property
    @abstractmethod
    def state(self) -> str | None:
        """Everything remembered, as the opaque text that /act uses. None before the first step."""

    @state.setter
    @abstractmethod
    def state(self, state: str | None) -> None: ...


class Policy(ABC):
    """Turns the environment's observations into its actions. Safe to share between threads."""

    def __init__(self, spec: Spec, policy_id: str) -> None:
        self._spec, self._policy_id = spec, policy_id
        self._stateful = spec.policies[policy_id].stateful

    @property
    def name(self) -> str:
        """The policy's id in the checkpoint, such as "default_policy"."""
        return self._policy_id

    @property
    def artifact_id(self) -> str:
        return self._spec.id

    @property
    def spec(self) -> dict[str, Any]:
        """This policy's entry in spec.json."""
        entry: dict[str, Any] = spec_to_json(self._spec)["policies"][self._policy_id]
        return entry

    @property
    def stateful(self) -> bool:
        """Whether it remembers earlier steps, and so acts only through `episode()`."""
        return self._stateful

    @property
    def observation_space(self) -> Any:
        """As a Gymnasium space."""
        return to_gym(self._spec.policies[self._policy_id].observation_space)

    @property
    def action_space(self) -> Any:
        """As a Gymnasium space."""
        return to_gym(self._spec.policies[self._policy_id].action_space)

    @abstractmethod
    def act(self, obs: Any, *, explore: bool = False, seed: int | None = None) -> Any:
        """The action for one observation, as `env.step` takes it."""

    @abstractmethod
    def decide(self, obs: Any, *, explore: bool = False, seed: int | None = None) -> Decision:
        """Like `act`, with the distribution's inputs and the value."""

    @abstractmethod
    def act_batch(self, observations: Any, *, explore: bool = False, seed: int | None = None) -> list[Any]:
        """One action for each observation. Row i of a seeded batch draws from (seed, i)."""

    @abstractmethod
    def decide_batch(
        self, observations: Any, *, explore: bool = False, seed: int | None = None
    ) -> list[Decision]:
        """One Decision for each observation."""

    @abstractmethod
    def episode(self, *, explore: bool = False, seed: int | None = None) -> Episode:
        """Start an episode. Any policy can; a stateful one must."""

    def _require_stateless(self) -> None:
        if self._stateful:
            raise Error(
                "bad-state",
                "This policy remembers earlier steps, so it can't act on a lone observation. "
                "Use `episode = policy.episode()`, then `episode.act(obs, reward)` on every step.",
            )

    def __repr__(self) -> str:
        policy = self._spec.policies[self._policy_id]
        return f"<Policy {self._policy_id!r}: {policy.observation_space} -> {policy.action_space}>"
