"""`warm_start`: an artifact's weights and filter statistics, into a built algorithm."""

import os
import warnings
from contextlib import suppress
from typing import Any

from rlexport.formats.errors import Error, brief, listing
from rlexport.formats.gym_spaces import from_gym
from rlexport.formats.spaces import Space, leaves
from rlexport.integrations.warm_starting.config import fitting_model, fitting_scaling, require_family
from rlexport.integrations.warm_starting.loading import load_networks
from rlexport.integrations.warm_starting.networks import Networks, arrange
from rlexport.integrations.warm_starting.observations import connector_plan, load_filter
from rlexport.integrations.warm_starting.origin import FAMILIES, Origin, read_origin
from rlexport.integrations.warm_starting.rehearsal import (
    Rehearsal,
    copy_parts,
    loses_tanh,
    require_same_answers,
)
from rlexport.integrations.warm_starting.sac_critics import initial_alpha, load_critics

_NEVER_KEPT = {
    "PPO": "optimizer state, hyperparameters, counters, and the adapted KL coefficient",
    "DQN": "optimizer state, hyperparameters, counters, the replay buffer, and the place in the epsilon schedule",
    "SAC": "optimizer state, hyperparameters, counters, and the replay buffer",
}


def warm_start(
    algorithm: Any, artifact: str | os.PathLike[str], *, policy: str | None = None, module: str | None = None
) -> list[str]:
    """Load an artifact's actor, critic and filter statistics into an algorithm of today's RLlib.

    The algorithm must then answer as the artifact does. If it would not, this raises and changes nothing.

    Args:
        algorithm: A built PPO, APPO, IMPALA, DQN or SAC. `warm_start_config` gives the config that fits.
        artifact: The artifact's folder.
        policy: Which of the artifact's policies, if there are several.
        module: Which of the algorithm's modules. By default the only one, or the one named as the policy.

    Returns:
        What did not carry over, in sentences. Those that are peculiar to this artifact are warnings too.
    """
    origin = read_origin(artifact, policy)
    networks = arrange(origin)
    require_family(origin, _algorithm_name(algorithm))
    rehearsal = copy_parts(algorithm, _module_id(algorithm, origin, module))
    agents = _agents(algorithm, rehearsal, origin)
    try:
        notes = _load(rehearsal, origin, networks, agents)
    except Error as error:
        raise Error(error.code, error.message + _advice(algorithm, rehearsal, origin, networks)) from error
    _install(algorithm, rehearsal)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return [f"An artifact holds no {_NEVER_KEPT[origin.family]}.", *notes]


def _algorithm_name(algorithm: Any) -> str:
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


def _module_id(algorithm: Any, origin: Origin, wanted: str | None) -> str:
    every = list(algorithm.config.policies)
    chosen = wanted or (every[0] if len(every) == 1 else origin.policy.name)
    if chosen not in every:
        raise Error(
            "not-found",
            f"The algorithm has no module {brief(chosen)}: set `module` to one of {listing(every)}.",
        )
    return str(chosen)


def _agents(algorithm: Any, rehearsal: Rehearsal, origin: Origin) -> list[Any]:
    """The agents that the module serves, each with the artifact's spaces. A lone agent's id is None."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    observed, acted = rehearsal.to_module.input_observation_space, rehearsal.to_module.input_action_space
    spaces = {None: (observed, acted)}
    if algorithm.config.is_multi_agent:
        spaces = {}
        for agent in observed.spaces:
            # The function may draw the module, as in self-play.
            with suppress(KeyError):
                drawn = {algorithm.config.policy_mapping_fn(agent, MultiAgentEpisode()) for _ in range(64)}
                if rehearsal.module_id in drawn:
                    spaces[agent] = observed[agent], acted[agent]
    if not spaces:
        raise Error(
            "mismatch", f"policy_mapping_fn gives the module {brief(rehearsal.module_id)} to no agent."
        )
    for observed, acted in spaces.values():
        _require_same_layout("observation", from_gym(observed), origin.spec.observation_space)
        _require_same_layout("action", from_gym(acted), origin.spec.action_space)
    return list(spaces)


def _require_same_layout(side: str, theirs: Space, ours: Space) -> None:
    """Bounds may differ where they don't change the answers, which is checked after this."""
    layouts = [
        [
            (path, type(leaf), leaf.shape, getattr(leaf, "n", 0), getattr(leaf, "nvec", 0))
            for path, leaf in leaves(space, sort=True)
        ]
        for space in (theirs, ours)
    ]
    if layouts[0] != layouts[1]:
        raise Error("mismatch", f"The artifact's {side} space is {ours}, and the algorithm's is {theirs}.")


