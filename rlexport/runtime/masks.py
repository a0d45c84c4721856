"""Action masks that come with a request.

They apply to the graph's outputs, so they work on every engine and for artifacts of every format. Where the graph's
own choice is masked, it is made again as the graph makes it, and put in the state of a policy that remembers it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array, Discrete, MultiDiscrete
from rlexport.formats.spec import SMALLEST_NOISE, PolicySpec
from rlexport.runtime.inputs import in_row


class ActionMasks:
    """Checks and applies one policy's masks. A checked mask is flat, with a boolean for each of `dist_inputs`."""

    def __init__(self, policy: PolicySpec) -> None:
        self._policy, space = policy, policy.action_space
        self._counts = [space.n] if isinstance(space, Discrete) else list(getattr(space, "nvec", ()))
        self._starts = list(accumulate(self._counts, initial=0))
        self._parts = [slice(*ends) for ends in pairwise(self._starts)]
        self.width = self._starts[-1]
        self._memory = [at for at, tensor in enumerate(policy.state) if tensor.name in policy.action_state]

    @property
    def refusal(self) -> str | None:
        """Why the policy takes no mask, if it takes none."""
        policy = self._policy
        if not isinstance(policy.action_space, Discrete | MultiDiscrete):
            return f"its action space is {policy.action_space}, and not Discrete or MultiDiscrete"
        if policy.distribution not in ("categorical", "argmax"):
            return "its own code chooses the action"
        if policy.maps_actions:
            return (
                "a wrapper or connector in it changes the action that the network chose. "
                "Convert without that one, and apply it yourself"
            )
        return None

    def read(self, mask: Any) -> Array:
        if refusal := self.refusal:
            raise Error("unsupported", f"This policy takes no action mask, since {refusal}.")
        flat = self._flattened(mask)
        if flat is None or flat.dtype.kind not in "fiub" or not ((flat == 0) | (flat == 1)).all():
            parts = f", or a list of lists of the lengths {brief(self._counts)}" if self._counts[1:] else ""
            raise Error(
                "bad-argument",
                f"action_mask must be a list of {self.width} ones and zeros{parts}, with a 1 for each action that "
                f"is allowed, not {brief(mask)}. The action space is {self._policy.action_space}.",
            )
        allowed = flat.astype(bool)
        if not (open_parts := np.logical_or.reduceat(allowed, self._starts[:-1])).all():
            where = f" in entry {open_parts.argmin()} of the action" if self._counts[1:] else ""
            raise Error("bad-argument", f"action_mask allows nothing{where}.")
        return allowed

    def read_batch(self, masks: Any, rows: Sequence[int]) -> Array | None:
        """Check a mask or None for each row. `rows` are their numbers in a message."""
        if masks is None:
            return None
        is_list = isinstance(masks, list | tuple) or (isinstance(masks, np.ndarray) and masks.ndim)
        if not is_list or len(masks) != len(rows):
            raise Error(
                "bad-argument", f"`action_masks` must be a list of {len(rows)}, one for each observation."
            )
        if all(mask is None for mask in masks):
            return None
        allowed = np.ones((len(rows), self.width), bool)
        for at, mask in enumerate(masks):
            try:
                if mask is not None:
                    allowed[at] = self.read(mask)
            except Error as error:
                raise in_row(rows[at], error) from None
        return allowed

    def _flattened(self, mask: Any) -> Array | None:
        if not isinstance(mask, list | tuple | np.ndarray) or getattr(mask, "ndim", 1) == 0:
            return None
        try:
            if len(mask) == len(self._counts) and np.ndim(mask[0]):  # One for each entry, as in Gymnasium.
                fits = [np.shape(part) for part in mask] == [(count,) for count in self._counts]
                return np.concatenate(mask) if fits else None
            flat = np.asarray(mask) if len(mask) == self.width else None
        except (ValueError, TypeError):
            return None
        return flat if flat is not None and flat.ndim == 1 else None

    def mask(self, dist_inputs: Array, allowed: Array) -> Array:
        """Return the logits or Q-values with minus infinity for what is masked.

        A row is NaN where the model's own mask and this one leave nothing, so that it is refused.
        """
        with np.errstate(invalid="ignore"):
            masked: Array = dist_inputs + np.where(allowed, np.float32(0), np.float32(-np.inf))
        is_open = np.logical_or.reduceat(masked > -np.inf, self._starts[:-1], axis=1).all(axis=1)
        masked[~is_open] = np.nan
        return masked

    def choose(self, chosen: Array, masked: Array, noise: Array | None) -> Array:
        """Return the graph's own choice where it is allowed, and else the best allowed one under the same noise."""
        scores = masked
        if noise is not None:
            scores = masked - np.log(-np.log(np.clip(noise, SMALLEST_NOISE, 1 - 2 * SMALLEST_NOISE)))
        again = np.stack([scores[:, part].argmax(axis=1) for part in self._parts], axis=1)
        is_masked = np.isneginf(self._picked(masked, chosen))
        return np.where(is_masked, again, chosen.reshape(again.shape)).reshape(chosen.shape)

    def logp(self, masked: Array, chosen: Array) -> Array:
        with np.errstate(invalid="ignore"):
            tops = np.maximum.reduceat(masked, self._starts[:-1], axis=1).astype(np.float64)
            shifted = masked - np.repeat(tops, self._counts, axis=1)
            totals = np.add.reduceat(np.exp(shifted), self._starts[:-1], axis=1)
            logp: Array = (self._picked(shifted, chosen) - np.log(totals)).sum(axis=1)
        return logp.astype(np.float32)

    def remember(self, state: Sequence[Array], chosen: Array) -> Sequence[Array]:
        """Return the next state with these actions as the latest. Each is held as it is, or one-hot."""
        state, picks = list(state), chosen.reshape(len(chosen), -1)
        for at in self._memory:
            queue = state[at].reshape(*state[at].shape[:2], -1).copy()
            if queue.shape[-1] == self.width > len(self._counts):
                queue[:, -1] = 0
                np.put_along_axis(queue[:, -1], picks + self._starts[:-1], 1, axis=1)
            elif self.width > len(self._counts):  # Else there was never a choice.
                queue[:, -1] = picks
            state[at] = queue.reshape(state[at].shape)
        return state

    def _picked(self, columns: Array, chosen: Array) -> Array:
        return np.take_along_axis(columns, chosen.reshape(len(chosen), -1) + self._starts[:-1], axis=1)
