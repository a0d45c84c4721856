"""The layout up to Ray 2.0, and that of ES and ARS ever after: one pickle with every policy's state."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rlexport.exporter.frontends.rllib.checkpoint.configs import env_name, fields_of, overridden, read_config
from rlexport.exporter.frontends.rllib.checkpoint.connectors import read_filter
from rlexport.exporter.frontends.rllib.checkpoint.files import collect_errors, load_pickle
from rlexport.exporter.frontends.rllib.checkpoint.markers import (
    as_count,
    as_version,
    iteration_in_name,
    ray_version,
    tune_metadata,
)
from rlexport.exporter.frontends.rllib.checkpoint.spaces import is_space
from rlexport.exporter.frontends.rllib.checkpoint.specs import (
    DEFAULT_ID,
    PolicySpec,
    add_policy_connectors,
    add_policy_spaces,
    check_policy_count,
    noted_space,
    policy_id,
    read_policy_spec,
)
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.checkpoint.weights import policy_from_state
from rlexport.exporter.frontends.rllib.tune.trials import TrialFacts, agreeing, trial_facts, trial_notes
from rlexport.exporter.safe_load.stubs import Stub, class_name


def is_single_file(state: dict[Any, Any]) -> bool:
    has_worker = isinstance(state.get("worker"), bytes | memoryview | str)
    return has_worker or {"weights", "filter"} <= state.keys() or {"state", "filters"} <= state.keys()


def read_single_file(path: Path, state: dict[Any, Any], ignored: Counter[str]) -> Checkpoint:
    """Read a checkpoint of the single-file layout.

    `path` is the file, or the folder where the state file has a fixed name.
    """
    if "worker" in state:
        worker = fields_of(load_pickle(state["worker"], ignored))
    elif "filters" in state:  # What `RolloutWorker.save()` returned, written as it is.
        worker = state
    else:  # ES and ARS have no worker.
        worker = {"state": {DEFAULT_ID: state["weights"]}, "filters": {DEFAULT_ID: state["filter"]}}
    metadata = tune_metadata(path)
    facts = trial_facts(path, metadata)
    if "policy_config" in worker:
        own = read_config(worker["policy_config"])
        facts = TrialFacts(own, "merged", None, agreeing(facts.pickled, own), facts.algorithm_names)
    check_policy_count(worker["state"])
    policies = {policy_id(key): _policy(key, worker, facts) for key in fields_of(worker["state"])}
    keys = [*state, *worker, *_nested_keys(state.get("train_exec_impl"))] if "worker" in state else state
    return Checkpoint(
        path,
        "single-file",
        policies,
        ray_version=as_version(metadata.get("ray_version")) or ray_version(path),
        algorithm_names=facts.algorithm_names,
        env=env_name(facts.config),
        iteration=as_count(metadata.get("iteration", iteration_in_name(path))),
        state_keys=frozenset(key for key in keys if isinstance(key, str)),
        ignored=ignored,
        notes=list(trial_notes(path, metadata, facts)),
    )


def _nested_keys(stored: Any, depth: int = 4) -> Iterator[Any]:
    """Yield the keys of the training counters, which lie in dicts by kind and by policy."""
    if isinstance(stored, dict) and depth:
        for key, item in islice(stored.items(), 30):
            yield key
            yield from _nested_keys(item, depth - 1)


def _policy(key: Any, worker: dict[Any, Any], facts: TrialFacts) -> StoredPolicy:
    state = worker["state"][key]
    policy = policy_from_state(state)
    add_policy_connectors(policy, state)
    with collect_errors(policy.problems, "The observation filter"):
        policy.filter = read_filter(fields_of(worker.get("filters")).get(key))
    if key in fields_of(worker.get("policy_specs")):
        spec = read_policy_spec(worker["policy_specs"][key])
        add_policy_spaces(policy, spec)
    else:
        spec = _configured_spec(key, facts.config)
        _add_configured_spaces(policy, key, facts)
        if spec == PolicySpec():
            spec = _configured_spec(key, facts.pickled)
    policy.class_name = class_name(spec.policy_class)
    overrides = read_config(spec.config) if isinstance(spec.config, dict | Stub) else {}
    policy.config = overridden(facts.config, overrides)
    policy.sampler_config = facts.config
    policy.config_kind, policy.config_source, policy.config_is_own = facts.kind, facts.source, facts.is_own
    return policy


def _configured_spec(key: Any, config: dict[str, Any]) -> PolicySpec:
    multiagent = config.get("multiagent")
    if not isinstance(multiagent, dict):
        return PolicySpec()
    specs = multiagent.get("policies") or multiagent.get("policy_graphs")
    return read_policy_spec(specs.get(key, specs.get(str(key))) if isinstance(specs, dict) else None)


def _add_configured_spaces(policy: StoredPolicy, key: Any, facts: TrialFacts) -> None:
    """Record the spaces that the config states.

    The user's config gives the environment's spaces, before any preprocessing.
    """
    configs = (facts.config, facts.pickled)
    specs = [_configured_spec(key, config) for config in configs]
    observation = [spec.observation_space for spec in specs] + [c.get("observation_space") for c in configs]
    action = [spec.action_space for spec in specs] + [c.get("action_space") for c in configs]
    policy.observation_space = noted_space(policy, next(filter(is_space, observation), None), "observation")
    policy.action_space = noted_space(policy, next(filter(is_space, action), None), "action")
