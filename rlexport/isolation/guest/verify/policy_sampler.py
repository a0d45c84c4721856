"""Having the Policy stack's sampler play the script, with exploration off and the filters frozen."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

from . import policy_files
from .policy_files import Saved
from .release import DEFAULT_ID, RELEASE, algorithm_class, defaults, lookup, replace, with_settings
from .replay import MultiAgentReplay, Script, SingleAgentReplay, registered
from .restoring import Restored, require_restored
from .unpickling import Loader

_SEND = "_process_policy_eval_results"  # Each sampler's step from the network's outputs to the environment.
_DIST_INPUTS = ("q_values", "action_dist_inputs", "behaviour_logits")


def play(
    script: Script, request: dict[str, Any], restored: Restored, loader: Loader, facts: dict[str, Any]
) -> None:
    entries = list(dict.fromkeys(episode["policy"] for episode in script.episodes))
    saved = policy_files.load(restored, entries, loader)
    require_restored(entries, list(saved.states), [])
    algorithm = algorithm_class(saved.algorithm, request["algorithm"])
    stored_ids = {str(name): name for name in saved.states}
    for episode in script.episodes:
        episode["agent"] = stored_ids[episode["policy"]]
    facts.update(
        policies=list(stored_ids), has_own_config=saved.has_own_config, without_spaces=[], flattens=True
    )
    for entry in entries:
        acted = recorded_action_space(saved, stored_ids[entry])
        if acted is None:
            facts["without_spaces"].append(entry)
        else:  # So that wrong bounds in the artifact show.
            request["spaces"][entry] = request["spaces"][entry][0], acted
    _freeze_filters()
    if request["algorithm"] in ("ES", "ARS"):
        _roll_out(build_evolution(algorithm, saved, script, request), saved, script)
    _listen(script)
    worker = build_worker(algorithm, saved, script, request)
    facts["flattens"] = getattr(worker, "preprocessing_enabled", True)
    worker.sync_filters({**worker.filters, **saved.filters})
    for name in list(worker.policy_map.keys()):
        worker.policy_map[name].set_state(saved.states[name])
        _act_greedily(worker.policy_map[name])
    script.rewind()
    while True:
        worker.sampler.next()


def _roll_out(algorithm: Any, saved: policy_files.Saved, script: Script) -> None:
    policy = algorithm.policy
    getattr(policy, "set_flat_weights", policy.set_weights)(saved.states[DEFAULT_ID])
    policy.observation_filter = saved.filters[DEFAULT_ID]
    rollout = lookup(
        "algorithms.es.es_tf_policy:rollout", "agents.es.es_tf_policy:rollout", "agents.es.policies:rollout"
    )
    env = algorithm.env_creator({})
    while True:
        rollout(policy, env, add_noise=False)


def _freeze_filters() -> None:
    kind = lookup("utils.filter:MeanStdFilter")
    apply = kind.__call__
    replace(kind, "__call__", lambda self, x, update=True: apply(self, x, update=False))


def _listen(script: Script) -> None:
    def tapped(send: Any) -> Any:
        def hear_and_send(*args: Any, **kwargs: Any) -> Any:
            results = inspect.signature(send).bind(*args, **kwargs).arguments["eval_results"]
            for _, _, extra in results.values():
                found = [extra[name] for name in _DIST_INPUTS if name in extra]
                script.hear(dist_inputs=found[0] if found else None, value=extra.get("vf_preds"))
            return send(*args, **kwargs)

        return hear_and_send

    for owner in (lookup("evaluation.sampler"), lookup("evaluation.env_runner_v2:EnvRunnerV2")):
        if hasattr(owner, _SEND):
            replace(owner, _SEND, tapped(getattr(owner, _SEND)))


def _act_greedily(policy: Any) -> None:
    policy.config["explore"] = False
    policy.postprocess_trajectory = lambda batch, *_, **__: batch  # It is for training, and may need others.
    if hasattr(policy, "set_epsilon"):
        policy.set_epsilon(0.0)
    if RELEASE < (1, 2):
        return
    compute = policy.compute_actions_from_input_dict

    # An eager policy has read its config already, when it was built.
    def greedy(batch: Any, *args: Any, **kwargs: Any) -> Any:
        extra = {}
        if hasattr(policy.model, "forward_inference"):
            # An RLModule gives the value, and columns that the sampler expects, only when it explores.
            extra = compute(copy.deepcopy(batch), *args, **{**kwargs, "explore": True})[2]
        actions, state, found = compute(batch, *args, **{**kwargs, "explore": False})
        return actions, state, {**extra, **found}

    policy.compute_actions_from_input_dict = greedy


_NO_MORE = ("num_workers", "num_env_runners", "num_gpus", "num_gpus_per_worker", "num_gpus_per_env_runner")
# None of these changes an action. A release gets those that it knows.
_ALONE: dict[str, Any] = {
    **dict.fromkeys(_NO_MORE, 0),
    **dict.fromkeys(("num_envs_per_worker", "num_envs_per_env_runner"), 1),
    **dict.fromkeys(("sample_async", "remote_worker_envs", "monitor", "record_env", "render_env"), False),
    **dict.fromkeys(("soft_horizon", "no_done_at_end", "log_sys_usage", "offline_sampling"), False),
    **dict.fromkeys(("evaluation_interval", "horizon", "output"), None),
    **dict.fromkeys(("simple_optimizer", "disable_env_checking", "create_env_on_driver"), True),
    "policy_map_capacity": 2**20,  # Past it, policies go to the object store.
    "input": "sampler",
    "input_evaluation": [],
}
# These belong to the training run: its data, its callbacks, its evaluation.
_LEFT_OUT = (
    "callbacks", "env_config", "input_config", "logger_config", "off_policy_estimation_methods", "_is_frozen",
    "replay_buffer_config", "sample_collector", "num_rollout_workers",
    "policy_mapping_fn", "policies_to_train", "policy_map_cache", "env_task_fn", "custom_eval_function",
)  # fmt: skip


class _Built(BaseException):
    """Ends a constructor once it has made what samples. The rest is for training, and needs a cluster."""


def build_worker(algorithm: Any, saved: Saved, script: Script, request: dict[str, Any]) -> Any:
    kind, built = lookup("evaluation.rollout_worker:RolloutWorker"), []
    construct = kind.__init__

    def construct_and_stop(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        built.append(worker)
        raise _Built

    replace(kind, "__init__", construct_and_stop)
    group = lookup("env.env_runner_group:EnvRunnerGroup", "evaluation.worker_set:WorkerSet")
    replace(group, "add_workers", lambda *_, **__: None)  # Even adding none waits on the cluster.
    _construct(algorithm, _config(algorithm, saved, script, request))
    return built[0]


def build_evolution(algorithm: Any, saved: Saved, script: Script, request: dict[str, Any]) -> Any:
    """Build ES or ARS itself.

    ES and ARS have no worker. They hold the policy themselves.
    """

    def stop(*_: Any) -> None:
        raise _Built

    module = sys.modules[(getattr(algorithm, "_init", None) or algorithm.setup).__module__]
    for owner in (module, sys.modules[algorithm.__module__]):
        replace(owner, "create_shared_noise", SimpleNamespace(remote=stop))
    return _construct(algorithm, {**_config(algorithm, saved, script, request), "num_workers": 1})


def _construct(algorithm: Any, config: dict[str, Any]) -> Any:
    instance, options = algorithm.__new__(algorithm), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Built):
        if "logger_creator" in inspect.signature(algorithm.__init__).parameters:
            options["logger_creator"] = lambda _: SimpleNamespace(logdir=folder)
        instance.__init__(config=config, **options)
    return instance


def _config(algorithm: Any, saved: Saved, script: Script, request: dict[str, Any]) -> dict[str, Any]:
    known, spaces = defaults(algorithm), request["spaces"]
    script.env_config = with_settings(saved.config, request["settings"]).get("env_config") or {}
    config = {
        key: value
        for key, value in with_settings(saved.config, request["settings"]).items()
        if key not in _LEFT_OUT and not key.startswith("evaluation_") and (key in known or RELEASE >= (2, 2))
    }
    config.update({key: value for key, value in _ALONE.items() if known.get(key, -1) != -1})
    # Such a default is the other stack's, and is refused.
    if "Episode" in str(known.get("replay_buffer_config")):
        config["replay_buffer_config"] = {"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True}
    if request["after"]:  # The observations are the custom preprocessor's already.
        config["model"] = {**config.get("model", {}), "custom_preprocessor": None}
    if not saved.config:  # This is no guess: another framework could not load these weights.
        framework = {"framework": request["framework"], "use_pytorch": request["framework"] == "torch"}
        config.update({key: value for key, value in framework.items() if key in known})
    if list(saved.states) == [DEFAULT_ID] and not _overrides(saved, DEFAULT_ID):
        config["env"] = registered(SingleAgentReplay, script, spaces[DEFAULT_ID])
        config.pop("multiagent", None)
        config.pop("policies", None)
    else:
        agents = {episode["agent"]: spaces[episode["policy"]] for episode in script.episodes}
        config["env"] = registered(MultiAgentReplay, script, agents)
        multi_agent = {
            "policies": _policies(saved, spaces, list(agents)),
            "policy_mapping_fn": lambda agent, *_, **__: agent,
        }
        # From 2.2 on, both places count.
        config.update(
            {key: value for key, value in multi_agent.items() if key in known}, multiagent=multi_agent
        )
    return config


def _configured(saved: Saved) -> dict[Any, Any]:
    policies = saved.config.get("policies") or (saved.config.get("multiagent") or {}).get("policies")
    return policies if isinstance(policies, dict) else {}


def _parts(spec: Any) -> tuple[Any, ...]:
    """Return the class, the spaces and the config, from each form that a policy's spec has had."""
    names = ("policy_class", "observation_space", "action_space", "config")
    if isinstance(spec, dict):
        return None, None, None, spec.get("config")
    if hasattr(spec, "policy_class"):
        return tuple(getattr(spec, name) for name in names)
    return tuple(spec) if isinstance(spec, (tuple, list)) else (None,) * 4


