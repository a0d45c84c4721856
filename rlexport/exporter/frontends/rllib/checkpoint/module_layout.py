"""The RLModule layouts: a folder for each module, with the connectors and the config elsewhere."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlexport.errors import Error, listing
from rlexport.exporter.frontends.rllib.checkpoint.configs import (
    agent_id,
    class_lineage,
    env_name,
    fields_of,
    overridden,
    read_config,
)
from rlexport.exporter.frontends.rllib.checkpoint.connectors import (
    CONSTRUCTOR_FILE,
    Pipeline,
    constructor_parts,
    read_pipeline,
)
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    COPY_AGAIN,
    collect_errors,
    load_dict,
    policy_folders,
    quoted,
    wrap_errors,
)
from rlexport.exporter.frontends.rllib.checkpoint.leftovers import existing
from rlexport.exporter.frontends.rllib.checkpoint.markers import iteration_of, ray_version
from rlexport.exporter.frontends.rllib.checkpoint.modules import (
    MODULE_PLACES,
    helper_ids,
    is_module,
    listed_modules,
    member_ids,
    modules_folder,
    read_members,
    read_module,
    saved_last_by_module,
)
from rlexport.exporter.frontends.rllib.checkpoint.spaces import dict_members, is_space, read_space
from rlexport.exporter.frontends.rllib.checkpoint.specs import DEFAULT_ID, noted_space
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, maps_agents

_PIPELINES = ("env_to_module_connector", "module_to_env_connector")
# What an algorithm writes from Ray 2.33 on, beside its state.
PARTS = ("learner_group", "env_runner", "eval_env_runner", *_PIPELINES)


def read_algorithm(path: Path, state: dict[Any, Any], ignored: Counter[str], only: str | None) -> Checkpoint:
    """Read an algorithm's checkpoint.

    `state` is the algorithm's own, if it has one. `only` is the one module to read.
    """
    cls, stored_config = state.get("algorithm_class"), state.get("config")
    is_early = stored_config is not None
    if not is_early:
        with wrap_errors(path / CONSTRUCTOR_FILE):
            cls, args, kwargs = constructor_parts(load_dict(path / CONSTRUCTOR_FILE, ignored))
            stored_config = args[0] if args else kwargs["config"]
    config = read_config(stored_config)
    if (folder := modules_folder(path, MODULE_PLACES[1:] if is_early else MODULE_PLACES[:1])) is None:
        raise Error(
            "corrupt", f"{quoted(path)} is incomplete: it has no folder with the weights. {COPY_AGAIN}"
        )
    names, leftovers = member_ids(folder, _configured_ids(config))
    helpers = helper_ids(folder, _configured_ids(config))
    names = [name for name in names if name not in helpers]
    checkpoint = Checkpoint(
        path,
        "rlmodule",
        read_members(folder, [only] if only else names, _configured_ids(config) == {DEFAULT_ID}),
        ray_version(path, folder),
        class_lineage(cls),
        env_name(config),
        iteration_of(path, state),
        unread_policies=[name for name in names if only and name != only],
        state_keys=frozenset(key for key in state if isinstance(key, str)),
        ignored=ignored,
        leftovers=leftovers + existing(path, "policies", *(PARTS if is_early else ["learner"])),
    )
    if helpers:
        checkpoint.notes.append(
            f"Left out {listing(helpers)}: it is no policy, but a part of those that use it."
        )
    per_module = fields_of(config.get("algorithm_config_overrides_per_module"))
    for name, policy in checkpoint.policies.items():
        policy.config, policy.config_kind = overridden(config, read_config(per_module.get(name))), "merged"
    if not is_early:
        _add_pipelines(checkpoint, config)
    return checkpoint


def _configured_ids(config: dict[str, Any]) -> set[str]:
    policies = config.get("policies")
    return set(map(str, policies)) if isinstance(policies, dict | list | tuple | set) else set()


def read_modules(path: Path) -> Checkpoint:
    """Read one module's folder, a MultiRLModule's or a learner's, apart from any algorithm."""
    is_own = saved_last_by_module(path)
    folder = path if is_own else modules_folder(path) or path
    members = list(filter(is_module, policy_folders(folder)))
    if members and (not is_own or listed_modules(folder)):
        names, leftovers = member_ids(folder)
        policies = read_members(folder, names)
    elif path.name in listed_modules(path.parent):
        policies, leftovers = read_members(path.parent, [path.name]), []
    else:
        policies, leftovers = {DEFAULT_ID: read_module(path)}, members
    if is_own:
        leftovers += [part for part in existing(path, *PARTS) if part.name not in policies]
    return Checkpoint(path, "rlmodule", policies, ray_version(path, *members[:1]), leftovers=leftovers)


