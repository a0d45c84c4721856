"""The manual names every flag, its links lead somewhere, and its commands and snippets run."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import rlexport
from tests.cases import CASES
from tests.clusters import local_ray
from tests.servers import serving
from tests.stores import local_s3, needs_s3

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What needs a GPU, a cluster, a container engine or an old Python, or has a test of its own.
NOT_RUN = re.compile(
    r"(docker|kubectl|make|pip|git|pytest|python[\d.]*|npm|serve run) |.*(/bin/pip |--device cuda|--python )"
)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert read(ROOT / "docs" / name) == text, "Run `make docs`."


def test_every_page_is_listed():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                anchor
            )


@pytest.fixture(scope="module")
def port(cartpole, tmp_path_factory):
    """The server that the pages expect on port 8000."""
    model = tmp_path_factory.mktemp("served") / "cartpole"
    model.symlink_to(cartpole.path)
    with serving(model) as server:
        yield server.port


def commands(language, text):
    if language == "console":
        text = "\n".join(line[2:] for line in text.splitlines() if line.startswith("$ "))
    pending = ""
    for line in text.splitlines():
        pending += line + "\n"
        if pending.count("'") % 2 == 0 and not line.endswith("\\"):
            yield pending.strip()
            pending = ""


@pytest.fixture
def bucket(page):
    """In a page's commands, `s3://bucket` is on a local server."""
    uses_s3 = any("s3://" in text for _, text in blocks(page, "sh", "console", "python"))
    with local_s3("bucket") if uses_s3 else nullcontext():
        yield


@needs_s3
@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh", "console", "python")], ids=lambda page: page.name
)
def test_commands_and_snippets_run(page, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("ray_results").mkdir()
    experiment = CASES / "2.61.0-ppo-torch-grid-search" / "run"
    for name, target in {
        "examples": ROOT / "examples",
        "ray_results/PPO": experiment,
    }.items():
        Path(name).symlink_to(target)
    if "cartpole-checkpoint -o cartpole" not in read(page):
        rlexport.convert("examples/cartpole-checkpoint", "cartpole")

    shell, python, served = ["set -e", 'curl() { command curl --fail-with-body --noproxy "*" "$@"; }'], [], []
    for language, text in blocks(page, "sh", "console", "python"):
        text = text.replace(":8000", f":{port}").replace("~/", f"{tmp_path}/")
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            python.append(text)
        else:
            for command in commands(language, text):
                if NOT_RUN.match(command):
                    continue
                if command.startswith("rlexport serve"):
                    served.append(shlex.split(command, comments=True)[2:])
                else:
                    shell.append(command + " --once" * command.startswith("rlexport watch"))
    subprocess.run(["bash", "-c", "\n".join(shell)], check=True, timeout=600)
    for arguments in served:
        with serving(*arguments) as server:
            assert server.http.get("/readyz").is_success
    script = "\n".join(["import rlexport", *python])
    with (
        local_ray(cpus=4)
        if re.search(r"(import|from) ray\b|build_algo", script)
        else nullcontext() as address
    ):
        environment = {**os.environ, **({"RAY_ADDRESS": address} if address else {})}
        subprocess.run([sys.executable, "-c", script], check=True, timeout=600, env=environment)
