"""Settings and types that RLlib records, and then treats otherwise than one would expect."""

import shutil

import rlexport
from tests.cases import Case
from tests.exporter.editing import policy_state, write_policy
from tests.untidy import UNTIDY, assert_acts_as_recorded, convert


def test_the_sampler_ignores_a_policys_own_normalize_actions(tmp_path):
    case = Case("2.1.0-ppo-tf-meanstd")
    checkpoint, state = shutil.copytree(case.checkpoint, tmp_path / "run"), policy_state(case)
    state["policy_spec"]["config"]["normalize_actions"] = False
    shutil.rmtree(checkpoint / "policies")
    write_policy(checkpoint / "policies" / "default_policy", state, "2.1.0")
    case.assert_matches(rlexport.load(rlexport.convert(checkpoint, tmp_path / "model")))


def test_tensorflows_ddpg_takes_an_unknown_activation_for_relu(tmp_path):
    case = Case("1.10.0-td3-tf2-mlp-1")
    settings = {**case.facts.get("settings", {}), "actor_hidden_activation": "linear"}
    case.assert_matches(rlexport.load(case.convert(tmp_path / "model", settings=settings)))


def test_a_filter_rounds_to_float16_as_rllib_does(tmp_path):
    artifact, _ = convert(UNTIDY / "float16-filter" / "checkpoint", tmp_path / "model")
    assert_acts_as_recorded(rlexport.load(artifact), "float16-filter")
