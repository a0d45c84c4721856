"""`rlexport.evaluate` against RLlib's `Algorithm.evaluate` on CartPole: python -m benchmarks.evaluation

Both play the same checkpoint greedily, on this one thread, whose CPU time is measured. Ours includes loading the
artifact and making the environments. RLlib's leaves out starting Ray and building the algorithm.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

import rlexport
from benchmarks import models

TARGET = 10


def rllib_player(episodes, envs):
    config = (
        PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
    )
    config.evaluation(
        evaluation_interval=1,
        evaluation_num_env_runners=0,
        evaluation_duration=episodes,
        evaluation_config=PPOConfig.overrides(explore=False),
    )
    algorithm = config.build_algo()
    weights = models.rllib_module("mlp").get_state()
    for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
        group.local_env_runner.module.set_state(weights)
    algorithm.learner_group.set_weights({"default_policy": weights})

    def play():
        found = algorithm.evaluate()["env_runners"]
        return found["num_env_steps_sampled"], found["episode_return_mean"]

    return play


def our_player(artifact, episodes, envs):
    def play():
        result = rlexport.evaluate(artifact, "CartPole-v1", episodes=episodes, envs=envs)
        return sum(result.lengths), result.mean_return

    return play


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # Keeps its node on loopback.
    ray.init("local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    torch.set_num_threads(1)

    print(
        f"{'episodes':>8}  {'environments':<12}  {'RLlib steps/s':>13}  {'ours':>7}  {'ratio':>5}  mean returns"
    )
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        artifact = models.artifact("mlp", folder)
        for episodes, envs in [(10, None), (32, 32)]:
            players = rllib_player(episodes, envs or 1), our_player(artifact, episodes, envs)
            speeds, returns = ([], []), [0, 0]
            for _ in range(rounds):  # In turns, so that a change in the machine's load hits both.
                for side, play in enumerate(players):
                    started = time.thread_time()
                    steps, returns[side] = play()
                    speeds[side].append(steps / (time.thread_time() - started))
            theirs, ours = map(statistics.median, speeds)
            ratios += [ours / theirs] * (envs is None)
            print(
                f"{episodes:>8}  {envs or 'default':<12}  {theirs:>13,.0f}  {ours:>7,.0f}  {ours / theirs:>5.1f}  "
                f"{returns[0]:g} and {returns[1]:g}",
                flush=True,
            )
    ray.shutdown()
    if min(ratios) < TARGET:
        sys.exit(f"With the defaults, the target is {TARGET} times RLlib's steps a second.")


if __name__ == "__main__":
    main()
