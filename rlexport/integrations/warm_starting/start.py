"""`warm_start`: an artifact's weights and filter statistics, into a built algorithm."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

from rlexport.formats.errors import Error
from rlexport.integrations.warm_starting.config import (
    fitting_model,
    fitting_scaling,
    fitting_training,
    require_family,
)
from rlexport.integrations.warm_starting.loading import load_networks
from rlexport.integrations.warm_starting.networks import Networks, arrange
from rlexport.integrations.warm_starting.observations import connector_plan, load_filter
from rlexport.integrations.warm_starting.origin import Origin, read_origin
from rlexport.integrations.warm_starting.rehearsal import (
    Rehearsal,
    copy_parts,
    loses_tanh,
    require_same_answers,
)
from rlexport.integrations.warm_starting.sac_critics import initial_alpha, load_critics
from rlexport.integrations.warm_starting.target import algorithm_name, choose_module, served_agents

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
    require_family(origin, algorithm_name(algorithm))
    rehearsal = copy_parts(algorithm, choose_module(algorithm, origin, module))
    agents = served_agents(algorithm.config, rehearsal, origin)
    try:
        notes = _load(rehearsal, origin, networks, agents)
    except Error as error:
        raise Error(
            error.code, error.message + _advice(algorithm.config, rehearsal, origin, networks)
        ) from error
    _install(algorithm, rehearsal)
    notes += _losses(algorithm.config, origin, networks)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return [f"An artifact holds no {_NEVER_KEPT[origin.family]}.", *notes]


def _load(rehearsal: Rehearsal, origin: Origin, networks: Networks, agents: list[Any]) -> list[str]:
    module = rehearsal.module
    load_networks(module, origin, networks)
    load_filter(origin, rehearsal.to_module, agents)
    for agent in agents:
        require_same_answers(rehearsal, origin, agent)
    notes = load_critics(module, origin, networks) if origin.family == "SAC" else []
    if hasattr(module, "make_target_networks"):
        for online, target in module.get_target_network_pairs():
            target.load_state_dict(online.state_dict())
    return notes


def _losses(config: Any, origin: Origin, networks: Networks) -> Iterator[str]:
    if origin.family == "PPO" and not networks.value_head:
        yield "The artifact holds no value function, so the critic starts afresh."
    if origin.family == "SAC" and initial_alpha(origin).get("initial_alpha") != config.initial_alpha:
        yield f"The entropy weight starts from the config's initial_alpha, {config.initial_alpha}."
    if loses_tanh(origin):
        yield (
            "Today's SAC leaves out the tanh when exploration is off. It samples as the artifact does, "
            "but its greedy actions are larger."
        )


def _advice(config: Any, rehearsal: Rehearsal, origin: Origin, networks: Networks) -> str:
    """Name what differs from the config that fits."""
    given = vars(config) | rehearsal.module.catalog._model_config_dict
    fitting = fitting_model(origin, networks) | (
        fitting_training(origin, networks) if origin.family == "DQN" else {}
    )
    if origin.spec.action_scaling != "none":
        fitting |= fitting_scaling(origin)
    wanted = [f"{key}={value!r}" for key, value in fitting.items() if given.get(key) != value]
    present = [type(connector).__name__ for connector in rehearsal.to_module.connectors]
    wanted += [f"the connector {name}" for name, _ in connector_plan(origin) if name not in present]
    needs = f"It needs {', '.join(wanted)}. " if wanted else ""
    advice = f"\n{needs}`rlexport.warm_start_config(artifact)` gives the config that fits."
    if wanted:
        return advice
    return (
        f"{advice} If this is that config, the environment's bounds have changed, or the old release prepared "
        "observations as today's can't: a Box of 128 numbers, or a Dict in unsorted order."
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
