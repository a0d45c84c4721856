"""Importing the user's code, and what happens before any framework is needed."""

import sys

import pytest

import rlexport
from tests.cases import CARTPOLE, Case, all_cases

MASKED = Case("2.61.0-ppo-torch-action-mask")
CLASSES = {
    "2.35.0-ppo-torch-custom-connector": "Polar",
    "1.13.0-ppo-torch-custom-preprocessor": "polar",
    "1.0.1-ppo-torch-custom-dropout": "dropping",
    "1.2.0-ppo-torch-custom-dropout": "dropping",
    "2.61.0-ppo-torch-action-mask": "MaskedModule",
    "2.61.0-ppo-torch-custom-gru": "ResidualGRUModule",
    "2.9.3-ppo-tf-custom-keras": "residual",
    "2.9.3-ppo-torch-custom-action-mask": "masked",
}


def refusal(tmp_path, source=None, name="", **options):
    if source is not None:
        (tmp_path / "model.py").write_text(source)
        options["code"] = f"{tmp_path / 'model.py'}{name}"
    with pytest.raises(rlexport.Error) as caught:
        MASKED.convert(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    return caught.value


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "code" in case.facts], ids=lambda case: case.name
)
def test_without_code_the_class_is_named(case, tmp_path):
    with pytest.raises(rlexport.Error, match=f"{CLASSES[case.name]}.*--code") as caught:
        case.convert(tmp_path / "out", code=None)
    assert caught.value.code == "needs-code"


@pytest.mark.parametrize("code", ["absent.py", "absent.module", "no such/thing:Name"])
def test_missing_code(code, tmp_path):
    assert refusal(tmp_path, code=code).code == "not-found"


def test_missing_name_lists_the_others(tmp_path):
    error = refusal(tmp_path, "def actor(): ...\nclass Critic: ...", ":Actor")
    assert (error.code, error.message.rpartition(": ")[2]) == ("not-found", "actor, Critic.")


def test_a_choice_is_not_guessed(tmp_path):
    error = refusal(tmp_path, "def small(): ...\ndef large(): ...")
    assert error.code == "needs-code"
    assert "small, large" in error.message


def test_an_exception_shows_the_users_line(tmp_path):
    error = refusal(tmp_path, "print('noise')\nimport a_package_of_theirs")
    assert error.code == "code-failed"
    assert all(part in error.message for part in ('model.py", line 2', "a_package_of_theirs", "--python"))
    assert "noise" not in error.message


def test_a_crash_shows_the_last_output(tmp_path):
    error = refusal(tmp_path, "import os\nprint('last words', flush=True)\nos._exit(7)")
    assert "status 7" in error.message
    assert "last words" in error.message


def test_ray_is_not_started(tmp_path):
    (tmp_path / "ray.py").write_text("def init():\n    open(__file__ + '.started', 'w')")
    error = refusal(tmp_path, "from ray import init\n\ninit()")
    assert "model.py, line 3" in error.message
    assert not (tmp_path / "ray.py.started").exists()


def test_a_file_in_a_package_imports_relatively(tmp_path):
    package = tmp_path / "project"
    package.mkdir()
    for name, source in {
        "__init__": "",
        "parts": "def build(): ...",
        "model": "from .parts import build",
    }.items():
        (package / f"{name}.py").write_text(source)
    assert "no class or function absent" in refusal(tmp_path, code=f"{package / 'model.py'}:absent").message


def test_python_may_be_an_environments_folder(tmp_path):
    error = refusal(tmp_path, "import sys\nraise ValueError(sys.prefix)", python=sys.prefix)
    assert error.message.endswith(f"ValueError: {sys.prefix}")


def test_missing_python(tmp_path):
    assert refusal(tmp_path, python=tmp_path / "python3").code == "not-found"


def test_code_for_a_built_in_policy_is_not_run(tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit")
    with pytest.warns(UserWarning, match="no effect"):
        rlexport.convert(Case(CARTPOLE).checkpoint, tmp_path / "out", code=tmp_path / "model.py")


def test_q_values_are_never_sent_as_a_box_action(tmp_path):
    (tmp_path / "model.py").write_text("")
    with pytest.raises(rlexport.Error, match="needs a Discrete action space"):
        Case("1.4.1-ppo-torch-bare").convert(
            tmp_path / "out", code=tmp_path / "model.py", settings={"algorithm": "DQN"}
        )