def _load(rehearsal: Rehearsal, origin: Origin, networks: Networks, agents: list[Any]) -> list[str]:
    module, notes = rehearsal.module, []
    if not type(module).__module__.startswith("ray.rllib.algorithms."):
        raise Error(
            "unsupported", f"A warm start needs RLlib's default RLModule, not {type(module).__name__}."
        )
    load_networks(module, origin, networks)
    load_filter(origin, rehearsal.to_module, agents)
    for agent in agents:
        require_same_answers(rehearsal, origin, agent)
    if origin.family == "PPO" and not networks.value_head:
        notes.append("The artifact holds no value function, so the critic starts afresh.")
    if origin.family == "SAC":
        notes += load_critics(module, origin, networks)
        if not initial_alpha(origin):
            notes.append(
                "The artifact holds no entropy weight, so alpha starts from the config's initial_alpha."
            )
    if loses_tanh(origin):
        notes.append(
            "Today's SAC leaves out the tanh when exploration is off. It samples as the artifact does, "
            "but its greedy actions are larger."
        )
    for online, target in (
        module.get_target_network_pairs() if hasattr(module, "make_target_networks") else ()
    ):
        target.load_state_dict(online.state_dict())
    return notes


def _advice(algorithm: Any, rehearsal: Rehearsal, origin: Origin, networks: Networks) -> str:
    """Name what differs from the config that fits."""
    config, given = (
        algorithm.config,
        rehearsal.module.catalog._model_config_dict
        if hasattr(rehearsal.module.catalog, "_model_config_dict")
        else {},
    )
    wanted = [
        f"{key}={value!r}"
        for key, value in fitting_model(origin, networks).items()
        if given.get(key) != value
    ]
    if origin.spec.action_scaling != "none":
        wanted += [
            f"{key}={value}"
            for key, value in fitting_scaling(origin).items()
            if getattr(config, key) != value
        ]
    present = [type(connector).__name__ for connector in rehearsal.to_module.connectors]
    wanted += [f"the connector {name}" for name, _ in connector_plan(origin) if name not in present]
    if wanted:
        return f" It needs {', '.join(wanted)}. `rlexport.warm_start_config(artifact)` gives the config that fits."
    return (
        " If the config is `rlexport.warm_start_config(artifact)`'s, the environment's bounds have changed, or "
        "the old release prepared observations as today's does not: a Box of 128 numbers, or a Dict in unsorted order."
    )


def _install(algorithm: Any, rehearsal: Rehearsal) -> None:
    """RLlib's own syncing does not wait for the runners, and passes over evaluation's filters."""
    module_id, filters = rehearsal.module_id, rehearsal.to_module.get_state()
    algorithm.learner_group.set_state({"learner": {"rl_module": {module_id: rehearsal.module.get_state()}}})
    state = {
        "rl_module": {module_id: rehearsal.module.get_state(inference_only=True)},
        "env_to_module_connector": filters,
    }
    for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
        group.foreach_env_runner(lambda runner: runner.set_state(state))
    if algorithm.env_to_module_connector is not None:
        algorithm.env_to_module_connector.set_state(filters)
