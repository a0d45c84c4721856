import hashlib
import itertools
import os
import re
import shutil

import pytest
import safetensors.numpy

import rlexport
from rlexport.formats.artifact import read_spec
from rlexport.formats.spec import File, encode_spec
from rlexport.workflows.verify.comparison import compare
from tests.cases import CARTPOLE, Case, run_cli
from tests.clusters import local_ray
from tests.untidy import UNTIDY, convert, saved_in_turn


def verify_against(artifact, name, *arguments):
    return run_cli(
        "verify", os.fspath(artifact), "--against", Case(name).checkpoint, "--episodes", 2, *arguments
    )


def test_it_names_every_engine(cartpole):
    done = run_cli("verify", cartpole.path)
    assert done.returncode == 0, done.stderr
    rows = {line.split()[1]: line for line in done.stdout.splitlines() if " cpu " in line}
    assert rows.keys() == {"onnxruntime", "torch", "tensorflow"}
    assert "passed" in rows["onnxruntime"]
    assert all("passed" in row or "not installed" in row for row in rows.values())
    assert "Only --against" in done.stdout


def test_a_changed_file_fails(cartpole, tmp_path):
    file = shutil.copytree(cartpole, tmp_path / "copy") / "default_policy" / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    done = run_cli("verify", tmp_path / "copy")
    assert done.returncode == 1
    assert "weights.safetensors was changed" in done.stderr


def test_probes_that_an_engine_misses_fail(cartpole, tmp_path):
    folder = shutil.copytree(cartpole, tmp_path / "copy")
    probes = safetensors.numpy.load_file(folder / "default_policy" / "probes.safetensors")
    probes["act/dist_inputs"] += 0.1
    data, spec = safetensors.numpy.save(probes), read_spec(folder)
    (folder / "default_policy" / "probes.safetensors").write_bytes(data)
    spec.files["default_policy/probes.safetensors"] = File(len(data), hashlib.sha256(data).hexdigest())
    (folder / "spec.json").write_bytes(encode_spec(spec))
    done = run_cli("verify", folder)
    assert done.returncode == 1
    assert "does not give the answers recorded at conversion" in done.stderr


def test_options_of_against_are_not_ignored(cartpole):
    done = run_cli("verify", cartpole.path, "--python", "python3")
    assert done.returncode == 1
    assert "--against CHECKPOINT, which is missing" in done.stderr


def test_the_comparison_is_never_vacuous(cartpole):
    policy, space = rlexport.load(cartpole), read_spec(cartpole.path).policies["default_policy"].action_space
    obs = [0.0, 0.1, -0.2, 0.3]
    script, answer = {"observations": [obs] * 3, "rewards": [0.0] * 3}, {"action": policy.act(obs)}
    found = compare(policy, space, [script], [[answer] * 3])
    assert (found.equal_actions, found.first_mismatch, found.varies) == (3, None, False)
    unknown = {**answer, "dist_inputs": policy.decide(obs).dist_inputs * float("nan")}
    assert (
        "step 2: dist_inputs" in compare(policy, space, [script], [[answer, unknown, answer]]).first_mismatch
    )
    with pytest.raises(ValueError, match="shorter"):
        compare(policy, space, [script], [[answer]])


