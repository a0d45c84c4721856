"""Each value of each rule in versions.py is put to use on a checkpoint of a release that has it."""

from contextlib import nullcontext
from unittest import mock

import pytest

import rlexport
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.frontend import checkpoint_ir
from rlexport.exporter.frontends.rllib.settings import Settings
from rlexport.exporter.frontends.rllib.tune.locate import locate
from rlexport.exporter.frontends.rllib.versions import RULES, parse_version
from rlexport.exporter.options import ConvertOptions, flatten_settings
from tests.cases import Case, all_cases

pytestmark = pytest.mark.filterwarnings("ignore:The settings")
EVERY = {(name, since) for name, values in RULES.items() for since in values}
# Only a custom model can depend on the mode, and it takes torch and Ray to trace one.
TRACED = {(name, since) for name, since in EVERY if name.endswith("_acts_in_eval_mode")}
# For each rule, a fixture that converts otherwise with another of its values.
PROOFS = {
    "one_hot_multi_discrete": "1.13.0-ppo-tf2-dict-obs",
    "one_hot_respects_start": "2.1.0-ppo-torch-offset-1",
    "ram_subtraction_wraps": "1.2.0-ppo-torch-ram-1",
    "flat_observation_dtype": "1.2.0-ppo-torch-distant-1",
    "no_preference_disables_preprocessor": "1.7.0-ppo-torch-bytes-1",
    "atari_leaves_frames_to_model": "1.2.0-ppo-torch-atari",
    "atari_skips_by_name": "1.2.0-ppo-torch-atari",
    "filter_epsilon": "1.10.0-td3-tf2-mlp-1",
    "filter_keeps_dtype": "1.10.0-ppo-torch-integers-1",
    "filter_variance_dtype": "2.40.0-ppo-torch-mean-std-filter",
    "can_stop_exploring": "0.7.3-ppo-tf-meanstd",
    "normalizer": "0.8.4-td3-tf-mlp-2",
    "sorts_dict_spaces": "0.8.7-a3c-tf-mlp-1",
    "integer_box_is_categorical": "1.10.0-ppo-torch-integers-1",
    "unsquash_skips_unbounded": "1.10.0-ppo-torch-unbounded-1",
    "unsquash_shifts_integers": "1.10.0-ppo-torch-integers-1",
    "keras_models": "0.8.4-ppo-tf-logstd-1",
    "keras_lstm": "0.8.4-ppo-tf-lstm-1",
    "free_log_std_in_model_v2": "0.8.7-appo-tf-mlp-1",
    "torch_has_separate_value_layers": "0.8.5-es-torch-unshared-2",
    "torch_vision_has_activation": "0.8.4-a2c-torch-convolved-1",
    "torch_vision_has_no_final_linear": "0.8.7-ppo-torch-convolved-1",
    "torch_vision_value_activation": "1.2.0-ppo-torch-strided-1",
    "torch_swish_learns_slope": "2.6.3-es-torch-swish-1",
    "attention_sees_features": "1.2.0-ppo-tf-attention-3",
    "connectors_keep_attention_memory": "2.1.0-ppo-torch-attention-connectors",
    "post_fcnet": "1.2.0-ppo-torch-shallow-1",
    "lstm_one_hot_action": "1.7.0-ppo-tf-lstm-prev",
    "complex_input": "1.4.1-ppo-torch-tuple-1",
    "complex_input_has_subnetworks": "1.10.0-ppo-tf-camera-1",
    "torch_saves_subnetworks": "2.1.0-ppo-torch-camera-1",
    "flat_ppo_coefficients": "0.7.3-ppo-tf-meanstd",
    "flat_dqn_has_heads_first": "0.7.3-dqn-tf-dueling",
    "simple_q_has_head": "0.8.5-simpleq-tf-tuned-1",
    "torch_dqn_state_value_follows_options": "1.5.2-dqn-torch-atoms-1",
    "torch_dqn_softmax_over_batch": "1.4.1-dqn-torch-undueling-1",
    "sac_actor": "0.8.4-sac-tf-mlp-1",
    "sac_actor_inherits_model": "2.6.3-cql-torch-mlp-5",
    "ddpg_model_v2": "0.8.4-td3-tf-mlp-2",
    "torch_policy_acts_in_eval_mode": "1.2.0-ppo-torch-custom-dropout",
    "module_head_prefix": "2.35.0-ppo-torch-module-team-1",
    "module_clips_log_std": "2.35.0-ppo-torch-module-clamped-1",
    "module_dueling_axis": "2.40.0-dqn-torch-distributional",
    "module_has_multi_discrete_mode": "2.44.1-ppo-torch-module-switches-1",
}
# These change the weights of their fixtures, but no action by as much as 1e-4.
WITHIN_TOLERANCE = {"filter_epsilon", "filter_variance_dtype"}
UNREACHABLE = {
    # It is asked for each stored connector, and no release before 2.31 stores any.
    ("connectors_edit_episodes", "0"),
    # It is asked for torch's weights without names, which only ES and ARS write. Neither can be built
    # with a learned slope: that scalar makes their count of parameters a float.
    ("torch_swish_learns_slope", "0"),
}


