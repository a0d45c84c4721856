import os
import pickle
import shutil
import subprocess
import sys

import gymnasium
import pytest

import rlexport
from rlexport.cli.flags import read_settings
from tests.cases import CARTPOLE, Case, run_cli
from tests.exporter.editing import edited

BARE = Case("1.4.1-ppo-torch-bare")


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def test_the_id_depends_on_the_checkpoint_alone(cartpole, tmp_path):
    moved = shutil.copytree(Case(CARTPOLE).checkpoint, tmp_path / "elsewhere")
    before = contents(moved)
    run_cli("convert", moved, "-o", tmp_path / "model", env={**os.environ, "PYTHONHASHSEED": "7"}, check=True)
    assert rlexport.Artifact(tmp_path / "model").id == cartpole.id
    assert contents(moved) == before


def test_no_training_package_is_imported(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "gym", "gymnasium", "torch", "tensorflow", "cloudpickle"]))
import rlexport
print(rlexport.convert(*sys.argv[1:]).spec["source"]["ignored"]["actor handle"])
"""
    checkpoint = Case("2.3.1-dqn-torch-offline-actor-handle").checkpoint
    assert (
        subprocess.check_output([sys.executable, "-c", script, checkpoint, tmp_path / "model"], text=True)
        == "1\n"
    )


class CreatesFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.close, (CreatesFile.Opens(self.path),)

    class Opens(str):
        def __reduce__(self):
            return os.open, (str(self), os.O_CREAT)


def test_a_pickle_that_would_create_a_file_creates_none(tmp_path):
    witness = tmp_path / "witness"
    checkpoint = edited(tmp_path, env_config={"hook": CreatesFile(witness)})
    assert run_cli("convert", checkpoint, "-o", tmp_path / "model").returncode == 0
    assert run_cli("inspect", checkpoint).returncode == 0
    assert not witness.exists()
    pickle.loads((checkpoint / "policy_state.pkl").read_bytes())
    assert witness.exists()


def test_config_values_stay_out_of_the_artifact(tmp_path):
    checkpoint = edited(tmp_path, env="https://ann:hunter2@example.org/sim", env_config={"token": "hunter2"})
    artifact = rlexport.convert(checkpoint, tmp_path / "model")
    assert not any(data and b"hunter2" in data for data in contents(artifact.path).values())


@pytest.mark.parametrize("output", [".", "model", ".."])
def test_the_output_stays_clear_of_the_checkpoint(tmp_path, output):
    checkpoint = edited(tmp_path)
    with pytest.raises(rlexport.Error, match="never changed"):
        rlexport.convert(checkpoint, checkpoint / output, overwrite=True)


def test_without_an_output_it_is_named_after_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert rlexport.convert(Case(CARTPOLE).checkpoint).path == tmp_path / "ppo-cartpole-v1"
    monkeypatch.chdir(edited(tmp_path / "run", env="Maze-v0"))
    assert rlexport.convert(".").path == tmp_path / "run" / "ppo-maze-v0"


def test_assumptions_warn_stay_in_the_spec_and_can_be_settled(tmp_path):
    spaces = BARE.facts["spaces"]
    with pytest.warns(UserWarning, match="model.fcnet_activation=tanh"):
        artifact = rlexport.convert(BARE.checkpoint, tmp_path / "assumed", spaces=spaces)
    settles = [item["settle"] for item in artifact.spec["policies"]["default_policy"]["assumptions"]]
    with pytest.raises(rlexport.Error) as caught:
        rlexport.convert(BARE.checkpoint, tmp_path / "strict", spaces=spaces, strict=True)
    assert caught.value.code == "strict"
    assert all(settle in str(caught.value) for settle in settles)
    settings = read_settings([settle.removeprefix("--set ") for settle in settles])
    settled = rlexport.convert(
        BARE.checkpoint, tmp_path / "settled", spaces=spaces, settings=settings, strict=True
    )
    assert settled.id == artifact.id


def test_a_setting_changes_the_network(converted, tmp_path):
    relu = BARE.convert(tmp_path / "relu", settings={"model": {"fcnet_activation": "relu"}})
    assert relu.spec["policies"]["default_policy"]["layers"][0]["activation"] == "relu"
    with pytest.raises(AssertionError):
        BARE.assert_matches(rlexport.load(relu))


@pytest.mark.parametrize("key", ["model.fcnet_activaton", "fcnet_activation", "modell.fcnet_activation"])
def test_a_misspelt_setting_is_not_ignored(tmp_path, key):
    with pytest.raises(rlexport.Error, match=r"Did you mean model\.fcnet_activation"):
        BARE.convert(tmp_path / "model", settings={key: "relu"})


def test_the_best_checkpoint_under_population_based_training(tmp_path):
    case = Case("1.4.1-dqn-tf-pbt")
    artifact = rlexport.convert(
        case.folder / case.facts["experiment"], tmp_path / "model", best=case.facts["best_by"]
    )
    case.assert_matches(rlexport.load(artifact))


@pytest.mark.parametrize("kind", ["id", "environment", "spaces", "pair"])
def test_spaces_from_gymnasium(tmp_path, kind):
    case, env = Case("0.7.3-dqn-tf-dueling"), gymnasium.make("CartPole-v1")
    pair = env.observation_space, env.action_space
    options = {
        "id": {"spaces": None, "env": "CartPole-v0"},
        "environment": {"spaces": None, "env": env},
        "spaces": {"spaces": {"observation": pair[0], "action": pair[1]}},
        "pair": {"spaces": {"default_policy": pair}},
    }
    case.assert_matches(rlexport.load(case.convert(tmp_path / "model", **options[kind])))
