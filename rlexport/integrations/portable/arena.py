"""Copies of one environment, stepped side by side. Each is in a lane, numbered from 0."""

from __future__ import annotations

import logging
import os
import random
import traceback
from typing import Any

import numpy as np

from ...exporter.tracing.exchange import Refusal
from .atari import AtariGame
from .games import Game, TeamGame
from .making import is_env, make_env
from .sketches import sketch_env

_OWN_FRAMES = (f'File "{os.path.dirname(__file__)}', 'File "<frozen importlib')


class Arena:
    def __init__(self, source: Any, config: dict[str, Any], seed: int, max_steps: int) -> None:
        self._source, self._config, self._seed, self._max_steps = source, config, seed, max_steps
        self._envs: list[Any] = []
        self._games: list[Game] = []
        self._seeds: list[int] = []
        self._teams = False

    def sketch(self, teams: bool) -> dict[str, Any]:
        """Comes first. `teams` says that there are several agents, where the environment does not."""
        self._grow(1)
        try:
            sketch = sketch_env(self._envs[0], teams)
        except Exception as error:
            raise _failure("when asked for its spaces", error) from error
        self._teams = sketch["teams"]
        return sketch

    def start(self, seeds: list[int], atari: dict[str, Any] | None) -> dict[int, Any]:
        """Begin an episode for each seed, and give each lane's first turn."""
        self._grow(len(seeds))
        _seed_globals(seeds[0])
        kind = TeamGame if self._teams else Game
        self._games = [AtariGame(env, **atari) if atari else kind(env) for env in self._envs[: len(seeds)]]
        self._seeds, turns = seeds, {}
        for lane, seed in enumerate(seeds):
            try:
                turns[lane] = self._games[lane].start(seed)
            except (Exception, SystemExit) as error:
                raise _failure(f"in reset, with the seed {seed}", error) from error
        return turns

    def step(self, actions: dict[int, dict[str, Any]]) -> tuple[dict[int, Any], dict[int, Any]]:
        """The next turns, and the scores of the lanes that have ended."""
        turns, scores = {}, {}
        for lane, chosen in actions.items():
            game = self._games[lane]
            game.length += 1
            try:
                turn = game.step(chosen)
            except (Exception, SystemExit) as error:
                where = f"in step {game.length} of the episode with the seed {self._seeds[lane]}"
                raise _failure(where, error) from error
            if game.over or game.length >= self._max_steps:
                scores[lane] = game.returns, game.length, not game.over, game.info
            else:
                turns[lane] = turn
        return turns, scores

    def close(self) -> None:
        """An environment that the user made stays open."""
        for env in () if is_env(self._source) else self._envs:
            try:
                getattr(env, "close", lambda: None)()
            except Exception:
                logging.getLogger("rlexport").warning("The environment failed to close.", exc_info=True)

    def _grow(self, count: int) -> None:
        while len(self._envs) < count:
            _seed_globals(self._seed + len(self._envs))
            env = checked_env(self._source, self._config, len(self._envs))
            if not self._envs:
                _warn_of_learning_wrappers(env)
            if any(env is other for other in self._envs):
                raise Refusal(
                    "bad-argument", "The callable gives the same environment each time. Set --envs 1."
                )
            self._envs.append(env)


def checked_env(source: Any, config: dict[str, Any], copy: int) -> Any:
    """Make an environment. Whatever the user's code raises becomes a refusal with its traceback."""
    try:
        return make_env(source, config, copy)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        raise _failure("while it was made", error) from error


def _warn_of_learning_wrappers(env: Any) -> None:
    """Warn of each wrapper that keeps running statistics and has not been frozen."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        fields = getattr(env, "__dict__", {})
        if any(map(_is_running_statistics, fields.values())) and fields.get("_update_running_mean", True):
            logging.getLogger("rlexport").warning(
                "The wrapper %s is still learning its running statistics. Those from training are in no "
                "checkpoint, so the policy's inputs and the returns are not what they were. Put the saved "
                "statistics back and freeze them, with `update_running_mean = False` for Gymnasium's wrappers.",
                type(env).__name__,
            )
        env = fields.get("env", fields.get("par_env"))


def _is_running_statistics(value: Any) -> bool:
    """Whether it has the fields of the RunningMeanStd that Gym, Gymnasium and most copies of it share."""
    return {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys()


def _seed_globals(seed: int) -> None:
    """Many environments ignore their seed, and draw from these."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _failure(where: str, error: BaseException) -> Refusal:
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(line for line in lines if not line.lstrip().startswith(_OWN_FRAMES))
    return Refusal("code-failed", f"The environment failed {where}:\n{text.rstrip()}")
