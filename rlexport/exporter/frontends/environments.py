"""The spaces of standard environments, retired ones included, so that they need no package."""

import math
import re
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, import_extra
from rlexport.formats.spaces import Box, Discrete, SpacePair, Tuple, box
from rlexport.formats.spaces.gym import from_gym
from rlexport.isolation.guest.envs.key_orders import first_observations

_HUGE = float(np.finfo(np.float32).max)


def _within(*high: float) -> Box:
    bound = np.array(high, np.float32)
    return box(-bound, bound, bound.shape)


def _mujoco(observations: int, actions: int, force: float = 1.0) -> SpacePair:
    return Box((observations,), "float64"), _within(*[force] * actions)


_MOUNTAIN = box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32), (2,))
_STANDARD: dict[str, SpacePair] = {
    r"CartPole-v[01]": (_within(4.8, _HUGE, math.radians(24), _HUGE), Discrete(2)),
    r"Pendulum-v[01]": (_within(1, 1, 8), _within(2)),
    r"MountainCar-v0": (_MOUNTAIN, Discrete(3)),
    r"MountainCarContinuous-v0": (_MOUNTAIN, _within(1)),
    r"Acrobot-v1": (_within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi), Discrete(3)),
    r"LunarLander-v[23]": (Box((8,)), Discrete(4)),
    r"LunarLanderContinuous-v[23]": (Box((8,)), _within(1, 1)),
    r"BipedalWalker(Hardcore)?-v[23]": (Box((24,)), _within(1, 1, 1, 1)),
    r"FrozenLake-v[01]": (Discrete(16), Discrete(4)),
    r"FrozenLake8x8-v[01]": (Discrete(64), Discrete(4)),
    r"CliffWalking-v[01]": (Discrete(48), Discrete(4)),
    r"Taxi-v[23]": (Discrete(500), Discrete(6)),
    r"Blackjack-v[01]": (Tuple((Discrete(32), Discrete(11), Discrete(2))), Discrete(2)),
    r"Hopper-v[2-5]": _mujoco(11, 3),
    r"(HalfCheetah|Walker2d)-v[2-5]": _mujoco(17, 6),
    r"Swimmer-v[2-5]": _mujoco(8, 2),
    r"Reacher-v[24]": _mujoco(11, 2),
    r"Ant-v[23]": _mujoco(111, 8),
    r"Humanoid(Standup)?-v[2-4]": _mujoco(376, 17, 0.4),
    r"InvertedPendulum-v[245]": _mujoco(4, 1, 3),
    r"InvertedDoublePendulum-v[24]": _mujoco(11, 1),
}
# A module before the colon would be imported.
_PLAIN_ID = re.compile(r"([\w-]+/)?[\w.-]+-v\d+")


def recorded_env_spaces(name: str | None) -> SpacePair | None:
    """Return the spaces of the id that a run records. Nothing that a checkpoint names is imported."""
    for pattern, pair in _STANDARD.items():
        if re.fullmatch(pattern, name or ""):
            return pair
    return None


def env_spaces(env: Any) -> SpacePair:
    """Return the spaces of an environment that the user names or passes."""
    if not isinstance(env, str):
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise Error("bad-argument", f"env must be an environment or its id, not {brief(env)}.")
        return from_gym(env.observation_space), from_gym(env.action_space)
    if pair := recorded_env_spaces(env):
        return pair
    with _made(env) as made:
        return env_spaces(made)


def _made(name: str) -> Any:
    gymnasium = import_extra("gymnasium", "eval", f"Looking up the environment {brief(name)}")
    try:
        return gymnasium.make(name)
    except Exception as error:  # An environment's constructor may raise anything.
        raise Error(
            "needs-spaces", f"Gymnasium can't make {brief(name)}: {error} Give its spaces with --spaces FILE."
        ) from error


def env_observations(env: Any) -> list[Any]:
    """Return the `first_observations` of an environment that the user names or passes, or none if it does not run."""
    with ExitStack() as stack, suppress(Exception):
        return first_observations(stack.enter_context(_made(env)) if isinstance(env, str) else env)
    return []


def shown_env(name: str | None) -> str | None:
    """Return the name for the spec, unless it is a path, an address or anything else that may be private."""
    short = (name or "").rpartition(":")[2] if re.fullmatch(r"[\w.]+:[\w-].*", name or "") else name or ""
    return (
        short
        if len(short) <= 80 and (_PLAIN_ID.fullmatch(short) or re.fullmatch(r"[\w.-]+", short))
        else None
    )
