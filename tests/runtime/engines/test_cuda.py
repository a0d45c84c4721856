"""What only a real GPU can show. All of these skip without one."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from rlexport.runtime.doctor import working_pairs
from rlexport.runtime.engines.selection import open_engine
from rlexport.runtime.options import EngineOptions
from tests.cases import CARTPOLE, CASES, Case, all_cases
from tests.runtime.engines.batches import ATARI, KINDS, LSTM, assert_like_onnxruntime, distinct_rows

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.fixture
def torch(gpu):
    import torch

    return torch


def opened(artifact, gpu, **options):
    bundle = read_bundle(artifact.path, None)
    return open_engine(bundle, EngineOptions("torch", gpu, **options)), bundle


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly], ids=lambda case: case.name
)
def test_matches_rllib(case, gpu, converted, caplog):
    for policy_id in case.facts["spaces"]:
        policy = rlexport.load(converted(case.name), policy=policy_id, device="auto")
        assert (policy.engine, policy.device) == ("torch", gpu)
        case.assert_matches(policy, policy_id)
    assert "No CUDA graph" not in caplog.text


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("engine", ["torch", "onnxruntime", "tensorflow"])
def test_every_batch_size(converted, gpu, engine, name):
    if engine != "torch" and (engine, gpu) not in working_pairs():
        pytest.skip(f"{engine} can't use {gpu}: see `rlexport doctor`.")
    bundle = read_bundle(converted(name).path, None)
    sizes = [16, 5, 1, 256, 700, 2, 4096, 4097]
    assert_like_onnxruntime(open_engine(bundle, EngineOptions(engine, gpu)), bundle, sizes)
    Case(name).assert_matches(rlexport.load(converted(name), engine=engine, device=gpu))


def test_a_large_batch_may_be_read_only_or_reversed(converted, gpu):
    engine, bundle = opened(converted(ATARI), gpu)
    (frames,) = distinct_rows(bundle, "act", 1500)
    expected = engine.run("act", [frames])[1]
    frames.flags.writeable = False
    np.testing.assert_allclose(engine.run("act", [frames[::-1]])[1][::-1], expected, atol=1e-5)


def test_threads_load_drop_and_act_at_once(converted, gpu, caplog):
    artifacts = {name: converted(name) for name in KINDS}

    def use(name):
        engine, bundle = opened(artifacts[name], gpu)
        with ThreadPoolExecutor(1) as other:  # One on which CUDA has not been used.
            other.submit(assert_like_onnxruntime, engine, bundle, [1, 3, 70, 1100]).result()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, KINDS * 2))
    assert "No CUDA graph" not in caplog.text


def test_loading_and_dropping_leaks_no_memory(converted, gpu, torch):
    def held_after(loads):
        for _ in range(loads):
            Case(LSTM).assert_matches(rlexport.load(converted(LSTM), engine="torch", device=gpu))
            gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert held_after(2) == held_after(10)


def test_cuda_graphs_outlive_other_policies_and_torchs_caches(cartpole, gpu, torch):
    old, new = (rlexport.load(cartpole, engine="torch", device=gpu) for _ in range(2))
    del old
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does.
    torch.cuda.empty_cache()
    others = [torch.full((size,), 7.0, device=gpu) for size in (2**8, 2**18, 2**23) for _ in range(4)]
    Case(CARTPOLE).assert_matches(new)
    assert_like_onnxruntime(new._runner.engine, new._runner.bundle, [16, 256, 4096])
    assert all((tensor == 7).all() for tensor in others)


@pytest.mark.parametrize("fault", ["invalidated", "raised"])
def test_a_failed_capture_spoils_nothing(cartpole, gpu, torch, fault, monkeypatch, caplog):
    from rlexport.runtime.engines.on_torch.graph import _OPERATORS
    from rlexport.runtime.engines.on_torch.operators import OPERATORS

    def uncapturable(x):
        if torch.cuda.is_current_stream_capturing():
            x.sum().item() if fault == "invalidated" else torch.empty(2**50, device=gpu)
        return OPERATORS["Tanh"](x)

    earlier = rlexport.load(cartpole, engine="torch", device=gpu)
    with monkeypatch.context() as patch:
        patch.setitem(_OPERATORS, "Tanh", uncapturable)
        uncaptured = rlexport.load(cartpole, engine="torch", device=gpu)
    assert "No CUDA graph from batch size 1 up" in caplog.text
    caplog.clear()
    for policy in (earlier, uncaptured, rlexport.load(cartpole, engine="torch", device=gpu)):
        Case(CARTPOLE).assert_matches(policy)
    assert "No CUDA graph" not in caplog.text

    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    noise, graph = torch.rand(8, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = noise * 2
    graph.replay()
    assert torch.equal(doubled, noise + noise)
    torch.empty(2**28, device=gpu)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


def test_the_program_may_train_on_another_thread_while_a_policy_loads(converted, gpu, torch, caplog):
    stop, layer = threading.Event(), torch.nn.Linear(64, 64, device=gpu)

    def train():
        while not stop.is_set():
            loss = layer(torch.randn(32, 64, device=gpu)).square().mean()
            loss.backward()
            assert loss.item() > 0
            torch.cuda.empty_cache()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            engine, bundle = opened(converted(LSTM), gpu)
            assert_like_onnxruntime(engine, bundle, [1, 70, 4097])
        finally:
            stop.set()
        training.result()
    assert "No CUDA graph" not in caplog.text


@pytest.mark.parametrize(
    ("setup", "allocator"),
    [
        ("torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True", ""),
        (
            "torch.backends.fp32_precision = 'tf32'; torch.set_default_device('cuda')",
            "expandable_segments:True",
        ),
        ("torch.cuda.set_stream(torch.cuda.Stream())", "backend:cudaMallocAsync"),
    ],
    ids=["old switches", "new switches", "another stream"],
)
def test_the_programs_own_settings_change_no_answer(converted, gpu, setup, allocator):
    script = (
        f"import sys, torch; {setup}; from pathlib import Path; from tests.runtime.engines.batches import *;"
        "bundles = [read_bundle(Path(path), None) for path in sys.argv[1:]];"
        "engines = [open_engine(bundle, EngineOptions('torch', 'cuda')) for bundle in bundles];"
        "[assert_like_onnxruntime(*pair, [1, 70, 4097]) for pair in zip(engines, bundles)]"
    )
    script = "from rlexport.formats.artifact import read_bundle;" + script
    command = [sys.executable, "-c", script, converted(ATARI), converted(LSTM)]
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    subprocess.run(command, check=True, cwd=CASES.parents[2], env=environment)


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_less_precision_runs_and_is_reported(converted, gpu, precision, caplog):
    for name in (ATARI, LSTM):
        assert opened(converted(name), gpu, precision=precision)[0].precision == precision
    assert caplog.text.count(f"{precision} moves the probes' dist_inputs") == 2
    assert "No CUDA graph" not in caplog.text


def test_a_cap_splits_a_large_batch(converted, gpu):
    """In a new process, since the cap counts all that torch holds."""
    script = (
        "import sys, torch; from pathlib import Path; from rlexport.formats.artifact import read_bundle;"
        "from tests.runtime.engines.batches import *; bundle = read_bundle(Path(sys.argv[1]), None);"
        "engine = open_engine(bundle, EngineOptions('torch', 'cuda', gpu_memory='250MiB'));"
        "assert_like_onnxruntime(engine, bundle, [8192, 1]);"
        "assert torch.cuda.max_memory_reserved() <= 250 << 20 and torch.cuda.memory_stats()['num_ooms']"
    )
    subprocess.run([sys.executable, "-c", script, converted(ATARI)], check=True, cwd=CASES.parents[2])
