"""Which algorithm, module and agents a warm start is for, and whether their spaces are the artifact's."""

from typing import Any

from rlexport.formats.errors import Error, brief, listing
from rlexport.formats.gym_spaces import from_gym
from rlexport.formats.spaces import Box, Space, leaves
from rlexport.integrations.warm_starting.origin import FAMILIES, Origin
from rlexport.integrations.warm_starting.rehearsal import Rehearsal

_MAPPING_TRIES = 64  # The function may draw the module, as in self-play.


def algorithm_name(algorithm: Any) -> str:
    """That of RLlib's own class, from which the user's may derive."""
    own = [kind.__name__ for kind in type(algorithm).__mro__ if kind.__module__.startswith("ray.rllib.")]
    if "Algorithm" not in own:
        raise Error(
            "bad-argument",
            f"warm_start takes a built RLlib Algorithm, such as `config.build_algo()`, not {brief(algorithm)}.",
        )
    if own[0] in FAMILIES and not algorithm.config.enable_env_runner_and_connector_v2:
        raise Error(
            "unsupported", "A warm start needs RLlib's new API stack, and this algorithm is on the old one."
        )
    return own[0]


def choose_module(algorithm: Any, origin: Origin, wanted: str | None) -> str:
    every = list(algorithm.config.policies)
    chosen = wanted or (every[0] if len(every) == 1 else origin.policy.name)
    if chosen not in every:
        raise Error(
            "not-found",
            f"The algorithm has no module {brief(chosen)}: set `module` to one of {listing(every)}.",
        )
    return str(chosen)


def served_agents(config: Any, rehearsal: Rehearsal, origin: Origin) -> list[Any]:
    """A lone agent's id is None."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    observed, acted = rehearsal.to_module.input_observation_space, rehearsal.to_module.input_action_space
    spaces = {None: (observed, acted)}
    if config.is_multi_agent:
        episodes = [MultiAgentEpisode() for _ in range(_MAPPING_TRIES)]
        spaces = {
            agent: (observed[agent], acted[agent])
            for agent in observed.spaces
            if any(config.policy_mapping_fn(agent, episode) == rehearsal.module_id for episode in episodes)
        }
    if not spaces:
        raise Error(
            "mismatch", f"policy_mapping_fn gives the module {brief(rehearsal.module_id)} to no agent."
        )
    wanted = origin.spec.observation_space, origin.spec.action_space
    for pair in spaces.values():
        for side, ours, theirs in zip(("observation", "action"), wanted, map(from_gym, pair), strict=True):
            if _layout(ours) != _layout(theirs):
                raise Error(
                    "mismatch", f"The artifact's {side} space is {ours}, and the algorithm's is {theirs}."
                )
    return list(spaces)


def _layout(space: Space) -> list[object]:
    """Bounds may differ where they don't change the answers, which are checked later."""
    return [(path, leaf.shape if isinstance(leaf, Box) else leaf) for path, leaf in leaves(space, sort=True)]
