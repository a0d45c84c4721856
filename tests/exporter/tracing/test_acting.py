"""A custom model is built, restored and called as RLlib's sampler does it."""

import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary

import rlexport
from tests.cases import assert_same, run_cli
from tests.exporter.tracing.train_acting import RUNS
from tests.exporter.tracing.training import train

pytestmark = pytest.mark.slow
CODE = Path(__file__).with_name("models") / "acting.py"
ALONE = {
    "env_to_module_connector": None,
    "algorithm": "PPO",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("train_acting.py", tmp_path_factory.mktemp("trained"))


def assert_answers(artifact, run):
    policy = rlexport.load(artifact)
    for observation, logits, value in json.loads(run.with_suffix(".json").read_text()):
        decision = policy.decide(np.float32(observation))
        assert_same(decision.dist_inputs, logits)
        assert_same(decision.value, value)


def verify(artifact, run):
    return run_cli("verify", os.fspath(artifact), "--against", run, "--episodes", 1, "--code", CODE)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "teachers-listed"])
def test_the_env_runners_copy_acts_and_the_learners_gives_the_value(name, trained, tmp_path):
    artifact = rlexport.convert(trained / name, tmp_path / "out", code=CODE, strict=True)
    assert_answers(artifact, trained / name)
    if name != "student":
        done = verify(artifact, trained / name)
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_layer_that_acted_untrained_is_an_assumption(trained, tmp_path):
    run = trained / "teachers-listed"
    with pytest.raises(rlexport.Error, match=r"(?s)acted with untrained ones.*--set inference_only=false"):
        rlexport.convert(run, tmp_path / "out", code=CODE, strict=True)
    settled = rlexport.convert(
        run, tmp_path / "out", code=CODE, strict=True, settings={"inference_only": False}
    )
    with pytest.raises(AssertionError):  # As the assumption says.
        assert_answers(settled, run)


def test_the_acting_copy_may_keep_its_critic_as_in_ray_2_40(trained, tmp_path):
    keeping = "\nTeacher.__delattr__ = lambda self, name: name == 'vf' or nn.Module.__delattr__(self, name)\n"
    (tmp_path / "acting.py").write_text(CODE.read_text() + keeping)
    artifact = rlexport.convert(
        trained / "teacher", tmp_path / "out", code=tmp_path / "acting.py", strict=True
    )
    assert_answers(artifact, trained / "teacher")


def test_a_dqn_module_gives_its_q_values_under_the_name_of_ray_2_40(trained, tmp_path):
    older = """
Student._qf = lambda self, batch: {"qf_preds": self._forward(batch)["action_dist_inputs"]}
Student._forward_inference = lambda self, batch: {"actions": self._qf(batch)["qf_preds"].argmax(-1)}
"""
    (tmp_path / "acting.py").write_text(CODE.read_text() + older)
    options = {"code": tmp_path / "acting.py", "settings": {"algorithm": "DQN"}}
    policy = rlexport.load(rlexport.convert(trained / "student", tmp_path / "out", **options))
    for observation, logits, _ in json.loads((trained / "student.json").read_text()):
        assert_same(policy.decide(np.float32(observation)).dist_inputs, logits)


def test_verify_fails_the_copy_that_did_not_act(trained, tmp_path):
    source = CODE.read_text().replace("-obs if self.inference_only else obs", "obs")
    (tmp_path / "acting.py").write_text(source)
    artifact = rlexport.convert(trained / "student", tmp_path / "out", code=tmp_path / "acting.py")
    done = verify(artifact, trained / "student")
    assert done.returncode == 1
    assert "Traceback" not in done.stderr


