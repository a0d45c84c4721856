"""Save a policy for each run of models/key_orders.py in the current folder, with what its sampler sent."""

import os
import pickle
from pathlib import Path

import key_orders as code
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec


def single(make=lambda _: code.Walker()):
    tune.register_env("walker", make)
    return PPOConfig().environment("walker")


def team():
    config = PPOConfig().environment(code.Team)
    return config.multi_agent(policies={"one"}, policy_mapping_fn=lambda *_, **__: "one")


def old_stack():
    config = single().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.experimental(_disable_preprocessor_api=True).env_runners(explore=False)
    return config.training(model={"custom_model": code.JoiningV2}, train_batch_size=8, minibatch_size=8)


RUNS = {
    "single": lambda: single().rl_module(rl_module_spec=RLModuleSpec(code.Joining)),
    "team": lambda: team().rl_module(rl_module_spec=RLModuleSpec(code.Joining)),
    "connectors": lambda: team().env_runners(
        env_to_module_connector=lambda *_: [code.Halved(), code.Mixed()]
    ),
    "old stack": old_stack,
    "pedals": lambda: single(code.pedals),
}

if __name__ == "__main__":
    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    for name, make in RUNS.items():
        algorithm = make().env_runners(num_env_runners=0).debugging(seed=0).build_algo()
        algorithm.save(str(Path(name).resolve()))
        code.SENT.clear()
        algorithm.env_runner.sample(**({} if name == "old stack" else {"num_episodes": 1, "explore": False}))
        Path(f"{name}.pkl").write_bytes(pickle.dumps(code.SENT))
    os._exit(0)
