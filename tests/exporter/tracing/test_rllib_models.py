"""Custom RLlib models give the answers that RLlib's sampler gave."""

import sys

import pytest

import rlexport
from tests.cases import Case, all_cases, run_cli
from tests.exporter.tracing.training import train

pytestmark = pytest.mark.slow
# make_cases.py has more, for other releases too.
TRAINED = [
    "torch-PPO-mask",
    "torch-PPO-cnn",
    "torch-PPO-gru",
    "torch-PPO-distribution",
    "torch-PPO-curiosity",
    "tf-PPO-lstm",
    "tf-PPO-curiosity",
    "module-PPO-DoublingCatalog",
    "module-DQN-DoublingQCatalog",
]
# Trained with Ray's example classes.
EXAMPLES = [
    "module-PPO-ActionMaskingTorchRLModule",
    "module-PPO-LSTMContainingRLModule",
    "module-PPO-TinyAtariCNN",
    "torch-PPO-example",
    "tf-PPO-example",
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return train("make_cases.py", folder, *TRAINED, *EXAMPLES, tensorflow=True) / "cases"


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "code" in case.facts], ids=lambda case: case.name
)
def test_fixtures(case, tmp_path):
    case.assert_matches(rlexport.load(case.convert(tmp_path / "out")))


@pytest.mark.parametrize("name", TRAINED)
def test_newly_trained(name, trained, tmp_path):
    case = Case(str(trained / name))
    with pytest.raises(rlexport.Error) as caught:
        case.convert(tmp_path / "out", code=None)
    assert caught.value.code == "needs-code"
    policy = rlexport.load(case.convert(tmp_path / "out"))
    case.assert_matches(policy)
    if name == "torch-PPO-distribution":
        with pytest.raises(rlexport.Error, match="custom"):
            policy.episode(explore=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_rays_example_classes_need_no_code(name, trained, tmp_path):
    case = Case(str(trained / name))
    case.assert_matches(rlexport.load(case.convert(tmp_path / "out", code=None, strict=True)))


def test_re3_excuses_no_tensor(trained, tmp_path):
    """Only the config tells Curiosity's TensorFlow tensors from a part of the model that the code lacks."""
    with pytest.raises(rlexport.Error, match="the model lacks"):
        Case(str(trained / "tf-PPO-curiosity")).convert(
            tmp_path / "out", settings={"exploration_config.type": "RE3"}
        )


def test_another_ray_is_an_assumption(tmp_path):
    case = Case("2.9.3-ppo-torch-custom-action-mask")
    done = run_cli(
        "convert",
        case.checkpoint,
        "-o",
        tmp_path / "out",
        "--code",
        case.folder / "model.py:MaskedModel",
        "--python",
        sys.executable,
        "--strict",
    )
    assert done.returncode == 1
    assert "trained under Ray 2.9.3" in done.stderr
