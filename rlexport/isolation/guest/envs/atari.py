"""An Atari game behind the wrappers that RLlib put around it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from ..errors import Refusal
from .adapters import SINGLE_AGENT, SingleAgentAdapter, reset

_KNOWN = {"NoopReset", "MaxAndSkip", "EpisodicLife", "FireReset", "WarpFrame", "FrameStack"}
_NOOP, _FIRE, _MOVE = 0, 1, 2


def emulator(env: Any) -> Any:
    """Return the environment that holds the ALE, or None."""
    core = getattr(env, "unwrapped", env)
    core = getattr(core, "gym_env", core)  # Early Gymnasium reached Atari through gym.
    return core if hasattr(core, "ale") and hasattr(core, "get_action_meanings") else None


class AtariAdapter(SingleAgentAdapter):
    """Plays an Atari game as RLlib's wrappers did.

    The policy sees each life as an episode. The score is the whole game's, unclipped, as RLlib reports it.
    """

    def __init__(self, env: Any, wrappers: dict[str, dict[str, int]], shape: tuple[int, ...]) -> None:
        super().__init__(env)
        if set(wrappers) - _KNOWN:
            raise Refusal(
                "unsupported", f"Unknown wrappers: {sorted(set(wrappers) - _KNOWN)}. Upgrade rlexport."
            )
        try:
            import cv2
        except ImportError as error:
            raise Refusal(
                "needs-extra",
                f"Shrinking Atari's frames as RLlib did needs OpenCV ({error}): pip install opencv-python-headless",
            ) from error
        self._cv2, self._emulator, self._wrappers = cv2, emulator(env), wrappers
        self._fires = "FireReset" in wrappers and "FIRE" in self._emulator.get_action_meanings()
        self._frames: deque[Any] = deque(maxlen=wrappers.get("FrameStack", {}).get("frames", 1))
        self._shape, self._lives = shape, 0

    def start(self, seed: int) -> dict[str, Any]:
        self.returns[SINGLE_AGENT] = 0.0
        screen = reset(self.env, seed)
        if "NoopReset" in self._wrappers:
            generator = self.env.unwrapped.np_random
            draw = getattr(generator, "integers", None) or generator.randint
            for _ in range(draw(1, self._wrappers["NoopReset"]["noop_max"] + 1)):
                if not self.over:
                    screen = self._advance(_NOOP)[0]
        self._lives = self._emulator.ale.lives()
        return self._begin_life(screen)

    def step(self, actions: dict[str, Any]) -> dict[str, Any]:
        screen, reward = self._repeat(actions[SINGLE_AGENT])
        if self._lost_life():
            return self._begin_life(self._pause())
        self._frames.append(self._shrink(screen))
        return {SINGLE_AGENT: (self._observation(), reward)}

    def _begin_life(self, screen: Any) -> dict[str, Any]:
        for action in (_FIRE, _MOVE) if self._fires else ():
            if not self.over:
                screen = self._repeat(action)[0]
                if self._lost_life():
                    self._pause()
        self._frames.extend([self._shrink(screen)] * (self._frames.maxlen or 1))
        return {SINGLE_AGENT: (self._observation(), None)}

    def _repeat(self, action: Any) -> tuple[Any, float]:
        screens, total = [], 0.0
        for _ in range(self._wrappers.get("MaxAndSkip", {}).get("skip", 1)):
            screen, reward = self._advance(action)
            screens.append(np.array(screen))
            total += reward
            if self.over:
                break
        return np.max(screens[-2:], axis=0), total

    def _lost_life(self) -> bool:
        before, self._lives = self._lives, self._emulator.ale.lives()
        return "EpisodicLife" in self._wrappers and not self.over and 0 < self._lives < before

    def _pause(self) -> Any:
        screen = self._repeat(_NOOP)[0]
        self._lives = self._emulator.ale.lives()
        return screen

    def _shrink(self, screen: Any) -> Any:
        size, grey = self._wrappers["WarpFrame"]["size"], self._cv2.cvtColor(screen, self._cv2.COLOR_RGB2GRAY)
        return self._cv2.resize(grey, (size, size), interpolation=self._cv2.INTER_AREA)

    def _observation(self) -> Any:
        # A model that stacks frames itself takes each with no channel axis.
        return np.stack(self._frames, axis=-1).reshape(self._shape)
