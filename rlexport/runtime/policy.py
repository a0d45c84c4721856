"""The interface that a loaded policy and a remote one share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlexport.errors import Error
from rlexport.formats.spaces import Array, Space
from rlexport.formats.spec import Spec, spec_to_json
from rlexport.formats.summary import policy_rows, source_rows
from rlexport.runtime.inputs import read_episode_id
from rlexport.types import Action, ActionMask, Observation


@dataclass(frozen=True, eq=False, slots=True)
class Decision:
    """An action with what lay behind it.

    Attributes:
        action: What `env.step` takes, already rescaled or clipped.
        dist_inputs: Flat: logits, means then log standard deviations, or Q-values. A Dict's are by sorted key.
        value: The value estimate. None where the algorithm or the checkpoint has none.
        logp: The sample's log-probability before rescaling, as in RLlib. None unless exploring.
    """

    action: Action
    dist_inputs: Array
    value: float | None
    logp: float | None


class Episode(ABC):
    """One episode's memory. Use it from one thread at a time. A step that fails changes nothing."""

    def __init__(
        self, policy: "Policy", explore: bool, seed: int | None, episode_id: str | None = None
    ) -> None:
        self._policy, self._explore, self._seed = policy, explore, seed
        self._id = read_episode_id(episode_id)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the state, so that a copy goes on from this step, apart from the original."""
        return _resume, (self._policy, self._explore, self._seed, self.state, self._id)

    @abstractmethod
    def act(self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None) -> Action:
        """Return the next action. `reward` is what the previous one earned."""

    @abstractmethod
    def decide(
        self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None
    ) -> Decision:
        """Return the next action with the distribution's inputs and the value."""

    @property
    @abstractmethod
    def state(self) -> str | None:
        """Everything remembered, as the opaque text that /act uses, or None at first. Set it to rewind or resume."""

    @state.setter
    @abstractmethod
    def state(self, state: str | None) -> None: ...


def _to_gym(space: Space) -> Any:
    from rlexport.formats.spaces.gym import to_gym  # Loading and acting do without it.

    return to_gym(space)


def _resume(
    policy: "Policy", explore: bool, seed: int | None, state: str | None, episode_id: str | None = None
) -> Episode:
    episode = policy.episode(explore=explore, seed=seed, episode_id=episode_id)
    episode.state = state
    return episode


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
        """The id of its artifact."""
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
        return _to_gym(self._spec.policies[self._policy_id].observation_space)

    @property
    def action_space(self) -> Any:
        """As a Gymnasium space."""
        return _to_gym(self._spec.policies[self._policy_id].action_space)

    @property
    @abstractmethod
    def engine(self) -> str:
        """What runs the graphs, such as "onnxruntime"."""

    @property
    @abstractmethod
    def device(self) -> str:
        """Where they run, such as "cpu"."""

    @property
    @abstractmethod
    def weights(self) -> dict[str, Array]:
        """A copy of the weights, by name. A server does not hand them out."""

    @abstractmethod
    def act(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Action:
        """Return the action for one observation, as `env.step` takes it."""

    @abstractmethod
    def decide(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Decision:
        """Return the action with the distribution's inputs and the value."""

    @abstractmethod
    def act_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Action]:
        """Return one action for each observation. Row i of a seeded batch draws from (seed, i)."""

    @abstractmethod
    def decide_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Decision]:
        """Return one Decision for each observation."""

    @abstractmethod
    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> Episode:
        """Start an episode. Any policy can; a stateful one must. A server that records notes `episode_id`."""

    def close(self) -> None:  # noqa: B027
        """Close any connections to a server. A later call opens new ones."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Return the policy itself. It never changes, so a copied Episode shares it."""
        return self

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

    def _repr_html_(self) -> str:
        from html import escape

        rows = [
            ("policy", self._policy_id),
            ("artifact", f"{self._spec.id}, run by {self.engine} on {self.device}"),
            *source_rows(self._spec.source),
            *policy_rows(self._spec.policies[self._policy_id]),
        ]
        left = 'style="text-align: left; vertical-align: top"'
        cells = (
            f"<tr><th {left}>{escape(label)}</th><td {left}>{escape(text)}</td></tr>" for label, text in rows
        )
        # The classes keep MathJax from typesetting a name that has dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(cells)}</table>'
