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
        pytest.param(name, marks=[pytest.mark.slow] if Case(rule.fixture).is_traced else [])
        for name, rule in RULES.items()
        if rule.fixture
    ],
)
def test_the_fixture_that_a_rule_names_tells_its_values_apart(name, tmp_path):
    case, rule = Case(RULES[name].fixture), Settings.rule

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
