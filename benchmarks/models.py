"""The three checkpoints that the benchmarks share. Run `python -m benchmarks.models` to make them ahead.

The MLP is the trained CartPole policy in examples/. The LSTM and the CNN are RLlib's default PPO networks,
untrained, since speed does not depend on the weights.
"""

import os
import subprocess
import sys
from pathlib import Path

import rlexport

NAMES = ("mlp", "lstm", "cnn")
ROOT = Path(__file__).parent.parent
CACHE = ROOT / "build" / "benchmarks"


def checkpoint(name):
    """The Algorithm checkpoint's folder. The first call for the LSTM or the CNN needs the `ray` extra."""
    if name == "mlp":
        return ROOT / "examples" / "cartpole-checkpoint"
    if not (CACHE / name).exists():
        # In another process, so that the caller's measurements are free of Ray.
        subprocess.run([sys.executable, "-m", "benchmarks.models"], cwd=ROOT, check=True)
    return CACHE / name


def artifact(name, folder):
    """Convert the checkpoint into `folder/name`. Never cached, so that it has today's graphs."""
    return rlexport.convert(checkpoint(name), Path(folder) / name, overwrite=True)


def rllib_module(name):
    """RLlib's own RLModule, restored from the same checkpoint."""
    from ray.rllib.core.rl_module import RLModule

    path = checkpoint(name) / "learner_group" / "learner" / "rl_module" / "default_policy"
    return RLModule.from_checkpoint(str(path)).eval()


def _save(name):
    import gymnasium
    import numpy as np
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    class Frames(gymnasium.Env):
        # Floats, because RLlib's default encoder neither casts nor scales uint8.
        observation_space = gymnasium.spaces.Box(-1, 1, (84, 84, 4), np.float32)
        action_space = gymnasium.spaces.Discrete(6)

        def __init__(self, config=None):
            pass

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, False, False, {}

    config = PPOConfig().env_runners(num_env_runners=0).learners(num_learners=0).debugging(seed=1)
    config.environment(Frames if name == "cnn" else "CartPole-v1")
    config.rl_module(model_config=DefaultModelConfig(use_lstm=name == "lstm"))
    algorithm = config.build_algo()
    algorithm.save_to_path(str(CACHE / f"{name}.partial"))
    algorithm.stop()
    (CACHE / f"{name}.partial").rename(CACHE / name)


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    for missing in (name for name in NAMES[1:] if not (CACHE / name).exists()):
        _save(missing)