def test_without_a_config_the_copy_is_an_assumption_where_it_matters(trained, tmp_path):
    def convert(name, module_id, **settings):
        saved = trained / name / "learner_group" / "learner" / "rl_module" / module_id
        alone = shutil.copytree(saved, tmp_path / name, dirs_exist_ok=True)
        return rlexport.convert(
            alone, tmp_path / "out", code=CODE, settings=ALONE | settings, strict=True, overwrite=True
        )

    with pytest.raises(rlexport.Error, match="--set inference_only=true"):
        convert("team-listed", "team")
    assert_answers(convert("team-listed", "team", inference_only=False), trained / "team-listed")
    assert_answers(convert("own-state", "default_policy"), trained / "own-state")


def test_a_module_that_anneals_by_the_step_count_cannot_explore(trained, tmp_path):
    annealing = """
def explore(self, batch, t=None):
    logits = self._forward(batch)["action_dist_inputs"]
    return {"action_dist_inputs": logits if t is None else logits * min(1, t / 1e6)}

Student._forward_exploration = explore
"""
    (tmp_path / "acting.py").write_text(CODE.read_text() + annealing)
    artifact = rlexport.convert(trained / "student", tmp_path / "out", code=tmp_path / "acting.py")
    with pytest.raises(rlexport.Error, match="explor"):
        rlexport.load(artifact).episode(explore=True)


def test_a_distribution_that_returns_one_of_rllibs_is_traced(trained, tmp_path):
    contrary = """
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical

class Contrary(TorchCategorical):
    @classmethod
    def from_logits(cls, logits, **_):
        return TorchCategorical(logits=-logits)

Student.get_inference_action_dist_cls = Student.get_exploration_action_dist_cls = lambda self: Contrary
"""
    (tmp_path / "acting.py").write_text(CODE.read_text() + contrary)
    policy = rlexport.load(
        rlexport.convert(trained / "student", tmp_path / "out", code=tmp_path / "acting.py")
    )
    for observation, logits, _ in json.loads((trained / "student.json").read_text()):
        assert policy.act(np.float32(observation)) == np.argmin(logits)


MODEL_V2 = """
import torch
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2


class Model(TorchModelV2, torch.nn.Module):
    def __init__(self, *arguments):
        TorchModelV2.__init__(self, *arguments)
        torch.nn.Module.__init__(self)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def get_initial_state(self):
        return [torch.full((1,), 5.0)]

    def forward(self, batch, state, lengths):
        self.batch, self.logged = batch, batch.get("eps_id")
        return batch["obs"][:, :2] * self.scale + ({added}), [state[0] + 1]

    def value_function(self):
        return self.batch["obs"][:, 0] + ({valued})
"""


def convert_model_v2(folder, added, valued="0", source=MODEL_V2, env="CartPole-v1", **settings):
    state = {"default_policy": {"weights": {"scale": np.ones(1, "f")}, "global_timestep": 0}}
    (folder / "checkpoint-1").write_bytes(
        pickle.dumps({"worker": pickle.dumps({"state": state, "filters": {}})})
    )
    (folder / "model.py").write_text(source.format(added=added, valued=valued))
    options = {
        "code": folder / "model.py",
        "env": env,
        "settings": {"algorithm": "PPO", **settings},
    }
    return rlexport.load(rlexport.convert(folder / "checkpoint-1", folder / "out", **options))


@pytest.mark.filterwarnings("ignore:rlexport assumes")
@pytest.mark.parametrize(
    ("added", "keys"),
    [
        ('(batch["t"][:, None] == 777) if "t" in batch else 0', "'t'"),
        ('batch.get("agent_index", torch.zeros(1))[:, None]', "'agent_index'"),
        (
            'sum(batch[key][:, None] for key in batch.keys() if key in ("rewards", "dones"))',
            "'rewards'.*'dones'",
        ),
    ],
)
def test_an_answer_that_needs_a_column_of_the_sampler_is_refused(added, keys, tmp_path):
    with pytest.raises(rlexport.Error, match=f"depends on {keys} in its input_dict"):
        convert_model_v2(tmp_path, added)


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_the_batch_has_the_state_and_no_column_that_is_never_read(tmp_path):
    added = 'batch.get("state_in_0", 0) + 10 * ("seq_lens" in batch) + 100 * ("rewards" in batch)'
    episode = convert_model_v2(tmp_path, added).episode()
    for expected in (15, 16):
        decision = episode.decide(np.zeros(4, "f"))
        assert_same(decision.dist_inputs, [expected] * 2)
        assert decision.value == 0


