"""The first error is complete, and everything that it offers works."""

import pickle
import re
import shlex

import numpy as np
import pytest
import safetensors.numpy

import rlexport
from rlexport.cli.flags import read_pairs, read_settings
from rlexport.exporter.options import ConvertOptions
from rlexport.exporter.weights_only import write_weights
from tests.cases import CARTPOLE, Case, all_cases, run_cli
from tests.untidy import UNTIDY, assert_acts_as_recorded, convert, refusal, saved_in_turn

BOX, THREE = {"type": "Box", "shape": [4]}, {"type": "Discrete", "n": 3}
NESTED = {
    "observation": {"type": "Dict", "spaces": {"obs": {"type": "Box", "shape": [5], "low": -1, "high": 1}}},
    "action": {
        "type": "Tuple",
        "spaces": [{"type": "Box", "shape": [2], "low": -1, "high": 1}, {"type": "Discrete", "n": 2}],
    },
}


def options_in(text):
    """The keywords of `convert` for each complete --set, --agent and --policy that a text prints."""
    found = {"--set": [], "--agent": [], "--policy": []}
    for flag, word in re.findall(r"(--set|--agent|--policy) ('[^']*'|\S+)", text):
        if not re.search("VALUE|STRIDE|AGENT=|=N\\b|X.Y.Z", word):
            found[flag].append(shlex.split(word.rstrip(".,"))[0])
    agents = read_pairs("--agent", found["--agent"])
    return {"settings": read_settings(found["--set"]), "agents": agents, "policies": found["--policy"]}


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if not case.is_traced], ids=lambda case: case.name
)
def test_following_the_advice_for_a_fixture_works(case, tmp_path):
    """The user knows the case's spaces and settings, and gives each only if it is asked for."""
    options, output = {}, tmp_path / "model"
    try:
        artifact, _ = convert(case.checkpoint, output)
    except rlexport.Error as first:
        message = str(first)
        if "--weights-only" in message:
            write_weights(str(case.checkpoint), tmp_path / "w", ConvertOptions())
        options = options_in(message)
        if "--spaces" in message:
            assert not case.facts.get("spaces_in_checkpoint", True) or first.code != "needs-spaces"
            options["spaces"] = case.facts["spaces"]
        if "--set" in message or first.code == "needs-spaces":
            options["settings"] |= case.facts.get("settings", {})
        if "refusal" in case.facts:
            assert case.facts["refusal"] in str(
                refusal(case.checkpoint, output, **{**options, "policies": None})
            )
            return
        artifact, _ = convert(case.checkpoint, output, **options)
    settles = " ".join(
        item["settle"] for policy in artifact.spec["policies"].values() for item in policy["assumptions"]
    )
    if settles:
        settling = options_in(settles.replace("X.Y.Z", case.facts["ray"]))
        settling["settings"] |= options.get("settings", {})
        assert convert(case.checkpoint, output, **{**options, **settling}, strict=True)[0].id == artifact.id


def test_a_missing_policy_is_all_that_is_said(tmp_path):
    folder = saved_in_turn(tmp_path / "run", Case("2.9.3-ppo-torch-nested-actions").checkpoint)
    (folder / "policies").rename(tmp_path / "gone")
    error = refusal(folder, tmp_path / "model")
    assert "whose folder is missing" in error.message and "\n" not in error.message


def test_a_policy_with_no_network_is_left_out_with_a_note(tmp_path):
    checkpoint = UNTIDY / "random-opponent" / "checkpoint"
    artifact, warned = convert(
        checkpoint, tmp_path / "model", strict=True, agents={"x": "main", "o": "random"}
    )
    assert list(artifact.spec["policies"]) == ["main", "main_v1"] and "Left out 'random'" in warned
    assert_acts_as_recorded(rlexport.load(artifact, policy="x"), "random-opponent", "x")
    error = refusal(checkpoint, tmp_path / "model", policies="random")
    assert error.code == "no-weights" and "--" not in error.message
    shown = run_cli("inspect", checkpoint).stdout
    assert "2 alike: main, main_v1" in shown and "Next: " in shown and shown.count("network ") == 1


def test_a_scripted_opponent_needs_no_code(tmp_path):
    error = refusal(UNTIDY / "scripted-opponent" / "checkpoint", tmp_path / "model")
    assert error.code == "needs-code" and "scripted" not in error.message


@pytest.mark.slow
def test_a_custom_model_converts_beside_a_scripted_opponent(tmp_path):
    folder = UNTIDY / "scripted-opponent"
    artifact, _ = convert(folder / "checkpoint", tmp_path / "model", code=f"{folder / 'models.py'}:Brain")
    assert list(artifact.spec["policies"]) == ["learner"]
    assert "your model's code, traced as a whole" in run_cli("inspect", artifact.path).stdout


def test_a_subclass_of_box_is_read_as_a_box(tmp_path):
    artifact, _ = convert(UNTIDY / "box-subclass" / "checkpoint", tmp_path / "model", strict=True)
    assert rlexport.load(artifact).observation_space.shape == (6,)


