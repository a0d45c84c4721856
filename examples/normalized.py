"""Saving NormalizeObservation's statistics with each checkpoint, so that `--wrappers` can fold them in.

python examples/normalized.py trains for one iteration and converts. It needs the `ray` and `torch` extras.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np


def make(config):
    """During a conversion, `config.checkpoint` is the checkpoint's path."""
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    if checkpoint := getattr(config, "checkpoint", None):
        vars(env.obs_rms).update(np.load(Path(checkpoint, "statistics.npz")))
    return env


def main():
    from ray import tune
    from ray.rllib.algorithms.ppo import PPO, PPOConfig

    import rlexport

    class SavingPPO(PPO):
        def save_to_path(self, *arguments, **options):  # Tune calls this too.
            path = super().save_to_path(*arguments, **options)
            by_runner = self.env_runner_group.foreach_env_runner(
                lambda runner: runner.env.unwrapped.get_attr("obs_rms") if runner.env else ()
            )
            every = [item for items in by_runner for item in items]
            counts = [item.count for item in every]
            mean = np.average([item.mean for item in every], 0, counts)
            var = np.average([item.var + (item.mean - mean) ** 2 for item in every], 0, counts)
            np.savez(Path(path, "statistics.npz"), mean=mean, var=var, count=sum(counts))
            return path

    tune.register_env("normalized", make)
    config = PPOConfig().environment("normalized").env_runners(num_env_runners=0)
    algorithm = SavingPPO(config.training(train_batch_size=256, num_epochs=1))
    algorithm.train()
    checkpoint = algorithm.save_to_path(Path("checkpoint").resolve())
    rlexport.convert(checkpoint, "normalized-policy", wrappers=f"{__file__}:make")


if __name__ == "__main__":
    main()
