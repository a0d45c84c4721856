"""The code that runs in the user's environment, under a real Python 3.7 that has only NumPy."""

import importlib.util
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

import rlexport
from rlexport.isolation import launcher
from rlexport.isolation.guest.tracing.messages import TraceRequest
from tests.cases import Case
from tests.pythons import installed_python

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"ray", "tensorflow", "torch"}
# Prints each file's name, and the package that kept it from being imported, if one did.
IMPORT_EACH = """
import importlib, runpy, sys, types

assert sys.version_info[:2] == (3, 7)
package = sys.modules["guest"] = types.ModuleType("guest")
package.__path__ = ["rlexport"]
for name in sys.argv[1:]:
    with open(name, "rb") as file:
        compile(file.read(), name, "exec")
    try:
        if name.startswith("rlexport/"):
            importlib.import_module("guest." + name[len("rlexport/") : -len(".py")].replace("/", "."))
        else:
            runpy.run_path(name)
        print(name)
    except ModuleNotFoundError as error:
        print(name, error.name)
"""
# An environment with old Gym's API, and stand-ins for its spaces.
ENV_SOURCE = """
import numpy as np


class Box:
    shape, dtype = (4,), np.dtype("float32")
    low, high = np.full(4, -np.inf, "f"), np.full(4, np.inf, "f")


class Discrete:
    n = 2


class Walk:
    observation_space, action_space = Box(), Discrete()

    def seed(self, seed):
        self.random = np.random.RandomState(seed)

    def reset(self):
        self.steps = 0
        return self.random.normal(size=4).astype("f")

    def step(self, action):
        self.steps += 1
        return self.random.normal(size=4).astype("f"), action * 2.0**self.steps, self.steps == 10, {}
"""
# The tracer's own steps around a model that needs no framework.
SCRIPT_SOURCE = """
import sys

from .tracing.messages import ExportedGraph
from .tracing.traceable import TraceableModel
from .tracing.trace import trace
from .project import open_code


class Model:
    def __init__(self, request, module):
        self.traceable, self.samples = TraceableModel(None, module.step), request.samples

    def prepare(self, inputs):
        pass

    def run(self, inputs):
        return self.traceable.call(self.samples, inputs)

    def export(self, inputs):
        return ExportedGraph({}, {}, b"graph")


def main(request):
    (module,) = open_code(request.code).modules
    return sys.version_info[:2], trace(lambda seed: Model(request, module), request)
"""


def expanded(pattern):
    """The patterns that a pattern with {alternatives} stands for."""
    found = re.fullmatch(r"(.*)\{(.*)\}(.*)", pattern)
    return [found[1] + choice + found[3] for choice in found[2].split(",")] if found else [pattern]


def guest_files():
    targets = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["per-file-target-version"]
    files = []
    for pattern in (part for target in targets for part in expanded(target)):
        found = sorted(ROOT.glob(pattern))
        assert found, f"pyproject.toml lists {pattern}, and there is no such file."
        files += [path.relative_to(ROOT).as_posix() for path in found]
    return files


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """The interpreter of a new environment."""
    python = installed_python("3.7")
    if not python and os.environ.get("CI") == "true":
        pytest.fail("CI must run the guest code under Python 3.7, which is not installed.")
    if not python:
        pytest.skip("Python 3.7 is not installed.")
    folder = tmp_path_factory.mktemp("guest")
    subprocess.run([python, "-m", "venv", folder], check=True)
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    subprocess.run([interpreter, "-m", "pip", "install", "-q", "--no-compile", "numpy"], check=True)
    return interpreter


@pytest.fixture(autouse=True)
def without_rlexport(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def test_every_file_compiles_and_imports(guest):
    files = guest_files()
    command = [guest, "-I", "-B", "-c", IMPORT_EACH, *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [name for name, *_ in lines] == files
    for name, *missing in lines:
        assert set(missing) <= (FRAMEWORKS if "/tracing/" in name or "/verify/" in name else set()), name


def test_it_hosts_an_environment(guest, cartpole, tmp_path):
    file = tmp_path / "old_walk.py"
    file.write_text(ENV_SOURCE)
    spec = importlib.util.spec_from_file_location("old_walk", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    here = rlexport.evaluate(cartpole, module.Walk, episodes=4)
    hosted = rlexport.evaluate(cartpole, f"{file}:Walk", episodes=4, python=guest)
    assert list(hosted.returns) == list(here.returns)
    assert len(set(hosted.returns)) == 4


def test_it_runs_a_script_of_the_tracer(guest, tmp_path, monkeypatch):
    # The launcher runs only the modules beside it, so the script goes into a copy of its folder.
    copy = shutil.copytree(launcher._LAUNCH.parent, tmp_path / "guest")
    monkeypatch.setattr(launcher, "_LAUNCH", copy / "launch.py")
    (copy / "one_shot.py").write_text(SCRIPT_SOURCE)
    (tmp_path / "net.py").write_text("def step(inputs):\n    return {'dist_inputs': 2 * inputs['obs']}\n")
    observations = np.arange(10, dtype="f").reshape(5, 2)
    samples = {"obs": observations, "reward": np.zeros(5, "f")}
    request = TraceRequest("torch", {}, {}, 2, {}, [str(tmp_path / "net.py")], samples=samples)
    version, traced = launcher.call_guest(".one_shot:main", request, python=guest, purpose="The test")
    assert (version, traced.graph.onnx) == ((3, 7), b"graph")
    for (step,) in traced.episodes:
        np.testing.assert_array_equal(step.outputs["dist_inputs",], 2 * observations[step.rows])


def test_a_conversion_gets_as_far_as_the_framework(guest, tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    pass\n")
    with pytest.raises(rlexport.Error, match="No module named 'torch'"):
        Case("2.61.0-ppo-torch-action-mask").convert(tmp_path / "out", code=tmp_path / "net.py", python=guest)
