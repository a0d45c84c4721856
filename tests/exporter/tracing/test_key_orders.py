"""Code that iterates over a dict gets its keys in the order that it did in training."""

import pickle
import shlex

import pytest

import rlexport
from tests.cases import assert_same, run_cli
from tests.exporter.tracing.training import HERE, train
from tests.untidy import convert

pytestmark = pytest.mark.slow
CODE = HERE / "models" / "key_orders.py"
REAL = {"dict_order.observation": ["pos", "goal"]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("train_key_orders.py", tmp_path_factory.mktemp("trained"))


def assert_sends(artifact, run):
    sent, policy = pickle.loads(run.with_suffix(".pkl").read_bytes()), rlexport.load(artifact)
    assert sent
    for observation, action in sent:
        assert_same(policy.act(observation), action)


def test_a_vector_env_gives_the_spaces_order(trained, tmp_path):
    assert_sends(convert(trained / "single", tmp_path / "out", code=CODE, strict=True)[0], trained / "single")


@pytest.mark.parametrize("name", ["old stack", "connectors"])
def test_the_environments_order_is_an_assumption_whose_advice_works(name, trained, tmp_path):
    _, warned = convert(trained / name, tmp_path / "out", code=CODE)
    assert "depends on the order of the keys of observation" in warned
    assert shlex.quote('dict_order.observation=["pos", "goal"]') in warned
    settled, _ = convert(trained / name, tmp_path / "out", code=CODE, settings=REAL, strict=True)
    assert_sends(settled, trained / name)


def test_the_environment_settles_it(trained, tmp_path):
    options = "--code", CODE, "--env", f"{CODE}:Walker", "--strict", "-o", tmp_path / "out"
    done = run_cli("convert", trained / "team", *options)
    assert done.returncode == 0, done.stderr
    assert_sends(tmp_path / "out", trained / "team")


def test_verify_does_not_pass_an_assumed_order(trained, tmp_path):
    artifact, _ = convert(trained / "team", tmp_path / "out", code=CODE)
    done = run_cli("verify", artifact.path, "--against", trained / "team", "--code", CODE, "--episodes", 1)
    assert (done.returncode, "--set dict_order.observation=space" in done.stderr) == (1, True)


def test_a_wrapper_gets_a_dict_action_as_the_vector_env_sorted_it(trained, tmp_path):
    artifact, _ = convert(trained / "pedals", tmp_path / "out", wrappers=f"{CODE}:pedals", strict=True)
    assert_sends(artifact, trained / "pedals")
