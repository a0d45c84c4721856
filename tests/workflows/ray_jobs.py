"""Scripts that start Ray: `python -m tests.workflows.ray_jobs NAME ARGUMENT...` prints JSON last."""

import json
import logging
import shutil
import sys

import numpy as np
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.schedulers import PopulationBasedTraining

import rlexport


def share_a_policy(artifact):
    policy = rlexport.load(artifact)
    shutil.rmtree(artifact)
    observations = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)

    def act(batch, policy):
        return {"id": batch["id"], "action": policy.act_batch(batch["obs"])}

    rows = ray.data.from_items(
        [{"id": at, "obs": row} for at, row in enumerate(observations)], override_num_blocks=2
    )
    mapped = rows.map_batches(act, fn_args=[policy], batch_size=16).take_all()
    failure = None
    try:
        rlexport.evaluate(policy, "tests.workflows.envs:Troubled", env_config={"trouble": "dies"}, ray="auto")
    except rlexport.Error as error:
        failure = str(error)
    return {
        "here": policy.act_batch(observations),
        "task": ray.get(ray.remote(lambda policy: policy.act_batch(observations)).remote(policy)),
        "dataset": [int(row["action"]) for row in sorted(mapped, key=lambda row: row["id"])],
        "crash": failure,
        "connected": ray.is_initialized(),
    }


def train(storage, models, blocked):
    """Two trials of Population Based Training. The second callback's output can't be written."""
    logging.basicConfig()
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(lr=tune.grid_search([1e-5, 2e-3]), train_batch_size_per_learner=1000, num_epochs=4)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .debugging(seed=0)
    )
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=3,
        quantile_fraction=0.5,
        synch=True,  # Else the timing decides whether a trial is cloned.
        hyperparam_mutations={"lr": [1e-3, 2e-3]},
    )
    results = tune.Tuner(
        "PPO",
        param_space=config,
        tune_config=tune.TuneConfig(
            metric="env_runners/episode_return_mean", mode="max", scheduler=scheduler
        ),
        run_config=tune.RunConfig(
            name="pbt",
            storage_path=storage,
            stop={"training_iteration": 5},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=4),
            callbacks=[rlexport.watch_callback(models), rlexport.watch_callback(blocked)],
            verbose=0,
        ),
    ).fit()
    cloned = {result.config["lr"] for result in results} != {1e-5, 2e-3}
    return {"errors": results.num_errors, "trials": len(results), "cloned": cloned}


if __name__ == "__main__":
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    result = globals()[sys.argv[1]](*sys.argv[2:])
    ray.shutdown()
    print(f"\n{json.dumps(result)}")
