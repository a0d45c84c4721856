"""The GPU check's own parts. CI runs the whole of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check

ROOT = Path(__file__).parents[1]


def test_it_writes_its_results_when_nothing_is_installed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    output = tmp_path / "results.json"
    command = [tmp_path / "empty/bin/python", "-m", "benchmarks.gpu_check", "--wheels", tmp_path]
    done = subprocess.run([*command, "--output", output], cwd=ROOT, capture_output=True, text=True)
    results = json.loads(output.read_text())
    assert (done.returncode, results["passed"]) == (1, False)
    assert "make gpu-wheels" in results["error"]
    assert "ModuleNotFoundError" in results["steps"]["doctor"]["errors"]


def test_a_step_that_hangs_is_stopped_and_recorded(tmp_path, monkeypatch):
    assert sum(gpu_check.LIMITS.values()) < 8 * 60
    monkeypatch.setitem(gpu_check.LIMITS, "tests", 0.5)
    gpu_check.Check(tmp_path / "results.json", tmp_path).step(
        "tests", "timeit", "import time; time.sleep(60)"
    )
    step = json.loads((tmp_path / "results.json").read_text())["steps"]["tests"]
    assert not step["passed"] and "Stopped after 0.5 seconds" in step["errors"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "lstm", "cnn"])
def test_the_plain_networks_are_rllibs_defaults(name, tmp_path):
    import onnx

    from benchmarks import models, networks

    def structure(artifact):
        graph = onnx.load(Path(artifact, "default_policy", "act.onnx"), load_external_data=False).graph
        shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        return [
            (node.op_type, list(node.attribute), list(map(shapes.get, node.input))) for node in graph.node
        ]

    networks.build(name, tmp_path / "plain")
    assert structure(tmp_path / "plain") == structure(models.artifact(name, tmp_path))
