"""Playing RLlib's recorded episodes on exports, in another process."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from rlexport.formats.artifact import read_bundle
from tests.cases import all_cases, assert_same

LSTM = "2.61.0-ppo-torch-lstm-prev-action-reward"
BUILT_IN = [case for case in all_cases() if case.converts_plainly]


def first_policy(case, converted):
    return read_bundle(converted(case.name).path, next(iter(case.facts["spaces"])))


def recorded(case, bundle):
    """An episode's inputs and the actions that RLlib sent, each by the graph's names."""

    def named(tensors, prefix, value):
        found = {}
        for tensor in (tensor for tensor in tensors if tensor.name.startswith(prefix)):
            leaf = value
            for key in tensor.keys:
                leaf = leaf[key]
            found[tensor.name] = np.asarray(leaf).tolist()
        return found

    graph, steps = bundle.policy.graphs["act"], case.episodes(bundle.policy_id)[0]
    inputs = [
        {**named(graph.inputs, "observation", step["obs"]), "reward": step["reward"] or 0} for step in steps
    ]
    return inputs, [named(graph.outputs, "action", step["action"]) for step in steps]


def assert_play_like_rllib(kind, exports):
    """`exports` is a list of (path, case, bundle)."""
    inputs, actions = zip(*(recorded(case, bundle) for _, case, bundle in exports), strict=True)
    command = [sys.executable, Path(__file__).with_name("consumer.py"), kind, *(path for path, *_ in exports)]
    done = subprocess.run(command, input=json.dumps(inputs), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for played, sent in zip(json.loads(done.stdout), actions, strict=True):
        for outputs, action in zip(played, sent, strict=True):
            assert_same({name: outputs[name] for name in action}, action)
