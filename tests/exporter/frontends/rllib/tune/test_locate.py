"""Choosing a checkpoint in real Tune experiments."""

import json
import random
import shutil

import pytest

import rlexport
from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.tune.locate import choose, list_checkpoints, locate

RETURN = "env_runners/episode_return_mean"


@pytest.fixture
def pbt_best(copy_case):
    return copy_case("1.4.1-dqn-tf-pbt")


@pytest.fixture
def grid_best(copy_case):
    return copy_case("2.61.0-ppo-torch-grid-search")


def scores(path, metric=RETURN):
    return [(found.iteration, round(found.metrics[metric], 2)) for found in list_checkpoints(path)]


def test_a_trial_gives_its_latest(pbt_best, grid_best):
    assert locate(pbt_best.parents[1]).name == "checkpoint-4"
    assert locate(grid_best.parent).name == "checkpoint_000002"


def test_a_checkpoint_gives_itself(pbt_best, grid_best):
    for path in (pbt_best, pbt_best.parent, pbt_best.with_name("checkpoint-1.tune_metadata")):
        assert locate(path) == pbt_best
    assert locate(grid_best / "rllib_checkpoint.json") == grid_best


def test_numbers_are_not_sorted_as_text(copy_case):
    file = copy_case("0.7.3-dqn-tf-dueling")
    later = shutil.copytree(file.parent, file.parents[1] / "checkpoint_10")
    assert locate(file.parents[1]).parent == later


def test_several_trials_need_a_metric(grid_best):
    with pytest.raises(Error, match=f"3 trials.*lr=0.0200.*--best {RETURN}"):
        locate(grid_best.parents[1])


@pytest.mark.parametrize("metric", [RETURN, "env_runners.episode_return_mean", "episode_return_mean"])
def test_the_best_of_all_trials(grid_best, metric):
    assert choose(grid_best.parents[2], best=metric).path == grid_best


def test_mode_min(pbt_best):
    worst = choose(pbt_best.parents[2], best="episode_reward_mean", mode="min").path
    assert ("_00000_0_" in worst.parents[1].name, worst.name) == (True, "checkpoint-2")


def test_a_wrong_metric_or_mode_is_told_what_would_do(grid_best):
    with pytest.raises(Error, match=f"'episode_reward_mean'. Try '{RETURN}'"):
        choose(grid_best.parent, best="episode_reward_mean")
    with pytest.raises(Error, match="'max' or 'min'"):
        rlexport.convert(grid_best.parent, best=RETURN, mode="most")


def test_a_cloned_checkpoint_has_its_donors_score(pbt_best):
    experiment = pbt_best.parents[2]
    assert choose(experiment, best="episode_reward_mean").path == pbt_best
    (clone,) = experiment.glob("*_00002_2_*")
    assert scores(clone, "episode_reward_mean") == [(1, 26.55), (2, 23.25), (3, 22.15), (4, 22.0)]


def test_a_clone_without_its_metadata_has_no_score(pbt_best):
    (clone,) = pbt_best.parents[2].glob("*_00002_2_*")
    (clone / "checkpoint_000001" / "checkpoint-1.tune_metadata").unlink()
    assert list_checkpoints(clone)[0].metrics == {}


@pytest.mark.parametrize("lost", ["experiment_state-*.json", "*/result.json"])
def test_either_of_tunes_records_gives_the_scores(grid_best, lost):
    for file in grid_best.parents[1].glob(lost):
        file.unlink()
    assert scores(grid_best.parent) == [(1, 16.0), (2, 26.86), (3, 25.62)]


def test_a_repeated_iteration_is_not_credited_to_other_weights(grid_best):
    next(grid_best.parents[1].glob("experiment_state-*.json")).unlink()
    results = grid_best.parent / "result.json"
    with results.open("a") as file:
        print(json.dumps({"training_iteration": 2, "env_runners": {"episode_return_mean": 500}}), file=file)
    assert [RETURN in found.metrics for found in list_checkpoints(grid_best.parent)] == [True, False, True]
    shutil.copytree(grid_best, grid_best.with_name("checkpoint_000003"))
    assert scores(grid_best.parent) == [(1, 16.0), (2, 26.86), (3, 25.62), (2, 500)]


def test_a_run_that_is_being_written(grid_best):
    trial, newest = grid_best.parent, grid_best.with_name("checkpoint_000003")
    next(trial.parent.glob("experiment_state-*.json")).write_text('{"trial_data": [')
    with (trial / "result.json").open("a") as file:
        file.write('{"training_iteration": 4, "env_ru')
    shutil.copytree(grid_best, trial / "checkpoint_tmp1a2b3c")
    shutil.copytree(grid_best, newest)
    for part in ("algorithm_state.pkl", "learner_group/learner/rl_module/default_policy/module_state.pkl"):
        whole = (newest / part).read_bytes()
        (newest / part).unlink()
        assert (locate(trial).name, len(list_checkpoints(trial))) == ("checkpoint_000002", 3)
        (newest / part).write_bytes(whole[:100])
        assert (locate(trial).name, len(list_checkpoints(trial))) == ("checkpoint_000002", 3)
        (newest / part).write_bytes(whole)
    assert (locate(trial), len(list_checkpoints(trial))) == (newest, 4)


@pytest.mark.parametrize("name", ["2.40.0-ppo-torch-mean-std-filter", "2.3.1-ppo-torch-multi-agent"])
@pytest.mark.parametrize("seed", range(2))
def test_a_checkpoint_is_listed_only_once_all_that_it_needs_has_arrived(copy_case, tmp_path, name, seed):
    source, target = copy_case(name), tmp_path / "trial" / "checkpoint_000001"
    shutil.copytree(source, target.with_name("checkpoint_000000"))
    (target.parent / "result.json").touch()
    files = sorted(file for file in source.rglob("*") if file.is_file())
    random.Random(seed).shuffle(files)
    whole = repr(read_checkpoint(source).policies)
    for file in files:
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / file.relative_to(source))
        first, *rest = list_checkpoints(target.parent)
        assert first.path.name == "checkpoint_000000"
        assert all(repr(read_checkpoint(found.path).policies) == whole for found in rest)
    assert [found.path for found in rest] == [target]


def test_a_finished_checkpoint_that_was_damaged_is_not_passed_over(pbt_best):
    latest = locate(pbt_best.parents[1])
    latest.write_bytes(latest.read_bytes()[:100])
    assert locate(pbt_best.parents[1]) == latest


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint-best", "my agent.pkl", "checkpoint-2"])
def test_a_renamed_file_in_a_repository(copy_case, tmp_path, name):
    (root := tmp_path / "repository").mkdir()
    for other in ("train.py", "README.md", "LICENSE", "checkpoint_utils.py"):
        (root / other).write_text("text")
    file = shutil.copy(copy_case("1.4.1-ppo-torch-bare"), root / name)
    assert locate(root) == file


def test_unrelated_checkpoints_side_by_side_are_not_guessed_between(copy_case, tmp_path):
    module = copy_case("2.61.0-ppo-torch-module-only")
    for name in ("seed_1", "seed_2"):
        shutil.copytree(module, tmp_path / "models" / name)
    with pytest.raises(Error, match="'seed_1', 'seed_2'"):
        locate(tmp_path / "models")


def test_links_are_followed_once(grid_best):
    trial = grid_best.parent
    (trial / "a_latest").symlink_to(trial / "checkpoint_000002")
    (trial / "loop").symlink_to(trial)
    assert [found.path.name[-1] for found in list_checkpoints(trial)] == ["0", "1", "2"]
