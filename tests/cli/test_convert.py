import json

import numpy as np
import pytest
import safetensors.numpy

import rlexport
from tests.cases import CARTPOLE, Case, run_cli
from tests.exporter.editing import edited, policy_state

BARE = Case("1.4.1-ppo-torch-bare")
EXPERIMENT = Case("1.4.1-dqn-tf-pbt").folder / "run"


def test_the_summary_and_the_next_command(tmp_path):
    done = run_cli(
        "convert", Case("2.3.1-dqn-torch-offline-actor-handle").checkpoint, "-o", "my model", cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (0, "")
    for fact in (
        "DQN, torch, Ray 2.3.1",
        "Discrete(2)",
        "relu",
        "1 actor handle\n",
        "rlexport serve 'my model'",
    ):
        assert fact in done.stdout


def test_an_error_is_a_message_and_exit_code_1(tmp_path):
    done = run_cli("convert", BARE.checkpoint, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error (needs-spaces): ")
    assert "Traceback" not in done.stderr


def test_spaces_and_settings(tmp_path):
    (tmp_path / "spaces.json").write_text(json.dumps(BARE.facts["spaces"]))
    command = ["convert", BARE.checkpoint, "--spaces", "spaces.json", "-o", "model", "--overwrite"]
    assert "assumption" in run_cli(*command, cwd=tmp_path).stdout
    assert "error (strict)" in run_cli(*command, "--strict", cwd=tmp_path).stderr
    settings = [
        "algorithm=PPO",
        "model.fcnet_activation = tanh",
        "model.fcnet_hiddens=(32, 24)",
        "normalize_actions=False",
        "clip_actions=true",
    ]
    done = run_cli(
        *command, "--strict", *(word for item in settings for word in ("--set", item)), cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    BARE.assert_matches(rlexport.load(tmp_path / "model"))


def test_all_goes_on_where_it_stopped(tmp_path):
    assert "Converted 12 of 12" in run_cli("convert", EXPERIMENT, "--all", "-o", tmp_path).stdout
    assert sorted(path.parent.name for path in tmp_path.glob("*/*/spec.json")) == sorted("1234" * 3)
    assert "Kept 12" in run_cli("convert", EXPERIMENT, "--all", "-o", tmp_path).stdout


def test_weights_only_works_where_conversion_is_refused(tmp_path):
    checkpoint = edited(tmp_path, model={"custom_model": "mine"})
    assert run_cli("convert", checkpoint, "--weights-only", cwd=tmp_path).returncode == 0
    written = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    np.testing.assert_equal(
        written, {f"default_policy/{name}": array for name, array in policy_state()["weights"].items()}
    )
    (tmp_path / "weights.safetensors").write_text("mine")
    assert (
        "error (exists)"
        in run_cli("convert", checkpoint, "--weights-only", "--overwrite", cwd=tmp_path).stderr
    )


def test_text_from_a_checkpoint_can_not_drive_the_terminal(tmp_path):
    folder = edited(tmp_path).rename(tmp_path / "red\x1b[31m")
    done = run_cli("inspect", folder)
    assert "red\\x1b[31m" in done.stdout
    assert "\x1b" not in done.stdout


def test_inspect_says_the_same_of_a_checkpoint_and_its_artifact(cartpole):
    checkpoint, artifact = (
        json.loads(run_cli("inspect", path, "--json").stdout)
        for path in (Case(CARTPOLE).checkpoint, cartpole.path)
    )
    assert (checkpoint["kind"], artifact["kind"], artifact["id"]) == ("checkpoint", "artifact", cartpole.id)
    assert (checkpoint["source"], checkpoint["policies"]) == (artifact["source"], artifact["policies"])
    assert "256 tanh > 256 tanh > 2" in run_cli("inspect", cartpole.path).stdout


def test_inspect_says_why_a_checkpoint_would_be_refused():
    assert (
        json.loads(run_cli("inspect", BARE.checkpoint, "--json").stdout)["refused"]["default_policy"]["code"]
        == "needs-spaces"
    )


def test_inspect_lists_an_experiment():
    printed = run_cli("inspect", EXPERIMENT).stdout
    assert all(
        text in printed for text in ("12 checkpoints of 3 trials", "26.5455", "--best episode_reward_mean")
    )
    listed = json.loads(run_cli("inspect", EXPERIMENT, "--json").stdout)["checkpoints"]
    assert all(
        (EXPERIMENT / item["path"]).is_file() and "episode_len_mean" in item["metrics"] for item in listed
    )


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (CARTPOLE, ["256 tanh > 256 tanh > 2 outputs", "its own layers: 256 tanh > 256 tanh > 1 output"]),
        ("1.4.1-dqn-tf-pbt", ["16 tanh > 12 tanh > (20 relu > 2 | 20 relu > 1), combined"]),
        (
            "2.9.3-ppo-tf-complex-obs",
            [
                "6x1x1 relu | 32 tanh > 24 tanh | 32 tanh > 24 tanh) > 20 relu",
                "the network's 20 relu > 1 output",
            ],
        ),
    ],
)
def test_the_summary_shows_how_layers_connect(name, lines, converted):
    shown = run_cli("inspect", converted(name).path).stdout
    assert [line for line in lines if line not in shown] == []
