"""`policy.act` and `act_batch` against RLlib's forward pass, in one process: python -m benchmarks.acting"""

import argparse
import statistics
import tempfile

import numpy as np
import torch

import rlexport
from benchmarks import models
from rlexport.runtime.cpus import usable_cpus
from rlexport.runtime.timing import sample_batch, step_call, time_calls

BATCH = 1024
TARGETS = {1: 12, BATCH: 3}


def rllib_call(module, observations):
    """The module's part of a greedy step, as RLlib's sampler takes it. Its connectors would come on top."""
    distribution = module.get_inference_action_dist_cls()
    state = {name: part.repeat(len(observations), 1, 1) for name, part in module.get_initial_state().items()}

    def call():
        nonlocal state
        batch = torch.from_numpy(observations)
        if state:
            outputs = module.forward_inference({"obs": batch[:, None], "state_in": state})
            state, logits = outputs["state_out"], outputs["action_dist_inputs"][:, 0]
        else:
            logits = module.forward_inference({"obs": batch})["action_dist_inputs"]
        return distribution.from_logits(logits).to_deterministic().sample().numpy()

    return call


def compare(theirs, ours, rounds):
    """Each side's median time. They take turns, so that a busy moment hits both."""
    # Untrained logits lie so close that rounding may flip an action.
    agreement = np.mean(theirs() == np.asarray(ours()))
    assert agreement > 0.99, f"only {agreement:.0%} of the actions agree"
    turns = [[statistics.median(time_calls(call, 0.2)) for call in (theirs, ours)] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(usable_cpus())  # As rlexport does. `taskset -c 0` gives both one core.
    print(f"Cores: {usable_cpus()}\n")
    print("| model | batch | RLlib, µs | rlexport, µs | ratio | target |\n|" + " --- |" * 6)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            policy = rlexport.load(models.artifact(name, folder))
        module = models.rllib_module(name)
        for rows, target in TARGETS.items():
            (observations,) = sample_batch(policy, rows)
            theirs, ours = compare(rllib_call(module, observations), step_call(policy, rows), options.rounds)
            verdict = f"{target}, {'met' if theirs / ours >= target else 'missed'}"
            print(
                f"| {name} | {rows} | {theirs * 1e6:,.0f} | {ours * 1e6:,.1f} | {theirs / ours:.1f} | {verdict} |"
            )


if __name__ == "__main__":
    main()