def _add_pipelines(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    problems: list[Error] = []
    place = _pipelines_place(checkpoint, config)
    observing, acting = (_pipeline(checkpoint, place, name, config, problems) for name in _PIPELINES)
    if not problems and not (observing and acting) and (observing or acting or _saved_connectors(config)):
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


def _saved_connectors(config: dict[str, Any]) -> bool:
    """Return whether the user had connectors that should be there. Offline runs save none."""
    return any(config.get(f"_{name}") for name in _PIPELINES) and config.get("input") == "sampler"


def _pipelines_place(checkpoint: Checkpoint, config: dict[str, Any]) -> Path | None:
    """Return the folder in which an algorithm with this config saves its connectors, and note the others.

    That is its own EnvRunner's, or the root where it has none. An offline algorithm may have only the one
    with which it evaluates.
    """
    path = checkpoint.path
    at_root = existing(path, *_PIPELINES)
    runner, evaluator = (path / name for name in ("env_runner", "eval_env_runner"))
    is_online = config.get("_is_online") is not False and config.get("input") == "sampler"
    has_runner = not (config.get("create_local_env_runner") is False and config.get("num_env_runners"))
    if config.get("_is_online") is False:
        places = []
    elif not has_runner:
        places = [path] if at_root else []
    else:
        places = [runner] if runner.is_dir() else []
    evaluates = bool(config.get("evaluation_interval") or config.get("evaluation_num_env_runners"))
    if evaluates and evaluator.is_dir():
        places.append(evaluator)
    checkpoint.leftovers += [item for item in (runner, evaluator) if item.is_dir() and item not in places]
    checkpoint.leftovers += [] if path in places else at_root
    if is_online and places == [evaluator]:
        if (
            has_runner
        ):  # An incomplete copy. The evaluator's connectors may be older, and configured otherwise.
            return None
        checkpoint.notes.append(
            "Only the evaluator's connectors were saved. They follow evaluation_config, and their filter is that "
            "of the last evaluation."
        )
    return next(iter(places), None)


def _pipeline(
    checkpoint: Checkpoint, place: Path | None, name: str, config: dict[str, Any], problems: list[Error]
) -> Pipeline | None:
    # Every EnvRunner saves both pipelines, so there a missing one is an incomplete copy.
    if place is not None and (place != checkpoint.path or (place / name).is_dir()):
        with collect_errors(problems, place / name):
            pipeline = read_pipeline(
                place / name,
                has_own=bool(config.get(f"_{name}")),
                is_multi_agent=_configured_ids(config) != {DEFAULT_ID},
            )
            checkpoint.leftovers += pipeline.leftovers
            return pipeline
    return None


def _add_agent_spaces(checkpoint: Checkpoint, pipeline: Pipeline) -> bool:
    """Record each agent's spaces from the connector pipeline, and return whether there were any.

    A multi-agent environment's spaces are Dicts by agent id, unless it gave one pair for all.
    """
    multi_agent = maps_agents(pipeline.connectors)
    if not multi_agent or len(pipeline.spaces) != 2 or not all(map(is_space, pipeline.spaces)):
        return False
    observations, actions = map(dict_members, pipeline.spaces)
    if observations is None or actions is None or observations.keys() != actions.keys():
        return False
    checkpoint.agent_ids = {agent_id(agent): agent for agent in observations if not isinstance(agent, str)}
    for agent in observations:
        with suppress(Error):  # The module of an agent with an unsupported space has that problem itself.
            checkpoint.agent_spaces[agent_id(agent)] = (
                read_space(observations[agent]),
                read_space(actions[agent]),
            )
    return True
