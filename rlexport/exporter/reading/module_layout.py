"""The RLModule layouts: a folder for each module, with the connectors and the config elsewhere."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlexport.exporter.reading.checkpoint import Checkpoint, StoredPolicy
from rlexport.exporter.reading.configs import class_lineage, env_name, fields_of, overridden, read_config
from rlexport.exporter.reading.connectors import (
    CONSTRUCTOR_FILE,
    Pipeline,
    constructor_parts,
    read_constructor,
    read_pipeline,
)
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, noting, quoted
from rlexport.exporter.reading.files import load, load_dict, load_json, state_file, subfolders
from rlexport.exporter.reading.markers import iteration_of, ray_version
from rlexport.exporter.reading.records import class_name
from rlexport.exporter.reading.spaces import dict_members, is_space, read_space
from rlexport.exporter.reading.specs import DEFAULT_ID, add_module_spec, noted_space, policy_id
from rlexport.exporter.reading.weights import policy_from_weights
from rlexport.formats.errors import Error, brief

EARLY_MARKER = "rl_module_metadata.json"  # Before Ray 2.32 a module has this, and no constructor file.
# Where the modules' folders lie below an algorithm's checkpoint.
MODULE_PLACES = (
    ("learner_group", "learner", "rl_module"),
    ("learner", "learner", "rl_module"),
    ("learner", "module_state"),
)
_PIPELINE_PLACES = ("env_runner", ".")  # At the root where the algorithm has no EnvRunner of its own.


def modules_folder(path: Path) -> Path | None:
    """The folder of modules in a checkpoint of an algorithm, of its learner group or of a learner."""
    tails = [place[start:] for place in MODULE_PLACES for start in range(len(place))]
    return next((folder for tail in tails if subfolders(folder := path.joinpath(*tail))), None)


def read_algorithm(path: Path, state: dict[Any, Any], ignored: Counter[str], only: str | None) -> Checkpoint:
    """`state` is the algorithm's own, if it has one. `only` is the one module to read."""
    cls, stored_config = state.get("algorithm_class"), state.get("config")
    if stored_config is None:
        with blaming(path / CONSTRUCTOR_FILE):
            cls, args, kwargs = constructor_parts(load_dict(path / CONSTRUCTOR_FILE, ignored))
            stored_config = args[0] if args else kwargs["config"]
    config = read_config(stored_config)
    if (folder := modules_folder(path)) is None:
        raise Error(
            "corrupt", f"{quoted(path)} is incomplete: it has no folder with the weights. {COPY_AGAIN}"
        )
    checkpoint = Checkpoint(
        path,
        "rlmodule",
        {item.name: read_module(item) for item in subfolders(folder) if only in (None, item.name)},
        ray_version(path, folder),
        class_lineage(cls),
        env_name(config),
        iteration_of(path, state),
        state_keys=frozenset(key for key in state if isinstance(key, str)),
        ignored=ignored,
    )
    for name in _listed_modules(folder) - checkpoint.policies.keys() if only is None else ():
        message = f"{quoted(path)} lists the module {brief(name)}, whose folder is missing. {COPY_AGAIN}"
        checkpoint.policies[name] = StoredPolicy(None, problems=[Error("corrupt", message)])
    per_module = fields_of(config.get("algorithm_config_overrides_per_module"))
    for name, policy in checkpoint.policies.items():
        policy.config, policy.config_kind = overridden(config, read_config(per_module.get(name))), "merged"
    _add_pipelines(checkpoint)
    return checkpoint


def _listed_modules(folder: Path) -> set[str]:
    """The ids that the MultiRLModule had, where its own files tell."""
    with suppress(Error), blaming(folder):
        if (folder / EARLY_MARKER).is_file():
            return set(load_json(folder / EARLY_MARKER)["module_spec_dict"]["module_specs"])
        _, args, kwargs = read_constructor(folder)
        return set(map(policy_id, kwargs.get("rl_module_specs") or fields_of(args[0])["modules"]))
    return set()


def read_modules(path: Path) -> Checkpoint:
    """Read one module's folder, a MultiRLModule's or a learner's, apart from any algorithm."""
    folder = modules_folder(path) or path
    members = [item for item in subfolders(folder) if _is_module(item)]
    if members:
        policies = {item.name: read_module(item) for item in members}
    else:
        named = path.parent.name in (place[-1] for place in MODULE_PLACES)
        policies = {path.name if named else DEFAULT_ID: read_module(path)}
    return Checkpoint(path, "rlmodule", policies, ray_version(path, *members[:1]))


