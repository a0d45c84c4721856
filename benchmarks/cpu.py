"""The CPU engines against hand-written NumPy and OpenVINO, on one thread: python -m benchmarks.cpu"""

import statistics
import sys
import tempfile
import time
from unittest.mock import patch

import numpy as np
import threadpoolctl

import rlexport
from benchmarks import models
from benchmarks.clocks import seconds_per_call
from rlexport.runtime.engines import fourier, onnx_runtime
from rlexport.runtime.timing import step_call, timed_batch

ROUNDS = 25
DEFAULT, PLAIN = "rlexport", "ONNX Runtime on the graph as it is"
C, INT8, BFLOAT16 = "rlexport, engine c", "rlexport, int8", "rlexport, torch in bfloat16"
OPTIONS = {
    C: {"engine": "c"},
    INT8: {"precision": "int8"},
    BFLOAT16: {"engine": "torch", "precision": "bfloat16"},
}
NUMPY, OPENVINO = "NumPy by hand", "OpenVINO, float32"
# For a model and a batch size: who runs it, and each target as (who, against whom, the least ratio).
CASES = {
    ("mlp", 1): ([DEFAULT, C, INT8, NUMPY, OPENVINO], [(C, DEFAULT, 2), (C, NUMPY, 1)]),
    ("lstm", 1): ([DEFAULT, C, INT8, OPENVINO], []),
    ("lstm", 1024): ([DEFAULT, PLAIN, C, INT8, BFLOAT16, OPENVINO], [(INT8, PLAIN, 2)]),
    ("cnn", 1): ([DEFAULT, PLAIN, C, BFLOAT16, OPENVINO], [(DEFAULT, OPENVINO, 0.95), (DEFAULT, PLAIN, 2)]),
    ("cnn", 32): (
        [DEFAULT, PLAIN, BFLOAT16, OPENVINO],
        [(DEFAULT, OPENVINO, 0.95), (DEFAULT, PLAIN, 2), (BFLOAT16, PLAIN, 2)],
    ),
}


def numpy_call(policy):
    """The MLP's forward pass, with no check of its input."""
    weights, obs = policy.weights, timed_batch(policy, 1)[0][0]
    (w0, b0), (w1, b1), (w2, b2) = (
        (np.ascontiguousarray(weights[f"actor.{layer}.weight"].T), weights[f"actor.{layer}.bias"])
        for layer in ("encoder.0", "encoder.1", "head.0")
    )
    return lambda: int((np.tanh(np.tanh(obs @ w0 + b0) @ w1 + b1) @ w2 + b2).argmax())


def openvino_call(artifact, policy, rows):
    """The artifact's own graph, compiled for this batch size, with no check of its input."""
    sys.modules["openvino.tools.ovc"] = None  # Importing that sends telemetry.
    import openvino

    core, runner = openvino.Core(), policy._runner
    inputs = runner.prepare(*timed_batch(policy, rows)).inputs
    model = core.read_model(artifact.path / "default_policy" / "act.onnx")
    model.reshape({port: array.shape for port, array in zip(model.inputs, inputs, strict=True)})
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def call_of(who, artifact, rows):
    if who == PLAIN:
        with (
            patch.object(fourier, "_pays", lambda *_: False),
            patch.object(onnx_runtime, "_rows_in_cache", lambda _: rows),
        ):
            return call_of(DEFAULT, artifact, rows)
    policy = rlexport.load(artifact, threads=1, **OPTIONS.get(who, {}))
    if who == NUMPY:
        return numpy_call(policy)
    return openvino_call(artifact, policy, rows) if who == OPENVINO else step_call(policy, rows)


def main():
    print("| model | batch | who | µs | speed against rlexport's default |\n|" + " --- |" * 5)
    threadpoolctl.threadpool_limits(1)
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for (name, rows), (runners, targets) in CASES.items():
            artifact = models.artifact(name, folder)
            calls = {who: call_of(who, artifact, rows) for who in runners}
            actions = {who: np.ravel(call()) for who, call in calls.items()}
            # Untrained logits lie so close that rounding may flip an action.
            assert all(
                np.mean(actions[who] == actions[DEFAULT]) > 0.95 for who in actions.keys() - {INT8, BFLOAT16}
            )
            # They take turns, so that a busy moment hits all alike.
            turns = [
                {who: seconds_per_call(call, time.process_time) for who, call in calls.items()}
                for _ in range(ROUNDS)
            ]

            def ratio(who, other, turns=turns):
                return statistics.median(turn[other] / turn[who] for turn in turns)

            for who in calls:
                seconds = statistics.median(turn[who] for turn in turns)
                print(
                    f"| {name} | {rows} | {who} | {seconds * 1e6:,.1f} | {ratio(who, DEFAULT):.2f} |",
                    flush=True,
                )
            verdicts += [
                f"{name}, batch {rows}: {who} is {ratio(who, other):.2f} times as fast as {other}. "
                f"The target of {least} is {'met' if ratio(who, other) >= least else 'missed'}."
                for who, other, least in targets
            ]
    print(*verdicts, sep="\n")


if __name__ == "__main__":
    main()