def _overrides(saved: Saved, name: Any) -> dict[str, Any]:
    """Return what one policy's config adds to the algorithm's."""
    spec = _configured(saved).get(name)
    if spec is None and name != DEFAULT_ID:  # It was added during training.
        spec = saved.specs.get(name)
    own = _parts(spec)[3] or {}
    own = own.to_dict() if hasattr(own, "to_dict") else own
    shared = (*_LEFT_OUT, *_ALONE, "multiagent", "policies", "env")
    return {key: value for key, value in own.items() if key not in shared and not key.startswith("__")}


def recorded_action_space(saved: Saved, name: Any) -> Any:
    """Return the action space that the checkpoint or its config has for a policy, or None."""
    spec = saved.specs.get(name)
    if isinstance(spec, dict):
        return lookup("utils.serialization:space_from_dict")(spec["action_space"])
    candidates = _parts(spec)[2], _parts(_configured(saved).get(name))[2]
    return next((space for space in candidates if hasattr(space, "sample")), None)


def _policies(saved: Saved, spaces: dict[str, Any], played: list[Any]) -> dict[Any, Any]:
    """Return the specs of the policies to build, in their order.

    Those that are not played may be scripted, and need code. But before 1.5 TensorFlow numbers the layers of
    one policy after those of the last, so there every policy with weights is built.
    """
    policies = {}
    for name in dict.fromkeys([*_configured(saved), *saved.states]):
        state = saved.states.get(name)
        if name not in played and not (RELEASE < (1, 5) and isinstance(state, dict) and state):
            continue
        kind, *stored, _ = _parts(_configured(saved).get(name))
        pair = spaces.get(str(name)) or stored
        if not any(side is None or isinstance(side, str) for side in pair):
            parts = (kind if isinstance(kind, type) else None, *pair, _overrides(saved, name))
            policies[name] = (lookup("policy.policy:PolicySpec") or (lambda *all: all))(*parts)
    return policies
