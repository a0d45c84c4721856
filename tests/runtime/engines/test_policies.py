"""Real policies on the torch and TensorFlow engines, and the torch engine's GPU path as far as a CPU goes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlexport
from rlexport.formats.artifact import decode_tensors, read_bundle
from rlexport.runtime.doctor import working_pairs
from rlexport.runtime.engines import open_engine
from rlexport.runtime.engines.base import EngineOptions
from rlexport.runtime.probes import replay_probes, row_differences
from tests.cases import CARTPOLE, CASES, Case, all_cases

pytestmark = pytest.mark.slow

LSTM, ATARI = "2.61.0-ppo-torch-lstm-prev-action-reward", "2.61.0-ppo-torch-old-stack-atari"
KINDS = [LSTM, ATARI, "2.61.0-ppo-torch-mean-std-filter", "2.9.3-ppo-torch-nested-actions"]
OBSERVATIONS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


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


def with_buckets(bundle, record=lambda work: work):
    """The GPU path, with plain repetition in place of CUDA graphs."""
    engine = open_engine(bundle, EngineOptions("torch"))
    engine.record_buckets(bundle, record)
    return engine


@pytest.mark.parametrize("engine", ["torch", "tensorflow"])
@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly], ids=lambda case: case.name
)
def test_matches_rllib(case, engine, converted):
    for policy_id in case.facts["spaces"]:
        policy = rlexport.load(converted(case.name), policy=policy_id, engine=engine)
        assert (policy.engine, policy.device) == (engine, "cpu")
        case.assert_matches(policy, policy_id)


@pytest.mark.parametrize("name", KINDS)
def test_buckets_pad_and_keep_rows_apart(converted, name):
    bundle = read_bundle(converted(name).path, None)
    assert_like_onnxruntime(with_buckets(bundle), bundle, [16, 5, 1, 2, 4, 17, 257])


def test_buckets_are_safe_between_threads(cartpole):
    engine = with_buckets(read_bundle(cartpole.path, None))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: engine.run("act", [row[None]])[1][0], OBSERVATIONS))
    np.testing.assert_allclose(found, engine.run("act", [OBSERVATIONS])[1], atol=1e-5)


def test_the_probes_catch_one_bad_recording(cartpole):
    bundle, recorded = read_bundle(cartpole.path, None), []

    def record(work):
        recorded.append(work)
        return (lambda: None) if len(recorded) == 4 * len(bundle.graphs) else work

    with pytest.raises(rlexport.Error, match="does not give the answers"):
        replay_probes(bundle, with_buckets(bundle, record))


def test_a_failed_capture_only_costs_speed(cartpole, caplog):
    bundle, recorded = read_bundle(cartpole.path, None), []

    def record(work):
        recorded.append(work)
        if len(recorded) > 2 * len(bundle.graphs):
            raise RuntimeError("CUDA out of memory")
        return work

    assert_like_onnxruntime(with_buckets(bundle, record), bundle, [1, 3, 40])
    assert "No CUDA graph from batch size 16 up" in caplog.text


def test_running_out_of_memory_splits_the_batch(cartpole, monkeypatch):
    import torch

    def addmm(bias, rows, *rest, real=torch.addmm, **options):
        if len(rows) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(bias, rows, *rest, **options)

    policy = rlexport.load(cartpole, engine="torch")
    expected = policy.act_batch(OBSERVATIONS)
    monkeypatch.setattr(torch, "addmm", addmm)
    room = 0
    with pytest.raises(rlexport.Error, match="not enough memory"):
        policy.act_batch(OBSERVATIONS)
    room = 5
    assert policy.act_batch(OBSERVATIONS) == expected


def test_images_travel_as_bytes_and_weights_once(converted):
    import onnx
    import torch

    from rlexport.runtime.engines.on_torch.graph import TorchGraph
    from rlexport.runtime.engines.on_torch.operators import OPERATORS
    from rlexport.runtime.engines.on_torch.staging import _upload
    from rlexport.runtime.engines.program import read_program

    bundle, shared = read_bundle(converted(ATARI).path, None), {}
    for name, data in bundle.graphs.items():
        program = read_program(onnx.load_model_from_string(data), bundle.weights, "torch", OPERATORS)
        inputs = [_upload(array, "meta") for array in distinct_rows(bundle, name, 700)]
        assert inputs[0].dtype == torch.uint8
        assert len(TorchGraph(program, "meta", shared)(inputs, {})[0]) == 700
    assert len(bundle.weights) / 2 < sum(tensor.nbytes for tensor in shared.values()) < len(bundle.weights)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_less_precision_is_reported(cartpole, caplog, precision):
    policies = rlexport.load(cartpole, engine="torch", precision=precision), rlexport.load(cartpole)
    half, full = (np.array([one.dist_inputs for one in each.decide_batch(OBSERVATIONS)]) for each in policies)
    assert half.dtype == np.float32
    assert 1e-4 < row_differences(half, full).max() < 0.1
    assert f"{precision} moves the probes' dist_inputs by up to" in caplog.text


def test_the_callers_torch_modes_change_nothing(cartpole):
    import torch

    with torch.autocast("cpu"), torch.inference_mode():
        Case(CARTPOLE).assert_matches(rlexport.load(cartpole, engine="torch"))
        engine = with_buckets(bundle := read_bundle(cartpole.path, None))
    assert_like_onnxruntime(engine, bundle, [3])


def test_tf32_is_switched_only_for_our_work():
    import torch

    from rlexport.runtime.engines.on_torch.cuda import tf32

    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    for allowed, mode in ((False, "ieee"), (True, "tf32")):
        with tf32(allowed):
            assert (
                torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == mode
            )
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == before


def test_tensorflow_runs_with_eager_mode_off_as_rllib_leaves_it(converted):
    script = (
        "import sys, tensorflow, rlexport; from tests.cases import Case;"
        "tensorflow.compat.v1.disable_eager_execution();"
        "Case(sys.argv[2]).assert_matches(rlexport.load(sys.argv[1], engine='tensorflow'))"
    )
    subprocess.run([sys.executable, "-c", script, converted(LSTM), LSTM], check=True, cwd=CASES.parents[2])


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("engine", ["torch", "onnxruntime", "tensorflow"])
def test_on_a_gpu(converted, gpu, engine, name, caplog):
    if (engine, gpu) not in working_pairs():
        pytest.skip(f"{engine} can't use {gpu}: see `rlexport doctor`.")
    bundle = read_bundle(converted(name).path, None)
    assert_like_onnxruntime(open_engine(bundle, EngineOptions(engine, gpu)), bundle, [16, 5, 1, 256, 700])
    Case(name).assert_matches(rlexport.load(converted(name), engine=engine, device=gpu))
    assert "No CUDA graph" not in caplog.text


@pytest.mark.gpu
def test_cuda_graphs_outlive_another_policys(cartpole, gpu):
    import torch

    old, new = (rlexport.load(cartpole, device="auto") for _ in range(2))
    assert (new.engine, new.device) == ("torch", gpu)
    del old
    torch.cuda.empty_cache()
    Case(CARTPOLE).assert_matches(new)


@pytest.mark.gpu
def test_a_cap_splits_a_large_batch(converted, gpu):
    import torch

    bundle = read_bundle(converted(ATARI).path, None)
    try:
        engine = open_engine(bundle, EngineOptions("torch", gpu, gpu_memory="400MiB"))
        assert_like_onnxruntime(engine, bundle, [8192, 1])
        assert torch.cuda.memory_reserved() <= 400 << 20
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