def test_an_empty_member_is_accepted(tmp_path):
    checkpoint = UNTIDY / "empty-box" / "checkpoint"
    policy = rlexport.load(convert(checkpoint, tmp_path / "model", strict=True)[0])
    position, weights = np.array([0.5, -0.25, 1], np.float32), policy.weights
    hidden = np.tanh(weights["actor.encoder.0.weight"] @ position + weights["actor.encoder.0.bias"])
    expected = weights["actor.head.0.weight"] @ hidden + weights["actor.head.0.bias"]
    for empty in ([], np.zeros(0, np.float32)):
        observation = {"position": position, "unused": empty}
        np.testing.assert_allclose(policy.decide(observation).dist_inputs, expected, atol=1e-6)
        assert policy.act_batch([observation] * 2) == [expected.argmax()] * 2
    assert policy.act(policy.observation_space.sample()) in range(3)
    with pytest.raises(rlexport.Error, match=r"\['unused'\] has the shape \(1,\)"):
        policy.act({"position": position, "unused": [1]})


def test_a_lone_modules_space_suggests_its_filter(tmp_path):
    _, warned = convert(UNTIDY / "lone-module-filter" / "checkpoint", tmp_path / "model")
    assert "what a MeanStdFilter gives" in warned and "whole checkpoint" in warned
    assert (
        "MeanStdFilter" not in convert(Case("2.61.0-ppo-torch-module-only").checkpoint, tmp_path / "model")[1]
    )


def test_arrays_of_numpy_1_16(tmp_path):
    artifact, _ = convert(
        UNTIDY / "numpy-1.16-arrays" / "checkpoint_1", tmp_path / "model", env="CartPole-v1"
    )
    assert rlexport.load(artifact).weights["actor.encoder.0.weight"].shape == (8, 4)


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("spaces-hint", "gives 2. That fits Discrete(2), or a Box of 1", "--code"),
        ("vision-post-layers", "That fits Discrete(3), or a MultiDiscrete, Tuple or Dict", "a Box of"),
        ("foreign-names", "'body.0.weight (8, 4)'", "That fits"),
        ("foreign-names", "--code PATH", "That fits"),
    ],
)
def test_the_request_for_spaces_says_what_the_weights_show(name, said, unsaid, tmp_path):
    message = str(refusal(UNTIDY / name / "checkpoint_000001", tmp_path / "model"))
    assert said in message and unsaid not in message


def test_strides_are_asked_for_with_the_spaces_and_the_rest_is_inferred(tmp_path):
    folder = UNTIDY / "vision-post-layers"
    message = str(refusal(folder / "checkpoint_000001", tmp_path / "model"))
    options = options_in(message.replace("STRIDE", "2", 1).replace("STRIDE", "1", 1))
    artifact, _ = convert(
        folder / "checkpoint_000001", tmp_path / "model", spaces=folder / "spaces.json", **options
    )
    assert rlexport.load(artifact).weights["actor.encoder.dense.0.bias"].shape == (6,)


@pytest.mark.parametrize(("file", "spaces"), [("weights.pkl", NESTED), ("model.pt", None)])
def test_bare_weights_convert(file, spaces, tmp_path):
    path = UNTIDY / "weights-pickle" / file
    artifact, warned = convert(path, tmp_path / "model", spaces=spaces)
    assert_acts_as_recorded(rlexport.load(artifact), "weights-pickle")
    assert "--set observation_filter=NoFilter" in warned
    settled = options_in(warned.replace("X.Y.Z", "2.61.0"))
    assert convert(path, tmp_path / "model", spaces=spaces, **settled, strict=True)[0].id == artifact.id
    assert run_cli("convert", path, "--weights-only", "-o", tmp_path / "w").returncode == 0
    assert len(safetensors.numpy.load_file(tmp_path / "w")) == 8


@pytest.mark.parametrize("by_policy", [False, True])
def test_the_weights_of_an_rl_module_convert(by_policy, tmp_path):
    case = Case(CARTPOLE)
    weights = pickle.loads(next(case.checkpoint.rglob("default_policy/module_state.pkl")).read_bytes())
    (tmp_path / "weights.pkl").write_bytes(
        pickle.dumps({"default_policy": weights} if by_policy else weights)
    )
    artifact, warned = convert(tmp_path / "weights.pkl", tmp_path / "model", env="CartPole-v1")
    assert "model.fcnet_activation" in warned and "no connectors" in warned
    case.assert_matches(rlexport.load(artifact))


def test_weights_that_are_not_rllibs_are_refused_as_such(tmp_path):
    (tmp_path / "net.pkl").write_bytes(pickle.dumps({"fc.weight": np.ones((3, 4))}))
    error = refusal(tmp_path / "net.pkl", tmp_path / "model", spaces={"observation": BOX, "action": THREE})
    assert error.code == "unsupported" and "bare weights" in error.message and "'fc.weight'" in error.message
