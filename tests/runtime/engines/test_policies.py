"""Real policies on the torch and TensorFlow engines, and the torch engine's GPU path as far as a CPU goes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from rlexport.runtime.engines.selection import open_engine
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.probes import replay_probes, row_differences
from tests.cases import CARTPOLE, CASES, Case, all_cases
from tests.runtime.engines.batches import ATARI, KINDS, LSTM, assert_like_onnxruntime, distinct_rows

pytestmark = pytest.mark.slow

OBSERVATIONS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


def with_buckets(bundle, record=lambda work: work):
    """The GPU path, with plain repetition in place of CUDA graphs."""
    engine = open_engine(bundle, EngineOptions("torch"))
    engine.capture_buckets(bundle, record)
    return engine


@pytest.mark.parametrize("engine", ["torch", "tensorflow", "c"])
@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly], ids=lambda case: case.name
)
def test_matches_rllib(case, engine, converted):
    for policy_id in case.facts["spaces"]:
        policy = rlexport.load(converted(case.name), policy=policy_id, engine=engine)
        assert (policy.engine, policy.device) == (engine, "cpu")
        case.assert_matches(policy, policy_id)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_buckets_pad_and_keep_rows_apart(converted, name):
    bundle = read_bundle(converted(name).path, None)
    assert_like_onnxruntime(with_buckets(bundle), bundle, [16, 5, 1, 2, 4, 17, 257])


@pytest.mark.gpu
def test_buckets_are_safe_between_threads(cartpole):
    engine = with_buckets(read_bundle(cartpole.path, None))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: engine.run("act", [row[None]])[1][0], OBSERVATIONS))
    np.testing.assert_allclose(found, engine.run("act", [OBSERVATIONS])[1], atol=1e-5)


@pytest.mark.gpu
def test_the_probes_catch_one_bad_recording(cartpole):
    bundle, recorded = read_bundle(cartpole.path, None), []

    def record(work):
        recorded.append(work)
        return (lambda: None) if len(recorded) == 4 * len(bundle.graphs) else work

    with pytest.raises(rlexport.Error, match="does not give the answers"):
        replay_probes(bundle, with_buckets(bundle, record))


@pytest.mark.gpu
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
    from rlexport.runtime.engines.on_torch.staging import _staged
    from rlexport.runtime.engines.program import read_program

    bundle, shared = read_bundle(converted(ATARI).path, None), {}
    for name, data in bundle.graphs.items():
        program = read_program(onnx.load_model_from_string(data), bundle.weights, "torch", OPERATORS)
        inputs = [_staged(array, "meta").to("meta") for array in distinct_rows(bundle, name, 700)]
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


TF32_SCRIPT = """
import sys, torch
from rlexport.runtime.engines.on_torch.cuda import tf32

backends = torch.backends
leaves = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
exec(sys.argv[1])
for allowed, mode in ((False, "ieee"), (True, "tf32")) if sys.argv[2] else ():
    with tf32(allowed):
        assert [leaf.fp32_precision for leaf in leaves] == [mode] * 3
# A switch that was unset must still follow its parent.
for owner, mode in ((backends, backends.fp32_precision), (backends, "tf32"), (backends.cudnn, "ieee")):
    owner.fp32_precision = mode
    print([item.fp32_precision for item in (backends, backends.cudnn, *leaves, backends.mkldnn)])
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setup",
    [
        "",
        "torch.set_float32_matmul_precision('high')",
        "backends.cudnn.fp32_precision = 'tf32'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    ],
)
def test_the_tf32_switches_are_put_back_as_they_were(setup):
    switched, untouched = (
        subprocess.check_output([sys.executable, "-c", TF32_SCRIPT, setup, switch]) for switch in ("yes", "")
    )
    assert switched == untouched


def test_tensorflow_runs_with_eager_mode_off_as_rllib_leaves_it(converted):
    script = (
        "import sys, tensorflow, rlexport; from tests.cases import Case;"
        "tensorflow.compat.v1.disable_eager_execution();"
        "Case(sys.argv[2]).assert_matches(rlexport.load(sys.argv[1], engine='tensorflow'))"
    )
    subprocess.run([sys.executable, "-c", script, converted(LSTM), LSTM], check=True, cwd=CASES.parents[2])
