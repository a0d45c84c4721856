"""`policy.act` and `act_batch` against RLlib's forward pass, in one process: python -m benchmarks.acting"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch

import rlexport
from benchmarks import models
from benchmarks.clocks import seconds_per_call
from rlexport.runtime.timing import step_call, timed_batch

TARGETS = {1: 12, 1024: 3}  # The least ratio, by batch size.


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


def compare(theirs, ours, rounds, clock):
    """Each side's median over the rounds. They take turns, so that a busy moment hits both."""
    # Untrained logits lie so close that rounding may flip an action.
    agreement = np.mean(theirs() == np.asarray(ours()))
    assert agreement > 0.99, f"only {agreement:.0%} of the actions agree"
    turns = [[seconds_per_call(call, clock) for call in (theirs, ours)] for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--batches", nargs="+", type=int, choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--threads", type=int, default=1, help="for each side; more than 1 needs an idle machine"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    # One thread's CPU time is its latency, less what other processes take from it.
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    print("| model | batch | RLlib, µs | rlexport, µs | ratio | target |\n|" + " --- |" * 6)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            policy = rlexport.load(models.artifact(name, folder), threads=options.threads)
        module = models.rllib_module(name)
        for rows in options.batches:
            calls = rllib_call(module, *timed_batch(policy, rows)), step_call(policy, rows)
            theirs, ours = compare(*calls, options.rounds, clock)
            verdict = f"{TARGETS[rows]}, {'met' if theirs / ours >= TARGETS[rows] else 'missed'}"
            figures = f"{theirs * 1e6:,.0f} | {ours * 1e6:,.0f} | {theirs / ours:.1f}"
            print(f"| {name} | {rows} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
