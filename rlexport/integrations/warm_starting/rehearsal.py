"""Copies of an algorithm's module and connectors, on which a warm start is tried before it is made."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlexport.exporter.tracing.verifying.comparison import compare
from rlexport.formats.errors import Error
from rlexport.formats.samples import sample
from rlexport.formats.spaces import Box
from rlexport.integrations.warm_starting.observations import EPSILON
from rlexport.integrations.warm_starting.origin import Origin

_OBSERVATIONS = 32
_STILL = {"_update_stats": False, "_device": "cpu"}


@dataclass(frozen=True)
class Rehearsal:
    module_id: str
    module: Any
    to_module: Any
    to_env: Any


def copy_parts(algorithm: Any, module_id: str) -> Rehearsal:
    """On the CPU, wherever the learners and the runners are."""
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    def describe(learner: Any) -> tuple[Any, Any]:
        live = learner.module[module_id].unwrapped()
        return RLModuleSpec.from_module(live), live.get_state()

    spec, state = next(iter(algorithm.learner_group.foreach_learner(describe))).get()
    module = spec.build()
    if module.is_stateful() or not type(module).__module__.startswith("ray.rllib.algorithms."):
        raise Error(
            "unsupported",
            f"A warm start needs RLlib's default RLModule with no LSTM, not this {type(module).__name__}.",
        )
    if hasattr(module, "make_target_networks"):
        module.make_target_networks()
    module.set_state(state)
    runner = algorithm.env_runner
    live = (
        (runner._env_to_module, runner._module_to_env)
        if runner
        else (algorithm.env_to_module_connector, algorithm.module_to_env_connector)
    )
    to_module, to_env = copy.deepcopy(live)
    for connector in to_module.connectors:
        vars(connector).update({key: value for key, value in _STILL.items() if hasattr(connector, key)})
    return Rehearsal(module_id, module.eval(), to_module, to_env)


def require_same_answers(rehearsal: Rehearsal, origin: Origin, agent: Any) -> None:
    """From the environment's observation to its action, through the algorithm's own connectors."""
    observations = _observations(origin)
    answers = [_answer(rehearsal, origin, agent, observation) for observation in observations]
    script = {"observations": observations, "rewards": [0.0] * len(observations)}
    if mismatch := compare(origin.policy, origin.spec.action_space, [script], [answers]).first_mismatch:
        raise Error(
            "mismatch", f"The algorithm would not act as the artifact does. In the test's {mismatch}."
        )


def _observations(origin: Origin) -> list[Any]:
    """Where a filter has seen only a narrow range, anything outside it would saturate the network."""
    space, random = origin.spec.observation_space, np.random.default_rng(0)
    if not (isinstance(space, Box) and space.is_float and "filter.mean" in origin.weights):
        return [sample(space, random) for _ in range(_OBSERVATIONS)]
    mean, scale = (origin.weights[f"filter.{part}"].reshape(space.shape) for part in ("mean", "scale"))
    spreads = np.resize([1, 1, 1, 20], _OBSERVATIONS)  # Some reach the filter's clip.
    deviation = np.maximum(scale - EPSILON, 0)
    return [
        (mean + spread * deviation * random.standard_normal(space.shape)).astype(space.dtype)
        for spread in spreads
    ]


def _answer(rehearsal: Rehearsal, origin: Origin, agent: Any, observation: Any) -> dict[str, Any]:
    import torch
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.spaces.space_utils import unbatch

    module, module_id, to_module = rehearsal.module, rehearsal.module_id, rehearsal.to_module
    spaces = {
        "observation_space": to_module.input_observation_space,
        "action_space": to_module.input_action_space,
    }
    if agent is None:
        whole, episode = module, SingleAgentEpisode(**spaces)
        episode.add_env_reset(copy.deepcopy(observation))
    else:
        whole = MultiRLModule(rl_module_specs={})
        whole.add_module(module_id, module)
        episode = MultiAgentEpisode(**spaces, agent_to_module_mapping_fn=lambda *_: module_id)
        episode.add_env_reset(observations={agent: copy.deepcopy(observation)})
    context = {"rl_module": whole, "episodes": [episode], "explore": False, "shared_data": {}}
    with torch.no_grad():
        batch = to_module(batch={}, **context)
        batch = batch if agent is None else batch[module_id]
        output = module.forward_inference(batch)
        scores = (
            module.compute_q_values(batch)["qf_preds"]
            if origin.family == "DQN"
            else output["action_dist_inputs"]
        )
        answer = {"dist_inputs": scores.numpy().ravel()}
        if origin.family == "PPO":
            answer["value"] = module.compute_values(batch).numpy().ravel()
        if loses_tanh(origin):
            output["actions"] = scores.chunk(2, dim=-1)[0].tanh()
        sent = rehearsal.to_env(batch=output if agent is None else {module_id: output}, **context)
    actions = sent.get("actions_for_env", sent["actions"])
    return {**answer, "action": unbatch(actions)[0] if agent is None else actions[0][agent]}


def loses_tanh(origin: Origin) -> bool:
    """The Policy stack's SAC squashes its greedy action, and an RLModule's does not."""
    return origin.spec.distribution == "squashed-gaussian" and origin.source.layout != "rlmodule"
