"""An environment's agents and spaces as plain data, which can leave the Python that it runs in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlexport.isolation.guest.envs.adapters import SINGLE_AGENT, has_agents
from rlexport.isolation.guest.envs.atari import emulator
from rlexport.isolation.guest.spaces import from_gym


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
