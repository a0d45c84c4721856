import json
import logging
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import rlexport
from rlexport.workflows.watch import experiment
from rlexport.workflows.watch.options import WatchOptions
from rlexport.workflows.watch.watcher import open_watcher
from tests.cases import CARTPOLE, Case, run_cli
from tests.servers import eventually
from tests.workflows import envs

GRID, PBT = Case("2.61.0-ppo-torch-grid-search"), Case("1.4.1-dqn-tf-pbt")
STRONG = Case(CARTPOLE).checkpoint
WEAK = sorted(GRID.folder.glob("run/*_00000_*/checkpoint_*"))
PLAY = {"env": "CartPole-v1", "episodes": 2}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


def save(checkpoint, run, number):
    target = run / "trial" / f"checkpoint_{number:06}"
    return shutil.copytree(checkpoint, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


def watch_once(run, models, **options):
    with rlexport.watch(run, models, **options) as watching:
        pass
    return watching


def versions(model):
    return {path.name: rlexport.Artifact(path).id for path in model.iterdir() if path.is_dir()}


def points(folder):
    """(run, tag, step, value) for every scalar."""
    found = []
    for file in sorted(folder.rglob("*tfevents*")):
        data = file.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            name = file.parent.relative_to(folder).as_posix()
            found += [(name, value.tag, event.step, value.simple_value) for value in event.summary.value]
    return found


def test_a_live_run_with_half_written_overwritten_and_deleted_checkpoints(run, models, cartpole, caplog):
    caplog.set_level(logging.INFO)
    with rlexport.watch(run, models, poll=0.02, **PLAY) as watching:
        first = save(WEAK[0], run, 0)
        eventually(lambda: len(watching.published) == 1)
        half = shutil.copytree(STRONG, run / ".upload")
        for file in half.rglob("module_state.pkl"):
            file.write_bytes(file.read_bytes()[:1000])
        half = half.rename(run / "trial" / "checkpoint_000001")
        shutil.copytree(first, run / "other" / "checkpoint_000000")
        eventually(lambda: "other/checkpoint_000000" in caplog.text)
        assert "checkpoint_000001" not in caplog.text
        shutil.rmtree(half)
        save(STRONG, run, 0)
        eventually(lambda: len(watching.published) == 2)
        save(WEAK[1], run, 2)
    assert watching.published == [models / "run" / "1", models / "run" / "2"]
    assert versions(models / "run")["2"] == cartpole.id
    assert "the same as version 1" in caplog.text
    assert "no better than version 2 with 500" in caplog.text


def delete_half(checkpoint):
    for file in list(checkpoint.rglob("module_state.pkl")):
        file.unlink()


@pytest.mark.parametrize(
    "deletions",
    [[shutil.rmtree], [None, shutil.rmtree], [None, delete_half, None, None, shutil.rmtree]],
    ids=["unseen", "published", "slowly"],
)
def test_a_checkpoint_that_tune_deletes_just_after_a_look_is_no_failure(
    deletions, run, models, cartpole, monkeypatch, caplog
):
    old, _ = save(WEAK[0], run, 0), save(STRONG, run, 1)
    list_checkpoints, remaining, finish = experiment.list_checkpoints, list(deletions), threading.Event()

    def list_and_delete(folder):
        found = list_checkpoints(folder)
        if not remaining:
            finish.set()
        elif delete := remaining.pop(0):
            delete(old)
        return found

    monkeypatch.setattr(experiment, "list_checkpoints", list_and_delete)
    with open_watcher(WatchOptions(experiment=run, output=models, promote="all", poll=0.01)) as watcher:
        watcher.run(finish)
    assert (watcher.failures, caplog.text) == ({}, "")
    assert max(versions(models / "run").items())[1] == cartpole.id


def test_a_checkpoint_overwritten_with_fewer_files_just_before_the_end_is_published(
    run, models, cartpole, monkeypatch
):
    checkpoint = save(WEAK[0], run, 0)
    for number in range(50):
        (checkpoint / f"notes-{number}.txt").write_text("")
    finish = threading.Event()

    def overwrite_and_finish(_):
        shutil.rmtree(checkpoint)
        save(STRONG, run, 0)
        finish.set()

    monkeypatch.setattr(finish, "wait", overwrite_and_finish)
    with open_watcher(WatchOptions(experiment=run, output=models, promote="all", poll=60)) as watcher:
        watcher.run(finish)
    assert versions(models / "run")["2"] == cartpole.id


def test_a_restart_or_a_copy_redoes_nothing(run, models, tmp_path):
    config = {"file": str(tmp_path / "played"), "length": 3}
    options = {"env": envs.Counted, "env_config": config, "episodes": 2, "tensorboard": tmp_path / "board"}
    save(WEAK[0], run, 0), save(STRONG, run, 1)
    assert len(watch_once(run, models, promote="all", keep=1, **options).published) == 2
    plotted = points(tmp_path / "board")
    assert {(name, tag, value) for name, tag, _, value in plotted} >= {
        ("trial/default_policy", "length", 3),
        ("trial/default_policy", "info/steps", 2),
        ("trial/default_policy", "info/steps/last", 3),
    }
    save(WEAK[0], run, 0)
    assert watch_once(run, models, promote="all", keep=1, **options).published == []
    assert (tmp_path / "played").read_text().split() == ["0", "1", "0", "1"]
    assert points(tmp_path / "board") == plotted
    assert list(versions(models / "run")) == ["2"]


def test_it_removes_only_what_it_wrote(run, models, cartpole):
    model = models / "run"
    shutil.copytree(cartpole, model / "v07")
    for number, checkpoint in enumerate(WEAK):
        save(checkpoint, run, number)
    watch_once(run, models, promote="all")
    (model / "8" / "notes.txt").write_text("mine")
    (model / "pin").write_text("9\r\n", encoding="utf-16")
    save(STRONG, run, 3)
    watch_once(run, models, promote="all", keep=1)
    assert sorted(versions(model)) == ["11", "8", "9", "v07"]


@pytest.mark.slow
def test_a_version_by_someone_else_must_be_beaten(run, models, cartpole):
    shutil.copytree(cartpole, models / "run" / "1")
    save(WEAK[0], run, 0)
    assert watch_once(run, models, **PLAY).published == []
    assert watch_once(run, models, metric="length", mode="min", **PLAY).published == [models / "run" / "2"]


@pytest.mark.parametrize("case", [GRID, PBT], ids=lambda case: case.name)
@pytest.mark.slow
def test_without_an_environment_tunes_metric_decides(case, models, tmp_path, converted):
    options = ["-o", models, "--name", "best", "--keep", 1, "--tensorboard", tmp_path / "board", "--once"]
    done = run_cli("watch", case.folder / case.facts["experiment"], *options)
    assert done.returncode == 0, done.stderr
    assert list(versions(models / "best").values()) == [converted(case.name).id]
    assert {tag for _, tag, _, _ in points(tmp_path / "board")} == {f"tune/{case.facts['best_by']}"}


def test_each_policy_gets_a_run_and_one_decides(run, models, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    save(Case("2.61.0-ppo-torch-multi-agent").checkpoint, run, 0)
    watch_once(
        run, models, env=envs.Crossing, policy="signal", metric="info/pay", tensorboard=tmp_path / "board"
    )
    returns = {name: value for name, tag, _, value in points(tmp_path / "board") if tag == "return"}
    assert returns == {"trial": 40, "trial/driver": 10, "trial/signal": 20}
    assert "info/pay 10, published as" in caplog.text


@pytest.mark.slow
def test_the_environment_gives_the_spaces_that_a_checkpoint_lacks(models, converted):
    case = Case("1.4.1-ppo-torch-bare")
    policy = rlexport.load(converted(case.name))
    config = {"size": policy.observation_space.shape[0], "actions": policy.action_space}
    watching = watch_once(case.checkpoint.parent, models, env=envs.Walk, env_config=config, name="old")
    assert (watching.failures, watching.published) == ({}, [models / "old" / "1"])


@pytest.mark.slow
def test_a_failing_checkpoint_stops_no_other(run, models):
    save(Case("2.61.0-sac-torch-pendulum").checkpoint, run, 0), save(STRONG, run, 1)
    done = run_cli("watch", run, "-o", models, "--env", "CartPole-v1", "--episodes", 1, "--once")
    assert done.returncode == 1
    assert "trial/checkpoint_000000: The environment does not fit" in done.stderr
    assert list(versions(models / "run")) == ["1"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"env": "CartPol-v1"}, "Did you mean"),
        ({"keep": 0}, "keep must be"),
        ({"promote": "some"}, "'best' or 'all'"),
        ({"name": "../out"}, "can't be a folder's"),
        ({"episodes": 3}, "give --env"),
        ({"tensorboard": "s3://bucket/board"}, "local or mounted"),
    ],
)
def test_wrong_options_are_told_at_the_start(run, models, options, expected):
    with pytest.raises(rlexport.Error, match=expected):
        rlexport.watch(run, models, **options)


@pytest.mark.skipif(sys.platform == "win32", reason="Needs SIGTERM.")
@pytest.mark.slow
def test_one_watcher_at_a_time_and_a_kill_frees_the_folder(run, models):
    command = [
        sys.executable,
        "-m",
        "rlexport",
        "watch",
        run,
        "-o",
        models,
        "--promote",
        "all",
        "--poll",
        "0.05",
    ]
    for number, (checkpoint, ending, status) in enumerate(
        [(WEAK[0], signal.SIGKILL, -9), (STRONG, signal.SIGTERM, 0)]
    ):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                save(checkpoint, run, number)
                eventually(Path(models, "run", str(number + 1)).exists, timeout=120)
                if not number:
                    with pytest.raises(rlexport.Error, match="Another watcher"):
                        rlexport.watch(run, models)
            finally:
                process.send_signal(ending)
        assert process.returncode == status
    assert len(set(versions(models / "run").values())) == 2
    assert (
        json.loads((models / "run" / "2" / "spec.json").read_text())["source"]["checkpoint"]
        == "checkpoint_000001"
    )
