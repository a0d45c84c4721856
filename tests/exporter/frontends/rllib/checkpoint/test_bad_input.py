"""Each thing that is not a usable checkpoint gets one message that names the cause."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.tune.locate import choose, list_checkpoints, locate
from rlexport.exporter.frontends.rllib.tune.trials import fetched

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
MODULES = "learner_group/learner/rl_module"


def failure(source):
    """The first thing that would stop a conversion."""
    try:
        with fetched(source) as path:
            checkpoint = read_checkpoint(locate(path))
    except Error as error:
        return f"{error.code}: {error}"
    error = next(problem for policy in checkpoint.policies.values() for problem in policy.problems)
    return f"{error.code}: {error}"


def test_nothing_there(tmp_path):
    assert "not-found: There is no file or folder" in failure(tmp_path / "typo")
    assert "is an empty folder" in failure(tmp_path)
    assert list_checkpoints(tmp_path) == []
    (tmp_path / "run.tar.gz").touch()
    assert "'run.tar.gz', give that archive" in failure(tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (bytes(4096), "never fully written"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x89HDF\r\n", "HDF5"),
        (b"some words", "not an RLlib checkpoint"),
        (pickle.dumps([1]), "a saved list"),
        (pickle.dumps({"fc.weight": np.ones(2)}), "bare weights"),
        (pickle.dumps({"epoch": 3}), "the keys 'epoch'"),
        (pickle.dumps({"trainer_state": {}}), "RLlib saved no weights"),
        (pickle.dumps({"worker": pickle.dumps({"filters": {}})}), "lacks the entry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else(tmp_path, content, words):
    (tmp_path / "checkpoint-1").write_bytes(content)
    assert words in failure(tmp_path)


@pytest.mark.parametrize("name", ["ppo_cartpole.zip", "ppo_cartpole"])
def test_a_stable_baselines_zip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for member in ("data", "policy.pth", "_stable_baselines3_version"):
            archive.writestr(member, "x")
    assert f"{name}' is not an RLlib checkpoint, but a Stable-Baselines3 model" in failure(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("1.13.0-pg-tf-bare", ""),
        ("2.1.0-ppo-tf-meanstd", "algorithm_state.pkl"),
        ("2.9.3-ppo-torch-msgpack", "policies/default_policy/policy_state.msgpck"),
        ("2.61.0-ppo-torch-msgpack", f"{MODULES}/default_policy/module_state.msgpack"),
        ("2.61.0-ppo-torch-no-local-runner", "env_to_module_connector/MeanStdFilter/state.pkl"),
        ("2.61.0-ppo-torch-no-local-runner", "class_and_ctor_args.pkl"),
    ],
)
def test_a_truncated_file_a_pointer_or_a_copy_as_text_is_named(copy_case, name, part):
    root = copy_case(name)
    file, whole = root / part, (root / part).read_bytes()
    for content, words in (
        (whole[: len(whole) // 2], "truncated"),
        (whole[:-1], "truncated"),
        (LFS, "a Git LFS"),
        (whole.replace(b"\n", b"\r\n"), "damaged: its line endings"),
    ):
        file.write_bytes(content)
        assert f"{file.name}' is {words}" in failure(root)


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [
        ("2.1.0-ppo-tf-meanstd", "policies", "policy 'default_policy', whose folder is missing"),
        ("2.1.0-ppo-tf-meanstd", "policies/default_policy/policy_state.pkl", "policy_state.pkl' is missing"),
        ("2.61.0-ppo-torch-multi-agent", "learner_group", "no folder with the weights"),
        ("2.61.0-ppo-torch-multi-agent", f"{MODULES}/signal", "module 'signal', whose folder is missing"),
        ("2.40.0-ppo-torch-mean-std-filter", "env_runner", "folders of its connectors"),
        ("2.40.0-ppo-torch-mean-std-filter", "env_runner/env_to_module_connector", "is missing"),
        (
            "2.61.0-ppo-torch-no-local-runner",
            "env_to_module_connector/MeanStdFilter",
            "statistics are missing",
        ),
        ("2.61.0-ppo-torch-no-local-runner", "env_to_module_connector", "connectors"),
        ("2.61.0-ppo-torch-module-only", "module_state.pkl", "module_state.pkl' is missing"),
        ("2.61.0-ppo-torch-module-only", "class_and_ctor_args.pkl", "class_and_ctor_args.pkl' is missing"),
    ],
)
def test_a_half_copied_checkpoint(copy_case, name, part, words):
    root = copy_case(name)
    shutil.move(root / part, root.parent / "lost")
    message = failure(root)
    assert message.startswith("corrupt") and words in message


def test_choosing_among_unreadable_checkpoints_names_the_cause(copy_case):
    experiment = copy_case("1.4.1-dqn-tf-pbt").parents[2]
    for file in experiment.rglob("checkpoint-?"):
        file.write_bytes(LFS)
    assert list_checkpoints(experiment) == []
    with pytest.raises(Error, match="Git LFS"):
        choose(experiment, best="episode_reward_mean")


def test_only_the_markers_were_copied(copy_case):
    file = copy_case("1.13.0-pg-tf-bare")
    file.unlink()
    assert "marker files, but no state" in failure(file.parent)


def test_a_run_that_saved_no_checkpoint(copy_case):
    file = copy_case("0.7.3-dqn-tf-dueling")
    shutil.rmtree(file.parent)
    assert "checkpoint_frequency" in failure(file.parents[2])
    (file.parents[1] / "error.txt").write_text("Traceback:\n  File x\nValueError: bad \x1b[31mshape\n\n")
    assert "crashed with 'ValueError: bad \\x1b[31mshape'" in failure(file.parents[2])


def test_one_bad_policy_leaves_the_others(tmp_path):
    states = {"good": {"w": np.ones((2, 2))}, "random": None, "diverged": {"w": np.full((2, 2), np.nan)}}
    worker = {"state": states | {"filtered": states["good"]}, "filters": {"filtered": range(3)}}
    (tmp_path / "checkpoint").write_bytes(pickle.dumps({"worker": pickle.dumps(worker)}))
    policies = read_checkpoint(tmp_path).policies
    assert {name: [problem.code for problem in policy.problems] for name, policy in policies.items()} == {
        "good": [],
        "random": ["no-weights"],
        "diverged": ["not-finite"],
        "filtered": ["unsupported"],
    }