@pytest.mark.filterwarnings("ignore:rlexport assumes")
@pytest.mark.parametrize(
    ("added", "settings", "expected"),
    [
        ("0 if lengths is None else 7", {"ray_version": "1.1.0"}, 0),
        ("0 if lengths is None else 7", {"ray_version": "0.8.7"}, 7),
        ("0 if lengths is None else 7", {"ray_version": "1.0.1", "_use_trajectory_view_api": True}, 0),
        ("7 * lengths[:, None]", {}, 7),
    ],
)
def test_a_model_without_state_gets_lengths_only_where_the_sampler_gave_them(
    added, settings, expected, tmp_path
):
    source = MODEL_V2.replace("[torch.full((1,), 5.0)]", "[]").replace("[state[0] + 1]", "[]")
    policy = convert_model_v2(tmp_path, added, source=source, **settings)
    assert_same(policy.decide(np.zeros(4, "f")).dist_inputs, [expected] * 2)


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_a_value_that_needs_a_column_of_the_sampler_is_left_out(tmp_path):
    policy = convert_model_v2(tmp_path, "0", valued='self.batch.get("eps_id", 0)')
    assert policy.episode().decide(np.zeros(4, "f")).value is None


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_a_distribution_may_give_a_multi_binary_action(tmp_path):
    switches = """
from ray.rllib.models.torch.torch_action_dist import TorchDistributionWrapper

class Switches(TorchDistributionWrapper):
    required_model_output_shape = staticmethod(lambda space, config: space.n)

    def deterministic_sample(self):
        return (self.inputs > 0).float()
"""
    env = SimpleNamespace(observation_space=Box(-1, 1, (4,)), action_space=MultiBinary(2))
    settings = {"model.custom_model": "Model", "model.custom_action_dist": "Switches"}
    policy = convert_model_v2(tmp_path, "0", source=MODEL_V2 + switches, env=env, **settings)
    assert policy.act(np.float32([-1, 1, 0, 0])).tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_arithmetic_in_a_narrow_type_wraps_or_is_refused(tmp_path):
    def convert(dtype, added):
        env = SimpleNamespace(observation_space=Box(-20, 20, (4,), dtype), action_space=Discrete(2))
        (tmp_path / dtype).mkdir()
        return convert_model_v2(tmp_path / dtype, added, env=env)

    squares = '(batch["obs"] * batch["obs"])[:, 2:]'
    assert_same(convert("int8", squares).decide(np.int8([0, 0, 11, 12])).dist_inputs, [121, 144 - 256])
    with pytest.raises(rlexport.Error, match=r"in 'int16', where the arithmetic wraps.*Cast"):
        convert("int16", '(batch["obs"] ** 4)[:, 2:]')


def test_a_modules_state_has_the_type_that_it_declares(trained, tmp_path):
    remembering = """
def forward(self, batch, **_):
    seen = batch["state_in"]["seen"] | (batch["obs"][:, 0, :2] > 1)
    return {"action_dist_inputs": (~seen)[:, None].float(), "state_out": {"seen": seen}}

Student._forward, Student.get_initial_state = forward, lambda self: {"seen": np.zeros(2, bool)}
"""
    (tmp_path / "acting.py").write_text(CODE.read_text() + remembering)
    artifact = rlexport.convert(trained / "student", tmp_path / "out", code=tmp_path / "acting.py")
    episode = rlexport.load(artifact).episode()
    for observation in ([2, 0, 0, 0], [0, 0, 0, 0]):
        assert_same(episode.decide(np.float32(observation)).dist_inputs, [0, 1])
