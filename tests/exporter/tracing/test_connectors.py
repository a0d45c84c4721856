"""Custom connectors give the answers that RLlib's EnvRunner gave, or are refused with advice that works."""

import re

import numpy as np
import pytest

import rlexport
from tests.cases import Case, assert_same, run_cli
from tests.exporter.tracing.training import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = train("train_connectors.py", tmp_path_factory.mktemp("connectors"))
    return lambda name: Case(str(folder / name))


def refusal(case, tmp_path, **options):
    with pytest.raises(rlexport.Error) as caught:
        case.convert(tmp_path / "refused", **options)
    return caught.value


@pytest.mark.parametrize("name", ["history", "stacked", "sides", "saving", "keys", "modules"])
def test_they_are_traced_with_their_arguments_and_state(name, trained, tmp_path):
    case = trained(name)
    error = refusal(case, tmp_path, code=None)
    assert (error.code, "--code" in error.message, "--after" in error.message) == ("needs-code", True, True)
    artifact = case.convert(tmp_path / "out", strict=name not in ("sides", "keys"))
    for policy_id in case.facts["spaces"]:
        case.assert_matches(rlexport.load(artifact, policy=policy_id), policy_id)


def test_an_argument_that_was_recorded_after_a_change_must_be_given(trained, tmp_path):
    case = trained("turned")
    assert "--set connectors.Turned.angle=VALUE" in refusal(case, tmp_path).message
    artifact = case.convert(tmp_path / "out", strict=True, settings={"connectors.Turned.angle": 120})
    case.assert_matches(rlexport.load(artifact))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("projected", "draws random values when it is made"),
        ("learning", "learns values in training that were never saved"),
        ("twice", "all but the last are lost.*\nTo apply the last Saving and the steps before it"),
        ("applies", "--set connectors.Applies.function=VALUE"),
    ],
)
def test_values_that_the_checkpoint_lacks_are_refused(name, message, trained, tmp_path):
    assert re.search(message, refusal(trained(name), tmp_path).message)


def test_verify_runs_them_live(trained, tmp_path):
    case = trained("history")
    artifact = case.convert(tmp_path / "out", settings={"connectors.History.gain": 1})
    done = run_cli("verify", artifact.path, "--against", case.checkpoint, "--code", case.hints["code"])
    assert "does not act as RLlib does" in done.stderr


@pytest.mark.parametrize("options", [{"after": "Idle"}, {"settings": {"env_to_module_connector": None}}])
def test_one_that_does_nothing_needs_no_code(options, trained, tmp_path):
    case = trained("idle")
    case.assert_matches(rlexport.load(case.convert(tmp_path / "out", code=None, strict=True, **options)))


def test_after_one_that_cannot_be_traced_the_filter_is_kept(trained, tmp_path):
    case = trained("spectrum")
    message = refusal(case, tmp_path).message
    assert re.search(r"connectors.py, line \d+, calls rfft.*\n.*--after Spectrum$", message)
    artifact = case.convert(tmp_path / "out", code=None, after="Spectrum")
    episode = rlexport.load(artifact).episode()
    for step in case.episodes()[0]:
        assert_same(episode.decide(np.abs(np.fft.rfft(step["obs"]))).dist_inputs, step["dist_inputs"])
    done = run_cli("verify", artifact.path, "--against", case.checkpoint)
    assert "Passed: the artifact acts as RLlib does" in done.stdout, done.stderr
    assert "Spectrum" in refusal(case, tmp_path, code=None, after="Spectre").message


def test_one_that_mixes_episodes_is_refused(trained, tmp_path):
    assert "does not answer as its trace does" in refusal(trained("centred"), tmp_path).message


def test_one_that_mixes_agents_is_refused(trained, tmp_path):
    assert "It uses other agents" in refusal(trained("team"), tmp_path).message


def test_after_one_that_sees_all_agents_each_has_its_own_space(trained, tmp_path):
    case = trained("rivals")
    assert re.search(r"all agents at once.*\n.*--after Rivals$", refusal(case, tmp_path).message)
    message = refusal(case, tmp_path, code=None, after="Rivals").message
    assert re.search(r"--code .*\n.*--spaces .*\n.*--after FlattenObservations$", message)
    artifact = case.convert(tmp_path / "out", after="Rivals", strict=True)
    policies = {name: rlexport.load(artifact, policy=name) for name in ("left", "right")}
    for left, right in zip(case.episodes("left")[0], case.episodes("right")[0], strict=True):
        seen = {"ahead": int(left["obs"][0] > right["obs"][0]), "own": left["obs"]}
        assert_same(policies["left"].decide(seen).dist_inputs, left["dist_inputs"])
        seen = np.concatenate([right["obs"], left["obs"]])
        assert_same(policies["right"].decide(seen).dist_inputs, right["dist_inputs"])
