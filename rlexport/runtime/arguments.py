"""Checks on what comes with an observation, so that a loaded policy and a remote one refuse the same."""

import math
import numbers
from typing import Any

import numpy as np

from rlexport.formats.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Spec


def check_exploration(spec: Spec, policy_id: str, explore: object, seed: object) -> None:
    if explore is not None and not isinstance(explore, int | np.bool_):  # The text "false" would turn it on.
        raise Error("bad-argument", f"explore must be true or false, not {brief(explore)}.")
    if seed is not None and (
        not isinstance(seed, numbers.Integral) or isinstance(seed, bool) or not 0 <= int(seed) < 2**63
    ):
        raise Error("bad-argument", f"seed must be a whole number from 0 to 2**63 - 1, not {brief(seed)}.")
    policy = spec.policies[policy_id]
    if explore and "explore" not in policy.graphs:
        raise Error(
            "unsupported",
            f"This {spec.source.algorithm} policy has no distribution to sample "
            f"(it is {policy.distribution}). Leave `explore` off.",
        )


def read_reward(reward: Any) -> Array:
    if reward is None:
        raise Error(
            "bad-argument", "This policy uses the previous reward: pass `reward` on every step but the first."
        )
    number = reward.item() if isinstance(reward, np.ndarray | np.generic) and reward.size == 1 else reward
    if not isinstance(number, int | float) or abs(number) > 3e38 or math.isnan(number):
        raise Error("bad-argument", f"reward must be one finite number, not {brief(reward)}.")
    return np.array(number, np.float32)
