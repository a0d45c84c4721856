"""A ModelV2 inside RLlib's ModelV2ToRLModule acts as the EnvRunner does."""

from pathlib import Path

import pytest

import rlexport
from tests.cases import run_cli
from tests.exporter.tracing.training import train

pytestmark = pytest.mark.slow
MODELS = Path(__file__).with_name("models")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("train_migrated.py", tmp_path_factory.mktemp("migrated"))


def assert_verifies(artifact, checkpoint, *options):
    done = run_cli("verify", artifact.path, "--against", checkpoint, *options)
    assert "Passed: the artifact acts as RLlib does" in done.stdout, done.stdout + done.stderr


def test_a_stock_model_needs_no_code(trained, tmp_path):
    assert_verifies(rlexport.convert(trained / "lstm", tmp_path / "out", strict=True), trained / "lstm")


def test_a_custom_model_is_traced(trained, tmp_path):
    with pytest.raises(rlexport.Error, match=r"custom model, 'migrated\.Tolerant'"):
        rlexport.convert(trained / "custom", tmp_path / "out")
    artifact = rlexport.convert(
        trained / "custom", tmp_path / "out", code=MODELS / "migrated.py", strict=True
    )
    assert_verifies(artifact, trained / "custom", "--code", MODELS / "migrated.py")


def test_the_earlier_checkpoint_is_read_only_where_the_user_names_it(trained, tmp_path):
    key, checkpoint = "model.algo_checkpoint_dir", trained / "continued"
    with pytest.raises(rlexport.Error) as caught:
        rlexport.convert(checkpoint, tmp_path / "out")
    assert f"--set {key}={trained / 'before'}" in caught.value.message
    with pytest.raises(rlexport.Error, match="is not at"):
        rlexport.convert(checkpoint, tmp_path / "out", settings={key: str(tmp_path / "gone")})
    artifact = rlexport.convert(checkpoint, tmp_path / "out", settings={key: str(trained / "before")})
    assert_verifies(artifact, checkpoint)
    stated = {key: None, "model.fcnet_hiddens": [8], "model.fcnet_activation": "relu"}
    assert rlexport.convert(checkpoint, tmp_path / "stated", settings=stated).id == artifact.id
