"""`warm_start_config` and `warm_start`: the config that an artifact fits, and its weights in a built algorithm."""

import warnings
from collections.abc import Iterator
from typing import Any

from rlexport.errors import Error, brief, import_extra
from rlexport.storage.paths import StrPath
from rlexport.types import Algorithm
from rlexport.workflows.warm_start.connectors import build_connectors, connector_plan, load_filter
from rlexport.workflows.warm_start.dry_run import (
    DryRun,
    algorithm_name,
    choose_module,
    copy_parts,
    loses_tanh,
    require_same_answers,
    served_agents,
)
from rlexport.workflows.warm_start.networks import Networks, arrange, load_networks, model_config
from rlexport.workflows.warm_start.sac_critics import critic_config, initial_alpha, load_critics
from rlexport.workflows.warm_start.source import FAMILIES, SourcePolicy, read_source


def warm_start_config(artifact: StrPath, *, policy: str | None = None, algorithm: str | None = None) -> Any:
    """Return an AlgorithmConfig with the artifact's network, connectors and action scaling, for `warm_start`.

    All else has RLlib's defaults: an artifact records no hyperparameters.

    Args:
        artifact: The artifact's folder.
        policy: Which policy, if there are several.
        algorithm: "PPO", "APPO" or "IMPALA", to go on with another of the three than trained it.
    """
    source = read_source(artifact, policy)
    name, networks = algorithm or source.provenance.algorithm, arrange(source)
    require_family(source, name)
    model = fitting_model(source, networks)
    module = import_extra(f"ray.rllib.algorithms.{name.lower()}", "ray", "A warm start")
    config = getattr(module, f"{name}Config")().rl_module(model_config=model)
    config.environment(**fitting_scaling(source))
    # Only a plain registered id: Gymnasium imports the module that any other may name.
    if source.provenance.env in import_extra("gymnasium", "ray", "A warm start").registry:
        config.environment(source.provenance.env)
    if plan := connector_plan(source):
        config.env_runners(env_to_module_connector=build_connectors(plan))
    return config.training(**fitting_training(source, networks))


def require_family(source: SourcePolicy, name: str) -> None:
    if not isinstance(name, str) or FAMILIES.get(name) != source.family:
        fitting = [other for other, family in FAMILIES.items() if family == source.family]
        raise Error(
            "unsupported",
            f"This {source.provenance.algorithm} policy can warm-start {' or '.join(fitting)}, not {brief(name)}.",
        )


def fitting_model(source: SourcePolicy, networks: Networks) -> dict[str, Any]:
    return model_config(source, networks) | (
        critic_config(source, networks) if source.family == "SAC" else {}
    )


def fitting_scaling(source: SourcePolicy) -> dict[str, bool]:
    scaling = source.spec.action_scaling
    return {"normalize_actions": "unsquash" in scaling, "clip_actions": scaling == "clip"}


def fitting_training(source: SourcePolicy, networks: Networks) -> dict[str, Any]:
    if source.family == "SAC":
        return initial_alpha(source)
    if source.family == "PPO":
        return {}
    options: dict[str, Any] = {"dueling": bool(networks.value_head)}
    if (support := source.weights.get("support")) is not None:
        options |= {"num_atoms": len(support), "v_min": float(support[0]), "v_max": float(support[-1])}
    return options


_NEVER_KEPT = {
    "PPO": "optimizer state, hyperparameters, counters, and the adapted KL coefficient",
    "DQN": "optimizer state, hyperparameters, counters, the replay buffer, and the place in the epsilon schedule",
    "SAC": "optimizer state, hyperparameters, counters, and the replay buffer",
}


def warm_start(
    algorithm: Algorithm, artifact: StrPath, *, policy: str | None = None, module: str | None = None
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
    source = read_source(artifact, policy)
    networks = arrange(source)
    require_family(source, algorithm_name(algorithm))
    dry_run = copy_parts(algorithm, choose_module(algorithm, source, module))
    agents = served_agents(algorithm.config, dry_run, source)
    try:
        notes = _load(dry_run, source, networks, agents)
    except Error as error:
        raise Error(
            error.code, error.message + _advice(algorithm.config, dry_run, source, networks)
        ) from error
    _install(algorithm, dry_run)
    notes += _losses(algorithm.config, source, networks)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return [f"An artifact holds no {_NEVER_KEPT[source.family]}.", *notes]


def _load(dry_run: DryRun, source: SourcePolicy, networks: Networks, agents: list[Any]) -> list[str]:
    module = dry_run.module
    load_networks(module, source, networks)
    load_filter(source, dry_run.to_module, agents)
    for agent in agents:
        require_same_answers(dry_run, source, agent)
    notes = load_critics(module, source, networks) if source.family == "SAC" else []
    if hasattr(module, "make_target_networks"):
        for online, target in module.get_target_network_pairs():
            target.load_state_dict(online.state_dict())
    return notes


def _losses(config: Any, source: SourcePolicy, networks: Networks) -> Iterator[str]:
    if source.family == "PPO" and not networks.value_head:
        yield "The artifact holds no value function, so the critic starts afresh."
    if source.family == "SAC" and initial_alpha(source).get("initial_alpha") != config.initial_alpha:
        yield f"The entropy weight starts from the config's initial_alpha, {config.initial_alpha}."
    if loses_tanh(source):
        yield (
            "Today's SAC leaves out the tanh when exploration is off. It samples as the artifact does, "
            "but its greedy actions are larger."
        )


def _advice(config: Any, dry_run: DryRun, source: SourcePolicy, networks: Networks) -> str:
    """Name what differs from the config that fits."""
    given = vars(config) | dry_run.module.catalog._model_config_dict
    fitting = fitting_model(source, networks) | (
        fitting_training(source, networks) if source.family == "DQN" else {}
    )
    if source.spec.action_scaling != "none":
        fitting |= fitting_scaling(source)
    wanted = [f"{key}={value!r}" for key, value in fitting.items() if given.get(key) != value]
    present = [type(connector).__name__ for connector in dry_run.to_module.connectors]
    wanted += [f"the connector {name}" for name, _ in connector_plan(source) if name not in present]
    needs = f"It needs {', '.join(wanted)}. " if wanted else ""
    advice = f"\n{needs}`rlexport.warm_start_config(artifact)` gives the config that fits."
    if wanted:
        return advice
    return (
        f"{advice} If this is that config, the environment's bounds have changed, or the old release prepared "
        "observations as today's can't: a Box of 128 numbers, or a Dict in unsorted order."
    )


def _install(algorithm: Any, dry_run: DryRun) -> None:
    """Give the new weights and filters to the learners and to every runner.

    RLlib's own syncing does not wait for the runners, and passes over evaluation's filters.
    """
    module_id, filters = dry_run.module_id, dry_run.to_module.get_state()
    algorithm.learner_group.set_state({"learner": {"rl_module": {module_id: dry_run.module.get_state()}}})
    state = {
        "rl_module": {module_id: dry_run.module.get_state(inference_only=True)},
        "env_to_module_connector": filters,
    }
    for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
        group.foreach_env_runner(lambda runner: runner.set_state(state))
    if algorithm.env_to_module_connector is not None:
        algorithm.env_to_module_connector.set_state(filters)
