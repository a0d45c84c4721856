"""Real policies of several kinds, and batches of any size on which to compare an engine with ONNX Runtime."""

import numpy as np

from rlexport.formats.artifact import decode_tensors
from rlexport.runtime.engines.selection import open_engine
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import row_differences

LSTM, ATARI = "2.61.0-ppo-torch-lstm-prev-action-reward", "2.61.0-ppo-torch-old-stack-atari"
KINDS = [LSTM, ATARI, "2.61.0-ppo-torch-mean-std-filter", "2.9.3-ppo-torch-nested-actions"]


def distinct_rows(bundle, graph, rows):
    """The probes' inputs, shuffled and scaled so that no row can stand in for another."""
    probes, random = decode_tensors(bundle.probes, "probes"), np.random.default_rng(rows)
    inputs = []
    for tensor in bundle.policy.graphs[graph].inputs:
        array = random.choice(probes[f"input/{tensor.name}"], rows)
        if array.dtype.kind == "f":
            array *= random.uniform(0.9, 1, array.shape).astype(array.dtype)
        inputs.append(array)
    return inputs


def assert_like_onnxruntime(engine, bundle, sizes):
    reference = open_engine(bundle, EngineOptions())
    for graph in bundle.graphs:
        batches = [distinct_rows(bundle, graph, rows) for rows in sizes]
        answers = [engine.run(graph, batch) for batch in batches]  # Later runs must leave these alone.
        for batch, found in zip(batches, answers, strict=True):
            for one, other in zip(found, reference.run(graph, batch), strict=True):
                assert (one.dtype, one.shape) == (other.dtype, other.shape)
                assert row_differences(one, other).max() < 1e-4
