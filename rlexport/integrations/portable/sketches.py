"""An environment's agents and spaces as plain data, which can leave the Python that it runs in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .atari import emulator
from .games import SOLO, has_agents

_FIELDS = ("low", "high", "shape", "n", "start", "nvec")


def sketch_env(env: Any, teams: bool) -> dict[str, Any]:
    """`spaces` has a pair for each agent that declares one. `shared` is a pair that names no agent."""
    teams = teams or has_agents(env)
    plain = [_declared(env, name) for name in ("observation_space", "action_space")]
    if not teams:
        return {"teams": False, "atari": bool(emulator(env)), "spaces": {SOLO: _pair(plain)}, "shared": None}
    core = getattr(env, "unwrapped", env)
    owner = env if hasattr(env, "possible_agents") else core  # Gymnasium's wrappers hide the rest.
    known = (getattr(owner, name, None) for name in ("possible_agents", "_agent_ids"))
    agents = next(filter(None, known), ())
    spaces = {
        str(agent): _pair([_agent_space(owner, kind, agent) for kind in ("observation", "action")])
        for agent in agents
    }
    return {"teams": True, "atari": False, "spaces": spaces, "shared": _pair(plain)}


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
    return None if any(space is None for space in spaces) else [_sketch(space) for space in spaces]


def _sketch(space: Any) -> dict[str, Any]:
    sketch = {name: getattr(space, name) for name in _FIELDS if hasattr(space, name)}
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        sketch["spaces"] = {key: _sketch(part) for key, part in parts.items()}
    elif parts is not None:
        sketch["spaces"] = [_sketch(part) for part in parts]
    kinds = [kind.__name__ for kind in type(space).__mro__]
    return {**sketch, "kinds": kinds, "dtype": str(getattr(space, "dtype", None)), "text": repr(space)[:200]}
