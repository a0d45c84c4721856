"""The fields of a request for actions, and of its reply."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET

from rlexport.errors import Error
from rlexport.runtime.inputs import MAX_ID

Name = Annotated[str, msgspec.Meta(max_length=MAX_ID)]
_Included = Literal["dist_inputs", "value", "logp", "state", "states"]
_PLURALS = {"dist_inputs": "dist_inputs", "value": "values", "logp": "logps"}
# More rows than this take too long on the event loop, however short the body is.
LIGHT_ROWS = 256

Reply = dict[str, Any]


class ActRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A misspelt field is refused: ignoring "explor" or "rewrad" would give a wrong action in silence.

    The plural fields are lists for a batch, and dicts for a multi-agent step.
    """

    observation: Any = UNSET
    obs: Any = UNSET
    state: str | msgspec.UnsetType | None = UNSET
    reward: Any = None
    action_mask: Any = None
    episode_id: Any = None
    observations: Any = UNSET
    states: list[str | None] | dict[str, str | None] | msgspec.UnsetType | None = UNSET
    rewards: Any = None
    action_masks: Any = None
    episode_ids: list[Any] | None = None
    model: Name | None = None
    version: Name | int | None = None
    policy: Name | int | dict[Name, Name | int] | None = None
    explore: bool | None = False
    seed: int | float | None = None
    include: Annotated[tuple[_Included, ...], msgspec.Meta(max_length=64)] | None = ()
    request_id: Any = None

    @property
    def label(self) -> str | None:
        return None if self.version is None else str(self.version)

    @property
    def one_policy(self) -> str | int | None:
        if isinstance(self.policy, dict):
            raise Error("bad-argument", "`policy` may be a dict by agent only where `observations` is one.")
        return self.policy

    @property
    def wants_value(self) -> bool:
        return "value" in (self.include or ())

    @property
    def included(self) -> dict[str, str]:
        """The fields of a StepResult that are asked for, each with its key in a reply of several rows."""
        return {name: key for name, key in _PLURALS.items() if name in (self.include or ())}

    def require_singular(self) -> None:
        if self.observation is UNSET:
            raise Error("bad-argument", "The body needs `observation`, or `observations` for a batch.")
        if not (
            self.states in (None, UNSET) and self.rewards is self.action_masks is self.episode_ids is None
        ):
            raise Error(
                "bad-argument",
                "`states`, `rewards`, `action_masks` and `episode_ids` go with `observations`. "
                "Use `state`, `reward`, `action_mask` and `episode_id`.",
            )

    def require_plural(self) -> None:
        if not (self.observation is self.state is UNSET and self.reward is self.action_mask is None):
            raise Error(
                "bad-argument",
                "`observations` goes with `states`, `rewards` and `action_masks`, not with their singular forms.",
            )
