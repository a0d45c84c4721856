"""A project's folder, code for an older Ray, and a shared encoder give the answers that RLlib gave."""

import json
import shutil
import warnings

import numpy as np
import pytest

import rlexport
from tests.cases import Case, assert_same, run_cli
from tests.exporter.tracing.training import train

pytestmark = pytest.mark.slow
EXAMPLE = "ray.rllib.examples.multi_agent.shared_encoder_cartpole"
# Fails in each way that a training script does, and has a rival that the weights don't fit.
SCRIPT = """
import absent_simulator
import ray.rllib.agents.ppo as ppo
from ray.rllib.utils.torch_ops import FLOAT_MIN as LOWEST
{model}
class Rival(MaskedModel):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.extra = nn.Linear(1, int(np.float(LOWEST < 0)))
import numpy as np
from torch import nn
algorithm = ppo.PPOConfig().environment("CartPole-v1").build()
"""
GOSSIP = """
from ray.rllib.examples.rl_modules.classes import vpg_using_shared_encoder_rlm as example
from ray.rllib.examples.rl_modules.classes.vpg_using_shared_encoder_rlm import *


class VPGMultiRLModuleWithSharedEncoder(example.VPGMultiRLModuleWithSharedEncoder):
    def _forward(self, batch, kind, **options):
        mean = sum(item["obs"] for item in batch.values()) / len(batch)
        return super()._forward({name: {"obs": mean} for name in batch}, kind, **options)
"""


def test_a_training_script_for_an_older_ray(tmp_path):
    case = Case("2.9.3-ppo-torch-custom-action-mask")
    lines = (case.folder / "model.py").read_text().splitlines()
    model = "\n".join(line for line in lines if "register_custom_model" not in line)
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(SCRIPT.format(model=model))
    policy = rlexport.load(case.convert(tmp_path / "out", code=tmp_path / "project"))
    case.assert_matches(policy)
    spec = (tmp_path / "out" / "spec.json").read_text()
    assert "train.py, line 2: absent_simulator" in spec
    assert "torch_utils for ray.rllib.utils.torch_ops" in spec
    assert str(tmp_path) not in spec


@pytest.fixture(scope="module")
def shared_encoder(tmp_path_factory):
    return train("train_shared_encoder.py", tmp_path_factory.mktemp("shared-encoder"))


def convert(folder, output, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return rlexport.convert(folder / "run", output, **options)


def test_a_shared_encoder(shared_encoder, tmp_path):
    artifact = convert(shared_encoder, tmp_path / "out", code=EXAMPLE)
    answers = json.loads((shared_encoder / "answers.json").read_text())
    assert set(artifact.spec["policies"]) == set(answers)
    assert "shared_encoder" in artifact.spec["source"]["notes"][0]
    for name, steps in answers.items():
        policy = rlexport.load(tmp_path / "out", policy=name)
        for observation, action, logits in steps:
            decision = policy.episode().decide(np.array(observation, "float32"))
            assert_same((decision.action, decision.dist_inputs), (action, logits))
    done = run_cli("verify", tmp_path / "out", "--against", shared_encoder / "run", "--code", EXAMPLE)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_shared_encoder_needs_its_code(shared_encoder, tmp_path):
    with pytest.raises(rlexport.Error, match=r"VPGMultiRLModuleWithSharedEncoder.*--code") as caught:
        convert(shared_encoder, tmp_path / "out")
    assert caught.value.code == "needs-code"


def test_a_policy_may_not_see_the_others_batch(shared_encoder, tmp_path):
    (tmp_path / "gossip.py").write_text(GOSSIP)
    with pytest.raises(rlexport.Error, match="depends on the other policies"):
        convert(shared_encoder, tmp_path / "out", code=tmp_path / "gossip.py", policies=["p0"])


def test_the_encoders_folder_is_needed(shared_encoder, tmp_path):
    shutil.copytree(shared_encoder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("shared_encoder"))
    with pytest.raises(rlexport.Error, match="whose folder is missing"):
        convert(tmp_path, tmp_path / "out", code=EXAMPLE)
