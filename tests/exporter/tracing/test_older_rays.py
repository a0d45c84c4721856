"""What differs when the Ray that trained a custom model, or the one that traces it, is an older one."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rlexport
from tests.cases import assert_same

pytestmark = pytest.mark.slow
LIMIT = "log_std_clip_param_const"
MODULE_SOURCE = """
import sys

import gymnasium
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule


class Own(DefaultPPOTorchRLModule):
    pass


if __name__ == "__main__":
    box = gymnasium.spaces.Box(-1, 1, (2,))
    module = Own(observation_space=box, action_space=box, model_config={"fcnet_hiddens": [4]})
    module.save_to_path(sys.argv[1])
"""
# Ray 1.10's number, and its catalog's set of variables.
OLD_RAY = """
import ray
import tensorflow as tf
from ray.rllib.models import ModelCatalog

ray.__version__ = "1.10.0"
build = ModelCatalog.get_model_v2


def build_and_collect(*arguments, **options):
    model = build(*arguments, **options)
    set(model.variables())
    return model


ModelCatalog.get_model_v2 = build_and_collect
"""
EAGER_SOURCE = """
from ray.rllib.models.tf.tf_modelv2 import TFModelV2


class Linear(TFModelV2):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kernel = tf.Variable(tf.zeros((4, 2)))

    def forward(self, batch, state, lengths):
        return batch["obs"] @ self.kernel, state
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "own.py").write_text(MODULE_SOURCE)
    subprocess.run([sys.executable, folder / "own.py", folder / "module"], check=True, capture_output=True)
    return folder


def convert_without(saved, folder, *dropped):
    """Convert the module with log-stds of 25 and -30, and without the tensors whose names hold these texts."""
    file = shutil.copytree(saved / "module", folder / "module") / "module_state.pkl"
    state = pickle.loads(file.read_bytes())
    state["pi.net.mlp.0.weight"][2:] = 0
    state["pi.net.mlp.0.bias"][2:] = 25, -30
    kept = {name: array for name, array in state.items() if not any(text in name for text in dropped)}
    file.write_bytes(pickle.dumps(kept))
    settings = {"env_to_module_connector": None, "normalize_actions": True, "clip_actions": False}
    return rlexport.convert(file.parent, folder / "out", code=saved / "own.py", settings=settings)


@pytest.mark.filterwarnings("ignore:rlexport assumes", "ignore:The settings")
@pytest.mark.parametrize(
    ("dropped", "log_stds", "has_value"),
    [([], [20, -20], True), ([LIMIT], [25, -30], True), ([LIMIT, "vf.", "critic_encoder"], [25, -30], False)],
    ids=["with the limit", "before the limit", "before the limit, inference only"],
)
def test_log_stds_are_clipped_only_by_a_stored_limit(saved, dropped, log_stds, has_value, tmp_path):
    decision = rlexport.load(convert_without(saved, tmp_path, *dropped)).decide(np.float32([0.5, -0.5]))
    assert_same(decision.dist_inputs[2:], log_stds)
    assert (decision.value is not None) == has_value


def test_a_misfit_names_only_the_real_gap(saved, tmp_path):
    with pytest.raises(rlexport.Error, match=r"the checkpoint lacks 'pi\.net\.mlp\.0\.bias'") as caught:
        convert_without(saved, tmp_path, "pi.net.mlp.0.bias")
    assert "the model lacks" not in caught.value.message


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_an_old_catalog_can_put_eager_variables_in_a_set(tmp_path):
    kernel = np.float32([[1, 0], [0, 2], [3, 0], [0, 4]])
    worker = {"state": {"default_policy": {"weights": [kernel], "global_timestep": 0}}, "filters": {}}
    (tmp_path / "checkpoint-1").write_bytes(pickle.dumps({"worker": pickle.dumps(worker)}))
    (tmp_path / "model.py").write_text(OLD_RAY + EAGER_SOURCE)
    artifact = rlexport.convert(
        tmp_path / "checkpoint-1",
        tmp_path / "out",
        code=tmp_path / "model.py",
        env="CartPole-v1",
        settings={"algorithm": "PG"},
    )
    assert_same(rlexport.load(artifact).decide(np.ones(4, "f")).dist_inputs, [4, 6])
