"""Checkpoints that were continued under another config, or changed after they were saved."""

import os
import shutil

import pytest

import rlexport
from tests.cases import CARTPOLE, Case
from tests.untidy import UNTIDY, assert_acts_as_recorded, convert, refusal, saved_in_turn

EARLY_FILTERED = Case("2.35.0-ppo-torch-module-clamped-1")


def test_a_continued_run_has_the_network_that_the_algorithm_built(tmp_path):
    checkpoint = UNTIDY / "continued" / "checkpoint"
    artifact, warned = convert(checkpoint, tmp_path / "model")
    assert_acts_as_recorded(rlexport.load(artifact), "continued")
    assert "'relu' is assumed, and not 'tanh'" in warned and "--set model.fcnet_activation=relu" in warned
    settled = {"model.fcnet_activation": "relu"}
    assert convert(checkpoint, tmp_path / "model", settings=settled, strict=True)[0].id == artifact.id


def test_another_runs_module_is_an_assumption(tmp_path):
    error = refusal(UNTIDY / "foreign-module" / "checkpoint", tmp_path / "model", strict=True)
    assert "disagree on 'model.fcnet_activation'" in error.message


def test_the_evaluators_connectors_do_not_stand_in_for_lost_ones(tmp_path):
    error = refusal(UNTIDY / "evaluator-only" / "checkpoint", tmp_path / "model")
    assert "lacks the folders of its connectors" in error.message


def test_a_lost_filter_is_missed_where_no_file_lists_it(tmp_path):
    folder = saved_in_turn(tmp_path / "run", EARLY_FILTERED.checkpoint)
    shutil.rmtree(folder / "env_runner" / "env_to_module_connector" / "MeanStdFilter")
    assert "had a MeanStdFilter" in refusal(folder, tmp_path / "model").message


@pytest.mark.parametrize("name", ["@eaDir", "__MACOSX"])
def test_a_systems_folder_is_no_connector(name, converted, tmp_path):
    folder = saved_in_turn(tmp_path / "run", EARLY_FILTERED.checkpoint)
    (folder / "env_runner" / "env_to_module_connector" / name).mkdir()
    assert convert(folder, tmp_path / "model")[0].id == converted(EARLY_FILTERED.name).id


@pytest.mark.parametrize("name", ["2.3.1-ppo-torch-multi-agent", "2.61.0-ppo-torch-multi-agent"])
def test_a_policys_id_may_begin_with_a_dot(name, tmp_path):
    case = Case(name)
    folder = saved_in_turn(tmp_path / "run", case.checkpoint)
    for file in [*folder.rglob("*.pkl"), *folder.rglob("*.json")]:
        file.write_bytes(file.read_bytes().replace(b"signal", b".light"))  # Pickles store a text's length.
    (own,) = folder.rglob("signal")
    own.rename(own.with_name(".light"))
    own.with_name(".ipynb_checkpoints").mkdir()
    artifact, warned = convert(folder, tmp_path / "model")
    assert set(artifact.spec["policies"]) == {"driver", ".light"} and "ipynb" not in warned
    case.assert_matches(rlexport.load(artifact, policy=".light"), "signal")


def test_a_folders_name_need_not_be_utf8(tmp_path):
    folder = saved_in_turn(tmp_path / os.fsdecode(b"mod\xe8le"), Case(CARTPOLE).checkpoint)
    assert convert(folder, tmp_path / "model")[0].spec["source"]["checkpoint"] == "mod\ufffdle"


@pytest.fixture
def newest(tmp_path):
    """The last checkpoint in a copy of a trial, without its experiment."""
    trial = saved_in_turn(tmp_path / "trial", Case("2.61.0-ppo-torch-grid-search").checkpoint.parent)
    return max(trial.glob("checkpoint_*"))


def test_a_renamed_checkpoint_is_named(newest, tmp_path):
    first = min(newest.parent.glob("checkpoint_*"))
    shutil.copytree(first, newest.with_name("checkpoint_000009_final"))
    assert "'checkpoint_000009_final' don't tell" in convert(newest.parent, tmp_path / "model")[1]


@pytest.mark.parametrize("best", [None, "episode_return_mean"])
def test_a_last_checkpoint_that_cannot_be_read_is_named(newest, best, tmp_path):
    for file in newest.rglob("module_state.pkl"):
        file.write_text("version https://git-lfs.github.com/spec/v1\n")
    warned = convert(newest.parent, tmp_path / "model", best=best)[1]
    assert f"damaged: '{newest.name}'" in warned and "Git LFS" in warned
