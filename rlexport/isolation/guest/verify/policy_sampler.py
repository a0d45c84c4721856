"""Having the Policy stack's sampler play the script, with exploration off and the filters frozen."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from rlexport.isolation.guest.verify import policy_files
from rlexport.isolation.guest.verify.policy_worker import build_evolution, build_worker, recorded_action_space
from rlexport.isolation.guest.verify.release import DEFAULT_ID, RELEASE, algorithm_class, lookup, replace
from rlexport.isolation.guest.verify.replay import Script
from rlexport.isolation.guest.verify.restoring import Restored, require_restored
from rlexport.isolation.guest.verify.unpickling import Loader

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