def _is_module(folder: Path) -> bool:
    return (folder / EARLY_MARKER).is_file() or (
        (folder / CONSTRUCTOR_FILE).is_file() and state_file(folder, "module_state") is not None
    )


def read_module(folder: Path) -> StoredPolicy:
    policy = StoredPolicy(None)
    with noting(policy.problems, folder):
        policy = policy_from_weights(load(_weights_file(folder)))
    with noting(policy.problems, folder):
        if (folder / EARLY_MARKER).is_file():
            spec = load_json(folder / EARLY_MARKER)["module_spec_dict"]
            cls, fields = spec["module_class"], spec["module_config"]
        else:
            cls, args, kwargs = read_constructor(folder)
            fields = (
                kwargs if "observation_space" in kwargs else fields_of(args[0] if args else kwargs["config"])
            )
        policy.class_name = policy.module_class = class_name(cls)
        add_module_spec(policy, fields)
        policy.model_observation_space = noted_space(policy, fields.get("observation_space"), "observation")
        policy.model_action_space = noted_space(policy, fields.get("action_space"), "action")
    return policy


def _weights_file(folder: Path) -> Path:
    early = folder / "module_state_dir"
    if (early / "module_state.index").is_file():
        raise Error(
            "unsupported",
            f"{quoted(early)} holds a TensorFlow RLModule in TensorFlow's own checkpoint format, which is "
            "not supported. Where the algorithm's checkpoint has a `policies` folder, convert that.",
        )
    place = early if early.is_dir() else folder
    return state_file(place, "module_state") or place / "module_state.pkl"


def _add_pipelines(checkpoint: Checkpoint) -> None:
    problems: list[Error] = []
    observing = _pipeline(checkpoint.path, "env_to_module_connector", problems)
    acting = _pipeline(checkpoint.path, "module_to_env_connector", problems)
    if not problems and not (observing and acting) and _lacks_saved_connectors(checkpoint):
        message = f"{quoted(checkpoint.path)} lacks its env_runner folder, with the connectors. {COPY_AGAIN}"
        problems.append(Error("corrupt", message))
    spaces = observing.spaces if observing and len(observing.spaces) == 2 else (None, None)
    by_agent = observing is not None and _add_agent_spaces(checkpoint, observing)
    for policy in checkpoint.policies.values():
        policy.problems += problems
        policy.observation_connectors = list(observing.connectors) if observing else None
        policy.action_connectors = list(acting.connectors) if acting else None
        policy.connectors_in_order = all(pipeline.in_order for pipeline in (observing, acting) if pipeline)
        if not by_agent:
            policy.observation_space = noted_space(policy, spaces[0], "observation")
            policy.action_space = noted_space(policy, spaces[1], "action")


def _lacks_saved_connectors(checkpoint: Checkpoint) -> bool:
    """Whether RLlib will have saved connectors of the user's. Offline and early runs save none."""
    config = next(iter(checkpoint.policies.values())).config
    has_own = config.get("_env_to_module_connector") or config.get("_module_to_env_connector")
    has_runner = config.get("input") == "sampler" and config.get("create_local_env_runner", True)
    return bool(has_own and has_runner and (checkpoint.path / CONSTRUCTOR_FILE).is_file())


def _pipeline(path: Path, name: str, problems: list[Error]) -> Pipeline | None:
    folder = next((path / place / name for place in _PIPELINE_PLACES if (path / place / name).is_dir()), None)
    if folder is None and (path / "env_runner").is_dir():
        folder = path / "env_runner" / name  # Every EnvRunner saves both, so this copy is incomplete.
    if folder is not None:
        with noting(problems, folder):
            return read_pipeline(folder)
    return None


def _add_agent_spaces(checkpoint: Checkpoint, pipeline: Pipeline) -> bool:
    """A multi-agent environment's spaces are Dicts by agent id, unless it gave one pair for all."""
    multi_agent = any(item.name.endswith(".AgentToModuleMapping") for item in pipeline.connectors)
    if not multi_agent or len(pipeline.spaces) != 2 or not all(map(is_space, pipeline.spaces)):
        return False
    observations, actions = map(dict_members, pipeline.spaces)
    if observations is None or actions is None or observations.keys() != actions.keys():
        return False
    for agent in observations:
        with suppress(Error):  # The module of an agent with an unsupported space has that problem itself.
            checkpoint.agent_spaces[policy_id(agent)] = (
                read_space(observations[agent]),
                read_space(actions[agent]),
            )
    return True
