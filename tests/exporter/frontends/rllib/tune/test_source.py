"""Checkpoints in archives and object stores."""

import shutil

import numpy as np
import pytest

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.tune.locate import choose
from rlexport.exporter.frontends.rllib.tune.trials import fetched
from tests.stores import local_s3, needs_s3


def read(source, **choice):
    with fetched(source) as path:
        return read_checkpoint(choose(path, **choice).path).policies["default_policy"]


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archived_experiment(copy_case, tmp_path, form):
    best = copy_case("1.4.1-dqn-tf-pbt")
    archive = shutil.make_archive(tmp_path / "my run", form, best.parents[3])
    np.testing.assert_equal(read(archive, best="episode_reward_mean").weights, read(best).weights)


@pytest.fixture
def s3():
    with local_s3("runs") as server:
        yield server.fs


@needs_s3
def test_s3(s3, copy_case, tmp_path):
    best = copy_case("1.4.1-dqn-tf-pbt")
    experiment, expected = best.parents[2], read(best)
    s3.put(str(experiment), "runs/pbt", recursive=True)
    s3.put(shutil.make_archive(tmp_path / "run", "gztar", experiment), "runs/run.tar.gz")
    file = f"s3://runs/pbt/{best.relative_to(experiment).as_posix()}"
    for policy in (
        read("s3://runs/pbt/", best="episode_reward_mean"),
        read("s3://runs/run.tar.gz", best="episode_reward_mean"),
        read(file),
        read(file.rpartition("/")[0]),
    ):
        np.testing.assert_equal(policy.weights, expected.weights)
        assert policy.config == expected.config
    with pytest.raises(Error, match="'s3://runs/pbt' holds checkpoints of 3 trials"):
        read("s3://runs/pbt")
    for missing in ("s3://runs/typo", "s3://no-such-bucket/run"):
        with pytest.raises(Error, match="There is nothing at"):
            read(missing)
