"""Copies of one environment, stepped side by side, here or in a worker."""

from __future__ import annotations

import logging
import random
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from ..channel import Channel, forward_logs
from ..errors import Refusal, user_traceback
from ..spaces import from_gym
from .adapters import SINGLE_AGENT, MultiAgentAdapter, SingleAgentAdapter, has_agents
from .atari import AtariAdapter, emulator
from .making import is_env, make_env
from .rendering import MODE, frame_rate, render
from .wrapping import running_statistics, without_wrappers


class VectorEnv:
    def __init__(
        self,
        source: Any,
        config: dict[str, Any],
        seed: int,
        max_steps: int,
        folded: tuple[list[str], str | None],
    ) -> None:
        """`folded` are the wrappers that the artifact holds, which are taken off, and the one that it begins after."""
        self._folded = folded
        self._source, self._config, self._seed, self._max_steps = source, config, seed, max_steps
        self._envs: list[Any] = []
        self._adapters: list[SingleAgentAdapter] = []
        self._seeds: list[int] = []
        self._multi_agent = self._rendering = False

    def start_rendering(self) -> float:
        """Make the first copy so that it renders, and return its frames a second. Call this before all else."""
        self._rendering = True
        self._grow(1)
        return frame_rate(self._envs[0])

    def frame(self) -> Any:
        """Return the first copy's picture."""
        return render(self._envs[0])

    def env_spec(self, multi_agent: bool) -> dict[str, Any]:
        """Return the env spec. Call this first. `multi_agent` says so where the environment itself does not."""
        self._grow(1)
        try:
            env_spec = read_env_spec(self._envs[0], multi_agent)
        except Exception as error:
            raise _failure("when asked for its spaces", error) from error
        self._multi_agent = env_spec["multi_agent"]
        return env_spec

    def start(self, seeds: list[int], atari: dict[str, Any] | None) -> dict[int, Any]:
        """Begin an episode for each seed, and give each copy's first turn."""
        self._grow(len(seeds))
        _seed_globals(seeds[0])
        kind = MultiAgentAdapter if self._multi_agent else SingleAgentAdapter
        self._adapters = [
            AtariAdapter(env, **atari) if atari else kind(env) for env in self._envs[: len(seeds)]
        ]
        self._seeds, turns = seeds, {}
        for index, seed in enumerate(seeds):
            try:
                turns[index] = self._adapters[index].start(seed)
            except (Exception, SystemExit) as error:
                raise _failure(f"in reset, with the seed {seed}", error) from error
        return turns

    def step(self, actions: dict[int, dict[str, Any]]) -> tuple[dict[int, Any], dict[int, Any]]:
        """Step each copy, and return the next turns and the scores of the episodes that have ended, by index."""
        turns, scores = {}, {}
        for index, chosen in actions.items():
            adapter = self._adapters[index]
            adapter.length += 1
            try:
                turn = adapter.step(chosen)
            except (Exception, SystemExit) as error:
                where = f"in step {adapter.length} of the episode with the seed {self._seeds[index]}"
                raise _failure(where, error) from error
            if adapter.over or adapter.length >= self._max_steps:
                scores[index] = adapter.returns, adapter.length, not adapter.over, adapter.info
            else:
                turns[index] = turn
        return turns, scores

    def close(self) -> None:
        """Close the copies.

        An environment that the user made stays open.
        """
        for env in () if is_env(self._source) else self._envs:
            try:
                getattr(env, "close", lambda: None)()
            except Exception:
                logging.getLogger("rlexport").warning("The environment failed to close.", exc_info=True)

    def _grow(self, count: int) -> None:
        while len(self._envs) < count:
            _seed_globals(self._seed + len(self._envs))
            env = without_wrappers(self._make(len(self._envs)), *self._folded)
            if not self._envs:
                _warn_of_learning_wrappers(env)
            if any(env is other for other in self._envs):
                raise Refusal(
                    "bad-argument", "The callable gives the same environment each time. Set --envs 1."
                )
            self._envs.append(env)

    def _make(self, copy: int) -> Any:
        if self._rendering and not copy:
            try:
                return checked_env(self._source, {**self._config, "render_mode": MODE}, copy)
            except Refusal:  # Old gym takes the mode in `render`, and many an environment has only one.
                _seed_globals(self._seed)
        return checked_env(self._source, self._config, copy)


def checked_env(source: Any, config: dict[str, Any], copy: int, *, config_is_optional: bool = False) -> Any:
    """Make an environment. Whatever the user's code raises becomes a refusal with its traceback."""
    try:
        return make_env(source, config, copy, config_is_optional=config_is_optional)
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
        if running_statistics(env) and fields.get("_update_running_mean", True):
            logging.getLogger("rlexport").warning(
                "The wrapper %s is still learning its running statistics. Those from training are in no "
                "checkpoint, so the policy's inputs and the returns are not what they were. Put the saved "
                "statistics back and freeze them, with `update_running_mean = False` for Gymnasium's wrappers.",
                type(env).__name__,
            )
        env = fields.get("env", fields.get("par_env"))


def _seed_globals(seed: int) -> None:
    """Seed Python's and NumPy's global generators.

    Many environments ignore their seed, and draw from these.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _failure(where: str, error: BaseException) -> Refusal:
    return Refusal("code-failed", f"The environment failed {where}:\n{user_traceback(error)}")


def host(channel: Channel, log_level: int, arguments: tuple[Any, ...]) -> None:
    """Keep a VectorEnv in this worker, and call the methods that the parent names."""
    forward_logs(channel.send, log_level)
    with closing(VectorEnv(*arguments)) as vector_env:
        while True:
            method, arguments = channel.receive()
            if method == "closed":
                return
            channel.send("result", _plain(getattr(vector_env, method)(*arguments)))


def _plain(value: Any) -> Any:
    """Return a value as plain containers and arrays.

    The parent can't import the environment's own classes.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        return str(value)
    return array if array.ndim else array.item()


def read_env_spec(env: Any, multi_agent: bool) -> dict[str, Any]:
    """Return an environment's agents and spaces as plain data.

    `spaces` has a pair for each agent that declares one. `shared` is a pair that names no agent.
    """
    multi_agent = multi_agent or has_agents(env)
    plain = [_declared(env, name) for name in ("observation_space", "action_space")]
    if not multi_agent:
        return {
            "multi_agent": False,
            "atari": bool(emulator(env)),
            "spaces": {SINGLE_AGENT: _pair(plain)},
            "shared": None,
        }
    core = getattr(env, "unwrapped", env)
    owner = env if hasattr(env, "possible_agents") else core  # Gymnasium's wrappers hide the rest.
    known = (getattr(owner, name, None) for name in ("possible_agents", "_agent_ids"))
    agents = next(filter(None, known), ())
    spaces = {
        str(agent): _pair([_agent_space(owner, kind, agent) for kind in ("observation", "action")])
        for agent in agents
    }
    return {"multi_agent": True, "atari": False, "spaces": spaces, "shared": _pair(plain)}


def _declared(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    return None if callable(space) else space


def _agent_space(env: Any, kind: str, agent: Any) -> Any:
    single = getattr(env, f"{kind}_space", None)
    if callable(single):
        return single(agent)
    for holder in (getattr(env, f"{kind}_spaces", None), single):
        by_agent = getattr(holder, "spaces", holder)
        if isinstance(by_agent, Mapping) and agent in by_agent:
            return by_agent[agent]
    return None


def _pair(spaces: list[Any]) -> Any:
    return None if any(space is None for space in spaces) else [from_gym(space) for space in spaces]
