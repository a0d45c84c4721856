"""A process that forks after `load` acts and ends in the child, or is told why it can't."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

PROGRAM = """
import gc, multiprocessing, os, signal, sys
import numpy as np
import rlexport

def load():
    return rlexport.load(sys.argv[1], engine=sys.argv[2], threads=2)

def answers(policy):
    try:
        policy = policy or load()
        return policy.act(batch[0]), policy.act_batch(batch)
    except rlexport.Error as error:
        return error.message

def in_child(depth):
    global policy
    if os.fork():
        assert os.wait()[1] == 0
        return
    signal.alarm(40)
    for found in (answers(policy), answers(None)):
        print("same" if found == expected else found, flush=True)
    if depth:
        in_child(depth - 1)
    else:
        del policy
        gc.collect()
    sys.exit(0)

def in_pool(_):
    return answers(policy)

batch = np.random.default_rng(0).uniform(-0.2, 0.2, (2048, 4))
policy = load()
expected = answers(policy)
in_child(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    found = pool.map_async(in_pool, [0]).get(40)[0]
    print("same" if found == expected else found)
assert answers(policy) == expected
"""


@pytest.mark.parametrize(
    ("engine", "outcome"),
    [
        ("onnxruntime", "same"),
        pytest.param("torch", "same", marks=pytest.mark.slow),
        pytest.param("tensorflow", "tensorflow can't run in a process forked", marks=pytest.mark.slow),
    ],
)
def test_children_grandchildren_and_pools(cartpole, engine, outcome):
    command = [sys.executable, "-c", PROGRAM, cartpole.path, engine]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert [line[: len(outcome)] for line in result.stdout.splitlines()] == [outcome] * 5
