"""`warm_start_config`: the config of today's RLlib that an artifact fits."""

import os
from typing import Any

from rlexport.formats.errors import Error, brief, import_extra
from rlexport.integrations.warm_starting.networks import Networks, arrange, model_config
from rlexport.integrations.warm_starting.observations import build_connectors, connector_plan
from rlexport.integrations.warm_starting.origin import FAMILIES, Origin, read_origin
from rlexport.integrations.warm_starting.sac_critics import critic_config, initial_alpha


def warm_start_config(
    artifact: str | os.PathLike[str], *, policy: str | None = None, algorithm: str | None = None
) -> Any:
    """An AlgorithmConfig with the artifact's network, connectors and action scaling, for `warm_start`.

    All else has RLlib's defaults: an artifact records no hyperparameters.

    Args:
        artifact: The artifact's folder.
        policy: Which policy, if there are several.
        algorithm: "PPO", "APPO" or "IMPALA", to go on with another of the three than trained it.
    """
    origin = read_origin(artifact, policy)
    name, networks = algorithm or origin.source.algorithm, arrange(origin)
    require_family(origin, name)
    model = fitting_model(origin, networks)
    module = import_extra(f"ray.rllib.algorithms.{name.lower()}", "ray", "A warm start")
    config = getattr(module, f"{name}Config")().rl_module(model_config=model)
    config.environment(**fitting_scaling(origin))
    # Only a plain registered id: Gymnasium imports the module that any other may name.
    if origin.source.env in import_extra("gymnasium", "ray", "A warm start").registry:
        config.environment(origin.source.env)
    if plan := connector_plan(origin):
        config.env_runners(env_to_module_connector=build_connectors(plan))
    return config.training(**fitting_training(origin, networks))


def require_family(origin: Origin, name: str) -> None:
    if not isinstance(name, str) or FAMILIES.get(name) != origin.family:
        fitting = [other for other, family in FAMILIES.items() if family == origin.family]
        raise Error(
            "unsupported",
            f"This {origin.source.algorithm} policy can warm-start {' or '.join(fitting)}, not {brief(name)}.",
        )


def fitting_model(origin: Origin, networks: Networks) -> dict[str, Any]:
    return model_config(origin, networks) | (
        critic_config(origin, networks) if origin.family == "SAC" else {}
    )


def fitting_scaling(origin: Origin) -> dict[str, bool]:
    scaling = origin.spec.action_scaling
    return {"normalize_actions": "unsquash" in scaling, "clip_actions": scaling == "clip"}


def fitting_training(origin: Origin, networks: Networks) -> dict[str, Any]:
    if origin.family == "SAC":
        return initial_alpha(origin)
    if origin.family == "PPO":
        return {}
    options: dict[str, Any] = {"dueling": bool(networks.value_head)}
    if (support := origin.weights.get("support")) is not None:
        options |= {"num_atoms": len(support), "v_min": float(support[0]), "v_max": float(support[-1])}
    return options
