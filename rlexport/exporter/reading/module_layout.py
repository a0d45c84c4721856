"""The RLModule layouts: a folder for each module, with the connectors and the config elsewhere."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.exporter.reading.configs import class_lineage, env_name, fields_of, overridden, read_config
from rlexport.exporter.reading.connectors import (
    CONSTRUCTOR_FILE,
    Pipeline,
    constructor_parts,
    read_pipeline,
)
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, noting, quoted
from rlexport.exporter.reading.files import load_dict, subfolders
from rlexport.exporter.reading.markers import iteration_of, ray_version
from rlexport.exporter.reading.modules import (
    is_module,
    listed_modules,
    modules_folder,
    read_members,
    read_module,
)
from rlexport.exporter.reading.spaces import dict_members, is_space, read_space
from rlexport.exporter.reading.specs import DEFAULT_ID, noted_space, policy_id
from rlexport.formats.errors import Error

# At the root where the algorithm has no EnvRunner of its own. An offline one may have one to evaluate.
_PIPELINE_PLACES = ("env_runner", ".", "eval_env_runner")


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
        read_members(folder, only),
        ray_version(path, folder),
        class_lineage(cls),
        env_name(config),
        iteration_of(path, state),
        state_keys=frozenset(key for key in state if isinstance(key, str)),
        ignored=ignored,
    )
    if only:
        checkpoint.unread_policies = [
            item.name for item in subfolders(folder) if is_module(item) and item.name != only
        ]
    per_module = fields_of(config.get("algorithm_config_overrides_per_module"))
    for name, policy in checkpoint.policies.items():
        policy.config, policy.config_kind = overridden(config, read_config(per_module.get(name))), "merged"
    _add_pipelines(checkpoint)
    return checkpoint


def read_modules(path: Path) -> Checkpoint:
    """Read one module's folder, a MultiRLModule's or a learner's, apart from any algorithm."""
    folder = modules_folder(path) or path
    members = list(filter(is_module, subfolders(folder)))
    if members:
        policies = read_members(folder)
    elif path.name in listed_modules(path.parent):
        policies = read_members(path.parent, path.name)
    else:
        policies = {DEFAULT_ID: read_module(path)}
    return Checkpoint(path, "rlmodule", policies, ray_version(path, *members[:1]))


def _add_pipelines(checkpoint: Checkpoint) -> None:
    problems: list[Error] = []
    observing = _pipeline(checkpoint.path, "env_to_module_connector", problems)
    acting = _pipeline(checkpoint.path, "module_to_env_connector", problems)
    if not problems and not (observing and acting) and (observing or acting or _saved_connectors(checkpoint)):
        message = (
            f"{quoted(checkpoint.path)} lacks the folders of its connectors. Copy it again if it had them. "
            "Some releases save them only with `create_local_env_runner=True`."
        )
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


def _saved_connectors(checkpoint: Checkpoint) -> bool:
    """Whether the user had connectors that should be there. Offline and early runs save none."""
    config = next(iter(checkpoint.policies.values())).config
    has_own = config.get("_env_to_module_connector") or config.get("_module_to_env_connector")
    return bool(
        has_own and config.get("input") == "sampler" and (checkpoint.path / CONSTRUCTOR_FILE).is_file()
    )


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
