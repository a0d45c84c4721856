import json

import pytest

from tests.cases import run_cli
from tests.contract.kinds import LSTM, MULTI_AGENT, NESTED_OBSERVATIONS

QUICK = ["--engine", "onnxruntime", "--device", "cpu", "--seconds", 0.01]


@pytest.mark.parametrize("name", [LSTM, pytest.param(NESTED_OBSERVATIONS, marks=pytest.mark.slow)])
def test_json_has_a_timing_for_each_batch_and_says_what_was_skipped(converted, name):
    options = ["--batch", 1, "--batch", 3, "--threads", 1, "--device", "cuda:99", "--json"]
    report = json.loads(run_cli("bench", converted(name).path, *QUICK, *options).stdout)
    assert (report["artifact"], report["threads"]) == (converted(name).id, 1)
    assert [(item["device"], item["batch"]) for item in report["timings"]] == [("cpu", 1), ("cpu", 3)]
    for item in report["timings"]:
        assert 0 < item["median_ms"] <= item["p99_ms"]
        assert item["calls"] >= 1
        assert item["actions_per_second"] > 0
    assert [(item["device"], item["code"]) for item in report["skipped"]] == [("cuda:99", "no-device")]


@pytest.mark.slow
def test_the_table_has_the_default_batches(converted):
    lines = run_cli("bench", converted(MULTI_AGENT).path, "--policy", "signal", *QUICK).stdout.splitlines()
    assert "signal" in lines[0]
    assert [line.split()[3] for line in lines[1:]] == ["batch", "1", "32", "1024"]


@pytest.mark.parametrize(
    ("options", "code"), [(["--batch", 10**12], "too-large"), (["--device", "cuda:99"], "no-device")]
)
def test_it_fails_when_nothing_can_be_measured(cartpole, options, code):
    result = run_cli("bench", cartpole.path, "--engine", "onnxruntime", *options)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error ({code})")


@pytest.mark.slow
def test_every_installed_engine_is_measured_by_default(cartpole):
    result = run_cli("bench", cartpole.path, "--device", "cpu", "--batch", 1, "--seconds", 0.01, "--json")
    assert [item["engine"] for item in json.loads(result.stdout)["timings"]] == [
        "onnxruntime",
        "torch",
        "tensorflow",
    ]
