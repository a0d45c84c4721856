import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rlexport
from tests.clusters import local_ray
from tests.servers import serving

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_plays_a_perfect_episode_and_leaves_nothing(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True, cwd=tmp_path, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Return: 500 " in done.stdout
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    stored = str([cell.get("outputs") for cell in notebook.cells])
    assert "image/png" in stored and not re.search(r"/(tmp|home|root|Users)/\w+/", stored)
    nbclient.execute(notebook, cwd=EXAMPLES, timeout=300, startup_timeout=300)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output}
    texts = [output.get("text/plain", "") for output in outputs]
    assert "1" in texts
    assert any("return 500 " in text for text in texts)
    assert texts[-1].startswith("(1, ")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_bc_learns_the_served_policy_from_a_recording(cartpole, tmp_path):
    steps, checkpoint = tmp_path / "steps", tmp_path / "checkpoint"
    with serving(cartpole.path, "--record", steps) as server, rlexport.connect(server.ws_url) as remote:
        rlexport.evaluate(remote, "CartPole-v1", episodes=12, max_steps=200, explore=True)
    with local_ray(cpus=4) as address:
        command = [sys.executable, EXAMPLES / "clone.py", steps, "CartPole-v1", checkpoint]
        subprocess.run(command, env={**os.environ, "RAY_ADDRESS": address}, check=True, timeout=600)
    clone = rlexport.convert(checkpoint, tmp_path / "clone")
    assert clone.spec["source"]["algorithm"] == "BC"
    assert rlexport.compare(cartpole, clone, on=steps).agreement > 0.8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_saved_statistics_are_folded_in(tmp_path):
    with local_ray(cpus=4) as address:
        command = [sys.executable, EXAMPLES / "normalized.py"]
        subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "RAY_ADDRESS": address}, check=True, timeout=600
        )
    folding = rlexport.load(tmp_path / "normalized-policy").spec["folding"]
    assert "NormalizeObservation" in folding["wrappers"]
