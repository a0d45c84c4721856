"""Trying a warm start on copies of the algorithm's module and connectors, before it is made."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Box
from rlexport.formats.spaces.comparison import mismatches
from rlexport.formats.spaces.gym import from_gym
from rlexport.formats.spaces.sampling import Strategy, around, sample_many, uniform
from rlexport.workflows.verify.comparison import compare
from rlexport.workflows.warm_start.connectors import EPSILON
from rlexport.workflows.warm_start.source import FAMILIES, SourcePolicy

_OBSERVATIONS = 32
_STILL = {"_update_stats": False, "_device": "cpu"}


@dataclass(frozen=True)
class DryRun:
    module_id: str
    module: Any
    to_module: Any
    to_env: Any


def copy_parts(algorithm: Any, module_id: str) -> DryRun:
    """Copy the algorithm's module and connectors to the CPU, wherever the learners and the runners are."""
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
    return DryRun(module_id, module.eval(), to_module, to_env)


def require_same_answers(dry_run: DryRun, source: SourcePolicy, agent: Any) -> None:
    """Refuse unless the copies, connectors included, give the artifact's action for each observation."""
    observations = _observations(source)
    answers = [_answer(dry_run, source, agent, observation) for observation in observations]
    script = {"observations": observations, "rewards": [0.0] * len(observations)}
    if mismatch := compare(source.policy, source.spec.action_space, [script], [answers]).first_mismatch:
        raise Error(
            "mismatch", f"The algorithm would not act as the artifact does. In the test's {mismatch}."
        )


def _observations(source: SourcePolicy) -> list[Any]:
    """Draw the observations to compare on.

    Where a filter has seen only a narrow range, anything outside it would saturate the network.
    """
    space, random = source.spec.observation_space, np.random.default_rng(0)
    strategy: Strategy = uniform
    if isinstance(space, Box) and space.is_float and "filter.mean" in source.weights:
        strategy = around(
            source.weights["filter.mean"], np.maximum(source.weights["filter.scale"] - EPSILON, 0)
        )
    return sample_many(space, random, _OBSERVATIONS, strategy)


def _answer(dry_run: DryRun, source: SourcePolicy, agent: Any, observation: Any) -> dict[str, Any]:
    import torch
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.spaces.space_utils import unbatch

    module, module_id, to_module = dry_run.module, dry_run.module_id, dry_run.to_module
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
            if source.family == "DQN"
            else output["action_dist_inputs"]
        )
        answer = {"dist_inputs": scores.numpy().ravel()}
        if source.family == "PPO":
            answer["value"] = module.compute_values(batch).numpy().ravel()
        if loses_tanh(source):
            output["actions"] = scores.chunk(2, dim=-1)[0].tanh()
        sent = dry_run.to_env(batch=output if agent is None else {module_id: output}, **context)
    actions = sent.get("actions_for_env", sent["actions"])
    return {**answer, "action": unbatch(actions)[0] if agent is None else actions[0][agent]}


def loses_tanh(source: SourcePolicy) -> bool:
    """Return whether the greedy action loses its tanh.

    The Policy stack's SAC squashes its greedy action, and an RLModule's does not.
    """
    return source.spec.distribution == "squashed-gaussian" and source.provenance.layout != "rlmodule"


_MAPPING_TRIES = 64  # The function may draw the module, as in self-play.


def algorithm_name(algorithm: Any) -> str:
    """Return the name of RLlib's own class, from which the user's may derive."""
    own = [kind.__name__ for kind in type(algorithm).__mro__ if kind.__module__.startswith("ray.rllib.")]
    if "Algorithm" not in own:
        raise Error(
            "bad-argument",
            f"warm_start takes a built RLlib Algorithm, such as `config.build_algo()`, not {brief(algorithm)}.",
        )
    if own[0] in FAMILIES and not algorithm.config.enable_env_runner_and_connector_v2:
        raise Error(
            "unsupported", "A warm start needs RLlib's new API stack, and this algorithm is on the old one."
        )
    return own[0]


def choose_module(algorithm: Any, source: SourcePolicy, wanted: str | None) -> str:
    every = list(algorithm.config.policies)
    chosen = wanted or (every[0] if len(every) == 1 else source.policy.name)
    if chosen not in every:
        raise Error(
            "not-found",
            f"The algorithm has no module {brief(chosen)}: set `module` to one of {listing(every)}.",
        )
    return str(chosen)


def served_agents(config: Any, dry_run: DryRun, source: SourcePolicy) -> list[Any]:
    """Return the agents that the module plays, after checking their spaces. A lone agent's id is None."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    observed, acted = dry_run.to_module.input_observation_space, dry_run.to_module.input_action_space
    spaces = {None: (observed, acted)}
    if config.is_multi_agent:
        episodes = [MultiAgentEpisode() for _ in range(_MAPPING_TRIES)]
        spaces = {
            agent: (observed[agent], acted[agent])
            for agent in observed.spaces
            if any(config.policy_mapping_fn(agent, episode) == dry_run.module_id for episode in episodes)
        }
    if not spaces:
        raise Error("mismatch", f"policy_mapping_fn gives the module {brief(dry_run.module_id)} to no agent.")
    wanted = source.spec.observation_space, source.spec.action_space
    for pair in spaces.values():
        for side, ours, theirs in zip(("observation", "action"), wanted, map(from_gym, pair), strict=True):
            if mismatches(theirs, ours):  # Whether other bounds change the answers is checked later.
                raise Error(
                    "mismatch", f"The artifact's {side} space is {ours}, and the algorithm's is {theirs}."
                )
    return list(spaces)
