"""Telling the algorithm where no file names it."""

from pathlib import Path

import numpy as np
import pytest

from rlexport.exporter.frontends.rllib.algorithms import identify
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.policy import open_context
from rlexport.exporter.options import ConvertOptions

TARGETS = "num_target_updates last_target_update_ts"


@pytest.mark.parametrize(
    ("statistics", "algorithm"),
    [
        ("", "PPO"),
        ("learner vf_loss", "PPO"),
        ("learner mean_q", "DQN"),
        (f"{TARGETS} learner mean_q", "DQN"),
        (f"{TARGETS} learner mean_q critic_loss", "DDPG"),
        (f"{TARGETS} learner mean_q critic_loss alpha_value", "SAC"),
        (f"{TARGETS} learner td_error", "SimpleQ"),
        (f"{TARGETS} num_weight_syncs", "APEX"),
        (f"{TARGETS} num_weight_broadcasts", "APPO"),
        (TARGETS, "APPO"),
    ],
)
def test_the_training_statistics_give_a_stated_guess(statistics, algorithm):
    policies = {"default_policy": StoredPolicy({"body.0.weight": np.ones((2, 4), "f")})}
    keys = frozenset(["worker", *statistics.split()])
    context = open_context(
        Checkpoint(Path(), "single-file", policies, state_keys=keys), "default_policy", ConvertOptions()
    )
    assert identify(context) == algorithm
    assert [item.settle for item in context.notes.assumptions] == [f"--set algorithm={algorithm}"]


@pytest.mark.parametrize(
    ("keys", "algorithm"), [("use_kl_loss kl_target", "PPO"), ("kl_target vtrace", "APPO")]
)
def test_ppo_and_appo_share_keys(keys, algorithm):
    policy = StoredPolicy({}, dict.fromkeys(keys.split(), True), "merged")
    assert (
        identify(open_context(Checkpoint(Path(), "policy", {"p": policy}), "p", ConvertOptions()))
        == algorithm
    )
