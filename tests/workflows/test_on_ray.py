import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rlexport
from tests.cases import run_cli
from tests.servers import eventually, serving
from tests.workflows import envs

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run_job(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.workflows.ray_jobs", *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, "RLLIB_TEST_NO_TF_IMPORT": "1"},
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_a_policy_travels_to_tasks_and_datasets(cartpole, tmp_path):
    found, _ = run_job("share_a_policy", shutil.copytree(cartpole, tmp_path / "copy"))
    assert found["here"] == found["task"] == found["dataset"]
    assert set(found["here"]) == {0, 1}
    assert "ended before it was done" in found["crash"]
    assert found["connected"]


def test_ray_gives_the_same_returns_and_its_workers_logs(cartpole):
    config = {"trouble": "talks", "global_noise": True}
    options = [
        "--env-config",
        json.dumps(config),
        "--episodes",
        20,
        "--ray",
        "local",
        "--workers",
        2,
        "--json",
    ]
    done = run_cli(
        "eval",
        cartpole.path,
        "--env",
        "tests.workflows.envs:Troubled",
        *options,
        "--log-level",
        "info",
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    expected = rlexport.evaluate(cartpole, envs.Troubled, env_config=config, episodes=20)
    assert json.loads(done.stdout) == expected.to_dict()
    assert done.stderr.count("INFO simulator: [worker ") == sum(expected.lengths)


def test_population_based_training_is_watched_and_served(tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    experiment, models, board = tmp_path / "results" / "pbt", tmp_path / "models", tmp_path / "board"
    (tmp_path / "a-file").touch()
    models.mkdir()
    served = []
    with serving(models, "--poll", 0.1) as server, ThreadPoolExecutor() as pool:

        def ask():
            served.append(int(server.act(observation=[0.0, 0.1, 0.0, -0.1])["version"]))
            time.sleep(0.01)
            return served[-1]

        with rlexport.watch(
            experiment, models, env="CartPole-v1", tensorboard=board, keep=2, poll=0.2
        ) as watching:
            training = pool.submit(
                run_job, "train", experiment.parent, tmp_path / "by-callback", tmp_path / "a-file"
            )
            eventually(lambda: watching.published or training.done(), timeout=900)
            assert watching.published, training.result()[1]
            eventually(lambda: server.http.get("/readyz").is_success or "ERROR" in server.log())
            assert "ERROR" not in server.log()
            while not training.done():
                ask()
            while_training = set(served)
        eventually(lambda: ask() == len(watching.published))

    outcome, log = training.result()
    assert outcome == {"errors": 0, "trials": 2, "cloned": True}
    assert watching.failures == {}
    assert served == sorted(served)
    assert len(while_training) >= 2
    assert sorted((models / "pbt").iterdir()) == sorted(watching.published[-2:])

    reader = EventMultiplexer().AddRunsFromDirectory(str(board)).Reload()
    curves = {run: [event.value for event in reader.Scalars(run, "return")] for run in reader.Runs()}
    trials = {f"{trial.name}/default_policy" for trial in experiment.glob("PPO_*")}
    assert set(curves) == trials
    assert min(map(len, curves.values())) >= 4
    best = rlexport.evaluate(watching.published[-1], "CartPole-v1").mean_return
    assert max(map(max, curves.values())) == pytest.approx(best)

    assert rlexport.load(tmp_path / "by-callback" / "pbt" / "1").act([0, 0, 0, 0]) in (0, 1)
    assert "can't be written" in log
