"""What can't be matched is refused, with its cause."""

import json
import re
import shutil

import numpy as np
import pytest

import rlexport
from tests.cases import Case, all_cases
from tests.exporter.editing import edited, policy_state, write_policy


def refusal(checkpoint, tmp_path, **options):
    with pytest.raises(rlexport.Error) as caught:
        rlexport.convert(checkpoint, tmp_path / "model", **options)
    return caught.value


def add_connector(state):
    state["connector_configs"]["agent"][1].append(("MyScaler", {}))


@pytest.mark.parametrize(
    ("edits", "code", "cause"),
    [
        ({"model": {"custom_model": "renamed_mlp"}}, "needs-code", "renamed_mlp"),
        ({"model": {"custom_action_dist": "beta"}}, "needs-code", "beta"),
        ({"model": {"fcnet_activation": "sine"}}, "unsupported", "'sine'"),
        ({"model": {"fcnet_hiddens": [7]}}, "mismatch", "_hidden_layers.0"),
        ({"model": {"fcnet_hiddens": "wide"}}, "needs-settings", "model.fcnet_hiddens"),
        ({"exploration_config": {"type": "my.Noise"}}, "unsupported", "my.Noise"),
        ({"observation_fn": "<function share>"}, "unsupported", "observation_fn"),
        ({"change": add_connector}, "unsupported", "MyScaler"),
        (
            {"change": lambda state: state["policy_spec"].update(policy_class="QMixTorchPolicy")},
            "unsupported",
            "QMIX",
        ),
        ({"change": lambda state: state["weights"].update(gain=np.ones(1, "f"))}, "unsupported", "'gain'"),
        (
            {"change": lambda state: state["weights"].pop("_logits._model.0.bias")},
            "mismatch",
            "_logits._model.0.bias",
        ),
        ({"change": lambda state: state.update(weights=None)}, "no-weights", "weights"),
    ],
)
def test_the_cause_is_named(tmp_path, edits, code, cause):
    error = refusal(edited(tmp_path, **edits), tmp_path)
    assert (error.code, cause in str(error)) == (code, True), error


def test_everything_is_named_at_once(tmp_path):
    error = refusal(edited(tmp_path, add_connector, model={"custom_model": "mine"}), tmp_path)
    assert all(word in str(error) for word in ("'mine'", "--code", "MyScaler"))


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "code" in case.facts], ids=lambda case: case.name
)
def test_a_custom_model_needs_its_code(case, tmp_path):
    assert refusal(case.checkpoint, tmp_path).code == "needs-code"


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "refusal" in case.facts], ids=lambda case: case.name
)
def test_what_rllib_itself_gets_wrong(case, tmp_path):
    with pytest.raises(rlexport.Error, match=case.facts["refusal"]):
        case.convert(tmp_path / "model")


def test_missing_spaces_come_with_the_sizes_and_a_form(tmp_path):
    case = Case("1.4.1-ppo-torch-bare")
    error = refusal(case.checkpoint, tmp_path)
    assert (error.code, "takes 5 numbers and gives 4" in str(error)) == ("needs-spaces", True)
    form = re.search(r"^  (\{.*\})$", str(error), re.MULTILINE)[1]
    filled = json.loads(form)
    filled["default_policy"]["action"] = case.facts["spaces"]["default_policy"]["action"]
    case.assert_matches(rlexport.load(case.convert(tmp_path / "model", spaces=filled)))


def test_given_spaces_must_not_contradict_recorded_ones(tmp_path):
    assert (
        refusal(Case("2.9.3-ppo-torch-nested-actions").checkpoint, tmp_path, env="CartPole-v1").code
        == "mismatch"
    )


def test_a_policy_folder_without_its_filter(tmp_path):
    folder = shutil.copytree(
        Case("2.1.0-ppo-tf-meanstd").checkpoint / "policies" / "default_policy", tmp_path / "alone"
    )
    assert "MeanStdFilter" in str(refusal(folder, tmp_path))


def test_the_policies_that_would_convert_are_named(tmp_path):
    case = Case("2.3.1-ppo-torch-multi-agent")
    checkpoint = shutil.copytree(case.checkpoint, tmp_path / "team")
    shutil.rmtree(checkpoint / "policies" / "signal")
    state = policy_state(case, "signal")
    state["policy_spec"]["config"]["model"]["custom_model"] = "mine"
    write_policy(checkpoint / "policies" / "signal", state, "2.3.1")
    assert "The others convert: --policy driver" in str(refusal(checkpoint, tmp_path))
    case.assert_matches(
        rlexport.load(rlexport.convert(checkpoint, tmp_path / "model", policies="driver")), "driver"
    )
    assert "'driver', 'signal'" in str(refusal(checkpoint, tmp_path, policies=["pilot"]))


def test_a_policy_folder_without_its_own_kind_of_filter(tmp_path):
    checkpoint = edited(tmp_path, lambda state: state.pop("connector_configs"), observation_filter="<lambda>")
    assert "observation_filter '<lambda>'" in str(refusal(checkpoint, tmp_path))


@pytest.mark.parametrize(
    "options", [{"policies": 1.5}, {"settings": {"ray_version": 1.10}}, {"agents": ["a"]}]
)
def test_an_argument_of_the_wrong_kind(tmp_path, options):
    assert refusal(edited(tmp_path), tmp_path, **options).code == "bad-argument"
