"""The Policy layout, from Ray 2.1 on: algorithm_state.pkl and policies/<id>/policy_state.pkl."""

from collections import Counter
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.checkpoint.configs import (
    class_lineage,
    differences,
    env_name,
    fields_of,
    overridden,
    read_config,
)
from rlexport.exporter.frontends.rllib.checkpoint.connectors import read_filter
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    NAME_BACK,
    collect_errors,
    load_dict,
    load_optional,
    policy_folders,
    quoted,
    state_file,
    wrap_errors,
)
from rlexport.exporter.frontends.rllib.checkpoint.markers import iteration_of, ray_version
from rlexport.exporter.frontends.rllib.checkpoint.specs import (
    DEFAULT_ID,
    add_module_spec,
    add_policy_connectors,
    add_policy_spaces,
    check_policy_count,
    policy_id,
    read_policy_spec,
)
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.checkpoint.weights import policy_from_state
from rlexport.exporter.safe_load.stubs import Stub, class_name, short_name

# What only the building of a model reads. Other options are read from the policy as it acts.
_MODEL_OPTIONS = ("model", "policy_model", "policy_model_config", "actor_hidden_activation")
_SHOWN_BY_WEIGHTS = ("_hiddens", "custom_model", "use_lstm", "lstm_cell_size", "use_attention")


def read_algorithm(path: Path, state: dict[Any, Any], ignored: Counter[str], only: str | None) -> Checkpoint:
    """Read an algorithm's checkpoint.

    `state` is empty where the algorithm's own file is missing. `only` is the one policy to read.
    """
    worker, config = fields_of(state.get("worker")), read_config(state.get("config"))
    inline = {policy_id(key): value for key, value in fields_of(worker.get("policy_states")).items()}
    folders = [] if inline else policy_folders(path / "policies")
    listed = [policy_id(key) for key in worker.get("policy_ids", ())]
    # With checkpoint_trainable_policies_only, the marker lists fewer than the worker does.
    written = load_optional(path / "rllib_checkpoint.json").get("policy_ids")
    has_own_list = not listed or config.get("checkpoint_trainable_policies_only") is True
    own = list(map(str, written)) if has_own_list and isinstance(written, list) else listed
    saved = list(inline) or [folder.name for folder in folders if folder.name in own or not own]
    filters = {policy_id(key): value for key, value in fields_of(worker.get("filters")).items()}
    check_policy_count({*listed, *saved})
    policies: dict[str, StoredPolicy] = {}
    for name in [only] if only else dict.fromkeys(listed + saved):
        if name in inline:
            policy = read_policy(inline[name], name)
        elif name in saved:
            policy = _read_policy_folder(path / "policies" / name, ignored)
        elif config.get("checkpoint_trainable_policies_only") is True:
            ignored["untrained policy that RLlib did not save"] += 1
            continue
        else:
            message = f"{quoted(path)} lists the policy {brief(name)}, whose folder is missing. {NAME_BACK}"
            policy = StoredPolicy(None, problems=[Error("corrupt", message)])
        with collect_errors(policy.problems, "The observation filter"):
            policy.filter = read_filter(filters.get(name))
        policy.sampler_config = config
        with collect_errors(policy.problems, "The algorithm's config"):
            _take_built_options(policy, name, config)
        policies[name] = policy
    configs = [config, *(policy.config for policy in policies.values())]
    return Checkpoint(
        path,
        "policy",
        policies,
        ray_version=ray_version(path, *(path / "policies" / name for name in saved[:1] if not inline)),
        algorithm_names=class_lineage(state.get("algorithm_class")),
        env=next(filter(None, map(env_name, configs)), None),
        iteration=iteration_of(path, state),
        state_keys=frozenset(key for key in (*state, *worker) if isinstance(key, str)),
        ignored=ignored,
        leftovers=[folder for folder in folders if folder.name not in saved],
    )


def _take_built_options(policy: StoredPolicy, name: str, config: dict[str, Any]) -> None:
    """Give a policy the model options that the algorithm built it with, and keep its own as disputed.

    `Policy.set_state` replaces a policy's config and leaves its network as it was built. So after a restore under
    another config, its file describes the earlier run's network.
    """
    specs = config.get("policies") or fields_of(config.get("multiagent")).get("policies") or [DEFAULT_ID]
    if not policy.config or not isinstance(specs, dict | list | tuple | set) or name not in map(str, specs):
        return  # One that was added later is built from its own file.
    spec = {str(key): item for key, item in specs.items()}[name] if isinstance(specs, dict) else None
    if isinstance(spec, str):  # It was not serializable.
        return
    declared = read_policy_spec(spec)
    # A policy's own file has only the bare name of any class that is called as one of RLlib's.
    if short_name(class_name(declared.policy_class) or "") == policy.class_name:
        policy.class_name = class_name(declared.policy_class)
    built = overridden(config, read_config(declared.config))
    built = {key: built[key] for key in _MODEL_OPTIONS if key in built and key in policy.config}
    if isinstance(built.get("model"), dict):  # Q-learning's policies set this one themselves.
        built["model"] = {key: item for key, item in built["model"].items() if key != "no_final_linear"}
    changed = differences(policy.config, built)
    # Other weights would not have been restored, so this policy has taken the place of the config's.
    if not any(key.endswith(_SHOWN_BY_WEIGHTS) for key in changed):
        own, policy.config = policy.config, overridden(policy.config, built)
        policy.disputed = differences(policy.config, own)


def read_lone_policy(path: Path, state: dict[Any, Any], ignored: Counter[str]) -> Checkpoint:
    """Read a policy that was saved without its algorithm.

    `path` is the policy's folder, or its state file under any name.
    """
    folder = path if path.is_dir() else path.parent
    name = fields_of(read_policy_spec(state.get("policy_spec")).config).get("__policy_id")
    if not isinstance(name, str):
        name = folder.name if folder.parent.name == "policies" else DEFAULT_ID
    policy = read_policy(state, name)
    return Checkpoint(
        path, "policy", {name: policy}, ray_version(folder), env=env_name(policy.config), ignored=ignored
    )


def read_policy(state: Any, name: str) -> StoredPolicy:
    policy = policy_from_state(state)
    if not isinstance(state, dict) or "policy_spec" not in state:  # A class with its own `get_state`.
        return policy
    spec = read_policy_spec(state["policy_spec"])
    policy.class_name = class_name(spec.policy_class)
    policy.config, policy.config_kind = read_config(spec.config), "merged"
    add_policy_spaces(policy, spec)
    add_policy_connectors(policy, state)
    _add_module(policy, name)
    return policy


def _add_module(policy: StoredPolicy, name: str) -> None:
    """Record the RLModule inside a Policy, if there is one.

    Between the two API stacks a Policy could wrap an RLModule, whose spec is in its config.
    """
    spec = policy.config.get("__marl_module_spec", policy.config.get("__multi_rl_module_spec"))
    if isinstance(spec, Stub):
        members = spec.attributes.get("module_specs", spec.attributes.get("rl_module_specs"))
        fields = fields_of(members.get(name) if isinstance(members, dict) else members or spec)
        policy.module_class = class_name(fields.get("module_class"))
        add_module_spec(policy, fields)


def _read_policy_folder(folder: Path, ignored: Counter[str]) -> StoredPolicy:
    try:
        file = state_file(folder, "policy_state") or folder / "policy_state.pkl"
        with wrap_errors(file):
            return read_policy(load_dict(file, ignored), folder.name)
    except Error as error:
        return StoredPolicy(None, problems=[Error(error.code, error.message)])
