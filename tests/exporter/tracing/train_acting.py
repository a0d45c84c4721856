"""Train the modules of models/acting.py for one iteration, and record how the EnvRunner then acts.

It writes a checkpoint and a JSON file for each run into the current folder. Ray is never started.
"""

import importlib
import json
import os
import sys
from pathlib import Path

# The class, the agents, and whether a MultiRLModuleSpec lists the module.
RUNS = {
    "student": ("Student", 1, False),
    "student-listed": ("Student", 1, True),
    "team": ("Student", 2, False),
    "team-listed": ("Student", 2, True),
    "teacher": ("Teacher", 1, False),
    "own-state": ("OwnState", 1, False),
    "teachers-listed": ("Teacher", 2, True),
}


def train(name, module_class, agents, is_listed):
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    config, module_id = PPOConfig().environment("CartPole-v1"), "default_policy"
    if agents > 1:
        module_id = "team"
        config.environment(MultiAgentCartPole, env_config={"num_agents": agents})
        config.multi_agent(policies={"team"}, policy_mapping_fn=lambda *_, **__: "team")
    spec = RLModuleSpec(module_class)
    config.rl_module(
        rl_module_spec=MultiRLModuleSpec(rl_module_specs={module_id: spec}) if is_listed else spec
    )
    config.env_runners(num_env_runners=0).training(train_batch_size=64, minibatch_size=32, num_epochs=1)
    algorithm = config.debugging(seed=0).build_algo()
    algorithm.train()
    algorithm.save_to_path(Path(name).resolve())
    critic, answers = algorithm.learner_group._learner.module[module_id], []
    [episode] = algorithm.env_runner.sample(num_episodes=1, explore=False)
    steps = episode.agent_episodes[0] if agents > 1 else episode
    for at in range(len(steps)):
        observation, logits = (
            steps.get_observations(at),
            steps.get_extra_model_outputs("action_dist_inputs", at),
        )
        value = critic.compute_values({"obs": torch.tensor(observation[None])})
        answers.append([observation.tolist(), logits.tolist(), value.item()])
    Path(f"{name}.json").write_text(json.dumps(answers))


def main():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then takes loopback for its address.
    import ray

    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    sys.path.insert(0, str(Path(__file__).with_name("models")))
    for name, (class_name, *rest) in RUNS.items():
        train(name, getattr(importlib.import_module("acting"), class_name), *rest)


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)