def described(case):
    """What `convert` would build, without the time that building takes."""
    hints = ConvertOptions(**{**case.hints, "settings": flatten_settings(case.hints["settings"] or {})})
    return checkpoint_ir(read_checkpoint(locate(case.checkpoint)), hints)


def reached(case):
    """The values that describing the case uses, as (rule, release), if the release that wrote it has them."""
    answers, rule = {}, Settings.rule

    def noting(settings, name):
        answers[name] = rule(settings, name)
        return answers[name]

    refusal = case.facts.get("refusal")
    outcome = pytest.raises(rlexport.Error, match=refusal) if refusal else nullcontext()
    with mock.patch.object(Settings, "rule", noting), outcome:
        described(case)
    release = parse_version(case.facts["ray"])
    own = {name: [since for since in RULES[name] if parse_version(since) <= release][-1] for name in answers}
    return {(name, since) for name, since in own.items() if RULES[name][since] == answers[name]}


def assert_reached(wanted, found):
    missing = [f"{name} from {since}: {RULES[name][since]!r}" for name, since in sorted(wanted - found)]
    assert not missing, "No fixture reaches:\n" + "\n".join(missing)


def test_built_in_models_reach_every_value():
    found = set().union(*(reached(case) for case in all_cases() if not case.is_traced))
    assert_reached(EVERY - TRACED - UNREACHABLE, found)
    assert UNREACHABLE.issubset(EVERY - found), "An exception is no longer needed."


def test_only_the_known_rules_lack_a_proof():
    assert RULES.keys() - PROOFS.keys() == {"connectors_edit_episodes", "module_acts_in_eval_mode"}


def outcome(case, folder, rule):
    """Why the case is refused or differs from RLlib, or else what its artifact says."""
    try:
        artifact = case.convert(folder)
        if rule in WITHIN_TOLERANCE:
            return artifact.id
        policies = artifact.spec["policies"]
        for name in policies:
            case.assert_matches(rlexport.load(folder, policy=name), name)
    except (rlexport.Error, AssertionError) as error:
        return str(error)
    return [(policy["deviations"], policy["env_wrappers"]) for policy in policies.values()]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if Case(fixture).is_traced else [])
        for name, fixture in PROOFS.items()
    ],
)
def test_a_rules_fixture_tells_its_values_apart(name, tmp_path):
    case, rule = Case(PROOFS[name]), Settings.rule

    def another(settings, asked):
        own = rule(settings, asked)
        return next(value for value in RULES[name].values() if value != own) if asked == name else own

    right = outcome(case, tmp_path / "right", name)
    with mock.patch.object(Settings, "rule", another):
        assert outcome(case, tmp_path / "wrong", name) != right


@pytest.mark.slow
def test_custom_models_reach_the_rest():
    found = set().union(*(reached(case) for case in all_cases() if "training_mode" in case.facts))
    # Tracing under Ray 2.55 or later does not notice that an RLModule depends on the mode.
    assert_reached({value for value in TRACED if value[0] != "module_acts_in_eval_mode"}, found)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "training_mode" in case.facts], ids=lambda case: case.name
)
def test_acting_in_training_mode_is_a_deviation(case):
    (policy,) = described(case).policies.values()
    assert any("training mode" in text for text in policy.deviations) == case.facts["training_mode"]


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "wrappers" in case.facts], ids=lambda case: case.name
)
def test_the_atari_wrappers_are_those_that_rllib_used(case):
    (policy,) = described(case).policies.values()
    # The one keeps statistics, and the other drops the channel axis, which the space shows.
    used = [name for name in case.facts["wrappers"] if name not in ("MonitorEnv", "FrameStackTrajectoryView")]
    assert [wrapper.name for wrapper in policy.env_wrappers] == [name.removesuffix("Env") for name in used]
    assert policy.observation_space.shape == case.episodes()[0][0]["obs"].shape


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "-module-switches-" in case.name], ids=lambda case: case.name
)
def test_a_transposed_multi_discrete_action_is_a_deviation(case):
    (policy,) = described(case).policies.values()
    assert bool(policy.deviations) == ("transposed back" in case.facts.get("note", ""))
