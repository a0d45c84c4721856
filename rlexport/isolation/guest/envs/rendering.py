"""An environment's picture, whichever API that has."""

from __future__ import annotations

import inspect
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import Refusal, user_traceback

MODE = "rgb_array"
_USUAL_RATE = 30.0


def render(env: Any) -> Any:
    """Return the picture as bytes: height, width, RGB. The global generators are left as they were."""
    generators = random.getstate(), np.random.get_state()
    try:
        frame = env.render(mode=MODE) if _takes_mode(env) else env.render()
    except (Exception, SystemExit) as error:
        raise _no_picture(f"render() failed:\n{user_traceback(error)}\n") from error
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
    if not isinstance(frame, np.ndarray):
        raise _no_picture(f"render() gave {'None' if frame is None else 'a ' + type(frame).__name__}. ")
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4) or not frame.size:
        raise _no_picture(f"render() gave an array of {frame.dtype} with the shape {frame.shape}. ")
    return frame[:, :, :3]


def require_render_mode(env: Any) -> None:
    """Refuse a ready environment that does not say that it renders. Asking it for a picture would take a reset."""
    mode = getattr(env, "render_mode", None)
    if mode != MODE and not _takes_mode(env):
        raise _no_picture(f"its render_mode is {mode!r}. ")


def frame_rate(env: Any) -> float:
    metadata = getattr(env, "metadata", None)
    stated = metadata if isinstance(metadata, Mapping) else {}
    rate = stated.get("render_fps") or stated.get("video.frames_per_second")
    return float(rate) if isinstance(rate, (int, float)) and 0.01 <= rate <= 1000 else _USUAL_RATE


def _takes_mode(env: Any) -> bool:
    """Return whether the mode is an argument of `render`, as before gym 0.26."""
    try:
        return "mode" in inspect.signature(getattr(env, "unwrapped", env).render).parameters
    except (AttributeError, TypeError, ValueError):
        return False


def _no_picture(cause: str) -> Refusal:
    return Refusal(
        "unsupported",
        f"The environment does not render: {cause}A video needs render() to give an array of uint8 with the shape "
        f"(height, width, 3). Make the environment with render_mode={MODE!r}, or leave out --video.",
    )
