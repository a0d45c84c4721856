"""Installing as users do: into a new environment, away from the checkout."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import httpx
import pytest

import rlexport
from tests.cases import CARTPOLE, Case, run_cli
from tests.pythons import installed_python

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_one_typed_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names} == {
        "rlexport",
        f"rlexport-{rlexport.__version__}.dist-info",
    }
    assert "rlexport/py.typed" in names


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="The paths are a Unix environment's.")
@pytest.mark.parametrize(("version", "origin"), [("3.11", "git"), ("3.12", "wheel"), ("3.13", "wheel")])
def test_an_install_converts_and_serves(wheel, version, origin, tmp_path):
    python = installed_python(version)
    if not python:
        pytest.skip(f"Python {version} is not installed.")
    subprocess.run([python, "-m", "venv", tmp_path / "env"], check=True)
    pip, command = (tmp_path / "env" / "bin" / name for name in ("pip", "rlexport"))
    source = {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}[origin]
    subprocess.run([pip, "install", "-q", "--no-compile", source], check=True, cwd=tmp_path)
    subprocess.run([command, "convert", Case(CARTPOLE).checkpoint, "-o", "model"], check=True, cwd=tmp_path)
    assert_serves(command, tmp_path)
    evaluate = [command, "eval", "model", "--env", "CartPole-v1"]
    assert "`eval` extra" in subprocess.run(evaluate, cwd=tmp_path, capture_output=True, text=True).stderr


def assert_serves(command, folder):
    serve = [command, "serve", "model", "--port", "0", "--drain", "0"]
    with subprocess.Popen(serve, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                found[1]
                for line in server.stderr
                if (found := re.search(r"Serving on (http://[\d.:]+)", line))
            )
            with httpx.Client(base_url=url, trust_env=False) as http:
                assert http.post("/act", json={"observation": [0, 0, 0.1, 0]}).json()["action"] == 1
                for address in (url, f"ws{url[4:]}/ws"):
                    script = "import rlexport, sys; print(rlexport.connect(sys.argv[1]).episode().act([0, 0, 0.1, 0]))"
                    asked = [command.with_name("python"), "-c", script, address]
                    assert subprocess.check_output(asked, cwd=folder) == b"1\n"
                assert "/act" in http.get("/openapi.json").json()["paths"]
                assert "<html" in http.get("/").text
        finally:
            server.terminate()


def test_help_imports_nothing_heavy():
    imported = run_cli("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert not re.search(r"\| +(numpy|onnx|onnxruntime|fastapi|httpx|rich)$", imported, re.MULTILINE)


def test_version_and_completion():
    assert run_cli("--version").stdout == f"rlexport {rlexport.__version__}\n"
    words = {"_RLEXPORT_COMPLETE": "complete_bash", "COMP_WORDS": "rlexport convert --ov", "COMP_CWORD": "2"}
    assert run_cli(env={**os.environ, **words}).stdout.split() == ["--overwrite"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="The paths are a Unix environment's.")
def test_the_lowest_declared_versions_work(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [
        *project["dependencies"],
        *project["optional-dependencies"]["eval"],
        *project["optional-dependencies"]["remote"],
    ]
    lowest = [item.partition(",")[0].replace(">=", "==") for item in declared]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, command = (tmp_path / "env" / "bin" / name for name in ("pip", "rlexport"))
    subprocess.run([pip, "install", "-q", "--no-compile", wheel, *lowest], check=True, cwd=tmp_path)
    for words in [
        ["--help"],
        ["convert", Case(CARTPOLE).checkpoint, "-o", "model"],
        [
            "convert",
            Case("2.61.0-ppo-torch-frame-stacking").checkpoint,
            "-o",
            "file://" + str(tmp_path / "cnn"),
        ],
        ["verify", "cnn"],
        ["inspect", "model"],
        ["export", "model", "-o", "model.onnx", "--float32"],
        ["compare", "model", "model", "--env", "CartPole-v1", "--episodes", "2", "--precision", "int8"],
        [
            "watch",
            Case("2.61.0-ppo-torch-grid-search").folder / "run",
            "-o",
            "models",
            "--once",
            "--env",
            "CartPole-v1",
            "--episodes",
            "1",
            "--tensorboard",
            "board",
        ],
    ]:
        subprocess.run([command, *words], check=True, cwd=tmp_path)
    assert_serves(command, tmp_path)