@pytest.mark.slow
def test_a_wrong_activation_fails_where_the_right_artifact_passes(cartpole, tmp_path):
    right = verify_against(cartpole, CARTPOLE)
    assert right.returncode == 0, right.stderr
    assert "50/50 (100%)" in right.stdout
    assert "RLlib now unpickles" in right.stderr

    setting = "model.fcnet_activation=relu"
    assert (
        run_cli("convert", Case(CARTPOLE).checkpoint, "-o", tmp_path / "wrong", "--set", setting).returncode
        == 0
    )
    wrong = verify_against(tmp_path / "wrong", CARTPOLE)
    assert wrong.returncode == 1
    assert "'default_policy' does not act as RLlib does" in wrong.stderr
    assert "Passed" not in wrong.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "2.61.0-ppo-torch-actor-handle",
        "2.61.0-ppo-torch-lstm-prev-action-reward",
        "2.61.0-ppo-torch-multi-agent",
        "2.61.0-ppo-torch-old-stack-atari",
    ],
)
def test_rllib_agrees(converted, name):
    done = verify_against(converted(name), name)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("50/50 (100%)") == len(converted(name).spec["policies"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Ray's own.
def test_dqn_of_the_old_stack_where_the_default_replay_buffer_is_the_new_stacks(tmp_path):
    with local_ray(cpus=1):
        from ray.rllib.algorithms.dqn import DQNConfig

        config = DQNConfig().environment("CartPole-v1")
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        # This release can't build a replay buffer for the old stack.
        config.training(
            replay_buffer_config={"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True}
        )
        algorithm = config.build_algo()
        algorithm.save(str(tmp_path / "run"))
        algorithm.stop()
    done = verify(rlexport.convert(tmp_path / "run", tmp_path / "model"), tmp_path / "run")
    assert (done.returncode, "Passed" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_a_custom_model_needs_its_code(converted):
    name = "2.61.0-ppo-torch-action-mask"
    without = verify_against(converted(name), name)
    assert without.returncode == 1
    assert "needs model.MaskedModule" in without.stderr
    done = verify_against(converted(name), name, "--code", Case(name).folder / "model.py")
    assert done.returncode == 0, done.stderr


def verify(artifact, checkpoint, *arguments):
    return run_cli("verify", os.fspath(artifact), "--against", checkpoint, "--episodes", 1, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        (
            "2.61.0-ppo-torch-multi-agent",
            "2.61.0-ppo-torch-mean-std-filter",
            "RLlib restores only ['default_policy']",
        ),
        (
            "2.61.0-ppo-torch-mean-std-filter",
            "2.61.0-ppo-torch-no-local-runner",
            "does not act as RLlib does",
        ),
    ],
    ids=["modules", "weights and connectors"],
)
def test_an_earlier_save_in_the_folder_fails_and_the_last_passes(converted, tmp_path, first, last, words):
    folder = saved_in_turn(tmp_path / "run", Case(first).checkpoint, Case(last).checkpoint)
    stale = verify(converted(first), folder)
    assert (stale.returncode, "Passed" in stale.stdout) == (1, False)
    assert words in stale.stderr
    done = verify(converted(last), folder)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_an_order_of_keys_that_nobody_states_is_no_pass(tmp_path):
    checkpoint, setting = UNTIDY / "mixed-dict-order" / "run", "dict_order.observation.slots"
    artifact, _ = convert(checkpoint, tmp_path / "model")
    unstated = verify(artifact, checkpoint)
    assert (unstated.returncode, "Passed" in unstated.stdout) == (1, False)
    assert f"--set {setting}=sorted or --set {setting}=space" in unstated.stderr
    assert verify(artifact, checkpoint, "--set", f"{setting}=sorted").returncode == 0
    assert "does not act as RLlib does" in verify(artifact, checkpoint, "--set", f"{setting}=space").stderr


@pytest.mark.slow
def test_an_assumption_that_rllib_has_to_share_is_no_pass(tmp_path):
    checkpoint = UNTIDY / "lone-module-filter" / "checkpoint"
    artifact, _ = convert(checkpoint, tmp_path / "model")
    unstated = verify(artifact, checkpoint)
    assert (unstated.returncode, "Passed" in unstated.stdout) == (1, False)
    stated = re.findall(r"say it here too: (--set) (\S+)", unstated.stderr)
    assert verify(artifact, checkpoint, *itertools.chain(*stated)).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random-opponent", "scripted-opponent"])
def test_an_opponent_with_no_network_takes_no_part(name, tmp_path):
    folder, options, arguments = UNTIDY / name, {}, []
    if name == "scripted-opponent":
        code = tmp_path / "registered.py"
        registration = (
            "from ray.rllib.models import ModelCatalog as C; C.register_custom_model('player', Brain)"
        )
        code.write_text(f"{(folder / 'models.py').read_text()}\n{registration}\n")
        options, arguments = {"code": code}, ["--code", code]
    done = verify(
        convert(folder / "checkpoint", tmp_path / "model", **options)[0], folder / "checkpoint", *arguments
    )
    assert done.returncode == 0, done.stderr
    assert "RLlib also restores" in done.stdout


def test_a_network_of_other_sizes_gets_the_setting_that_mends_it(converted):
    from rlexport.formats.artifact import read_spec
    from rlexport.workflows.verify.against import _advice
    from rlexport.workflows.verify.options import VerifyOptions

    spec = read_spec(converted("1.4.1-ppo-torch-bare").path)
    failure = rlexport.Error("code-failed", "size mismatch for _logits._model.0.weight")
    release, sizes = _advice(failure, spec, VerifyOptions())
    assert "Ray 1.4.1 wrote" in release and sizes.endswith("--set 'model.fcnet_hiddens=[32,24]'")


@pytest.mark.slow
def test_functions_from_another_python_are_named_as_the_cause(converted):
    name = "2.9.3-ppo-torch-actor-handle"  # From Python 3.8.
    done = verify_against(converted(name), name)
    assert done.returncode == 1
    assert "functions from another Python" in done.stderr and "Traceback" not in done.stderr
