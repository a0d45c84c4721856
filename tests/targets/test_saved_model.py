import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from tests.cases import Case, run_cli
from tests.targets.episodes import LSTM, assert_play_like_rllib, first_policy

pytestmark = pytest.mark.slow

KINDS = [
    LSTM,
    "2.1.0-ppo-torch-attention",
    "2.61.0-ppo-torch-old-stack-atari",
    "2.61.0-ppo-torch-mean-std-filter",
    "2.9.3-ppo-tf-complex-obs",
    "2.9.3-ppo-torch-nested-actions",
]


def export(bundle, output):
    from rlexport.targets.saved_model import export_saved_model

    return export_saved_model(bundle, output)[0]


def test_plays_like_rllib_without_rlexport(converted, tmp_path):
    policies = [(Case(name), first_policy(Case(name), converted)) for name in KINDS]
    exports = [(export(bundle, tmp_path / case.name), case, bundle) for case, bundle in policies]
    assert_play_like_rllib("savedmodel", exports)


def test_each_export_is_the_next_version(cartpole, tmp_path):
    export(read_bundle(cartpole.path, None), tmp_path).rename(tmp_path / "0009")
    done = run_cli("export", cartpole.path, "--to", "savedmodel", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0009", "10"]
    assert {"saved_model.pb", "variables", "assets.extra"} <= {
        path.name for path in (tmp_path / "10").iterdir()
    }


@pytest.mark.parametrize("output", [".", "notes.txt"])
def test_other_files_are_left_alone(cartpole, tmp_path, output):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(rlexport.Error, match="holds no numbered SavedModels"):
        export(read_bundle(cartpole.path, None), tmp_path / output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
