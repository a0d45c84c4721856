"""Train RLlib's shared-encoder example for one iteration, and record how its EnvRunner then acts.

It writes `run` and `answers.json` into the current folder. Ray is never started.
"""

import json
import os
import sys
from pathlib import Path


def main():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then takes loopback for its address.
    import gymnasium
    import ray
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.examples.multi_agent import shared_encoder_cartpole as example

    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    env = gymnasium.make("CartPole-v1")
    specs = {
        name: RLModuleSpec(
            example.VPGPolicyAfterSharedEncoder, model_config={"embedding_dim": 6, "hidden_dim": width}
        )
        for name, width in (("p0", 9), ("p1", 5))
    }
    specs[example.SHARED_ENCODER_ID] = RLModuleSpec(
        example.SharedEncoder, env.observation_space, env.action_space, model_config={"embedding_dim": 6}
    )
    container = MultiRLModuleSpec(example.VPGMultiRLModuleWithSharedEncoder, rl_module_specs=specs)
    algorithm = (
        example.VPGConfig()
        .environment(example.MultiAgentCartPole, env_config={"num_agents": 2})
        .env_runners(num_env_runners=0)
        .training(
            learner_class=example.VPGTorchLearnerSharedOptimizer, num_episodes_per_train_batch=2, lr=0.05
        )
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
        .rl_module(rl_module_spec=container)
        .debugging(seed=0)
        .build_algo()
    )
    algorithm.train()
    algorithm.save_to_path(Path("run").resolve())
    answers = {"p0": [], "p1": []}
    for episode in algorithm.env_runner.sample(num_episodes=3, explore=False):
        for agent, steps in episode.agent_episodes.items():
            for at in range(len(steps)):
                logits = steps.get_extra_model_outputs("action_dist_inputs", at).tolist()
                answers[f"p{agent}"].append(
                    [steps.get_observations(at).tolist(), int(steps.get_actions(at)), logits]
                )
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)
