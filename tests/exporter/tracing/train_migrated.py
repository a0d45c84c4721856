"""Save algorithms whose module is a ModelV2ToRLModule, in the current folder. PYTHONPATH must have `models`."""

import os
from pathlib import Path

import migrated
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.modelv2_to_rlm import ModelV2ToRLModule


def base():
    return PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=1)


def old(**model):
    config = base().api_stack(enable_env_runner_and_connector_v2=False, enable_rl_module_and_learner=False)
    return config.training(model=model)


def save(name, **options):
    """The new config does not repeat the model's options, so that taking them from there shows."""
    spec = RLModuleSpec(ModelV2ToRLModule, model_config={"max_seq_len": 20, **options})
    config = base().env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    algorithm = config.rl_module(rl_module_spec=spec).build_algo()
    algorithm.env_runner.sample(num_timesteps=50)
    algorithm.save_to_path(Path(name).resolve())


if __name__ == "__main__":
    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    plain = {"fcnet_hiddens": [8], "fcnet_activation": "relu"}
    save("lstm", old_api_stack_algo_config=old(**plain, use_lstm=True, lstm_cell_size=4))
    custom = old(custom_model=migrated.Tolerant, custom_model_config={"gain": 3.0})
    save("custom", old_api_stack_algo_config=custom)
    old(**plain).build_algo().save(os.path.abspath("before"))
    save("continued", algo_checkpoint_dir=Path("before").resolve())
    os._exit(0)
