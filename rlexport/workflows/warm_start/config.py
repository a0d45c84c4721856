"""`warm_start_config`: the config of today's RLlib that an artifact fits."""

from typing import Any

from rlexport.errors import Error, brief, import_extra
from rlexport.storage.paths import StrPath
from rlexport.workflows.warm_start.connectors import build_connectors, connector_plan
from rlexport.workflows.warm_start.networks import Networks, arrange, model_config
from rlexport.workflows.warm_start.sac_critics import critic_config, initial_alpha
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
