"""CRR and MADDPG, beyond the answers that their fixtures hold."""

import pickle
import shutil

import numpy as np
import pytest

import rlexport
from tests.cases import Case, assert_same
from tests.exporter.editing import policy_state, write_policy

CRR, OLD_MADDPG = Case("2.1.0-crr-torch-discrete"), Case("0.8.4-maddpg-tf-team")
MADDPG = [OLD_MADDPG, Case("1.7.0-maddpg-tf-team"), Case("2.1.0-maddpg-tf-team")]
ONE_NUMBER = {"observation": {"type": "Box", "shape": [1]}, "action": {"type": "Discrete", "n": 2}}


def convert_crr(folder, **settings):
    return rlexport.load(CRR.convert(folder / "out", settings=settings))


def convert_layers(folder, shapes, **settings):
    """Convert a bare MADDPG checkpoint whose kernels are all ones, and whose targets' are all zeros."""
    online = [np.ones(shape, "f") for kernel in shapes for shape in (kernel, kernel[1:])]
    worker = {"state": {"default_policy": online + list(map(np.zeros_like, online))}, "filters": {}}
    (folder / "checkpoint-1").write_bytes(pickle.dumps({"worker": pickle.dumps(worker)}))
    known = {"algorithm": "MADDPG", "actor_hidden_activation": "relu", "ray_version": "1.2.0"}
    return rlexport.convert(
        folder / "checkpoint-1", folder / "out", spaces=ONE_NUMBER, settings=known | settings
    )


@pytest.mark.parametrize("case", MADDPG, ids=lambda case: case.name)
def test_maddpg_sends_a_vector_and_states_its_deviation(case, converted):
    artifact = converted(case.name)
    assert artifact.spec["source"]["framework"] == "tf"
    for policy in artifact.spec["policies"].values():
        assert ["Gumbel" in deviation for deviation in policy["deviations"]] == [True]
    speaker = rlexport.load(artifact, policy="speaker")
    assert_same(speaker.act(0).sum(), 1)
    with pytest.raises(rlexport.Error, match="explore"):
        speaker.act(0, explore=True)


def test_a_bare_maddpg_checkpoint_is_known_by_its_shapes(tmp_path):
    checkpoint = shutil.copy(OLD_MADDPG.checkpoint, tmp_path)
    with pytest.warns(UserWarning, match="rlexport assumes"):
        artifact = rlexport.convert(
            checkpoint,
            tmp_path / "out",
            spaces=OLD_MADDPG.facts["spaces"],
            settings={"actor_hidden_activation": "elu"},
        )
    for policy_id, policy in artifact.spec["policies"].items():
        assert "--set algorithm=MADDPG" in [item["settle"] for item in policy["assumptions"]]
        OLD_MADDPG.assert_matches(rlexport.load(artifact, policy=policy_id), policy_id)


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"use_state_preprocessor": True}, "unsupported", "use_state_preprocessor"),
        ({"actor_hiddens": [12, 8]}, "mismatch", r"\[12, 9\]"),
        ({"actor_hidden_activation": "crelu"}, "unsupported", "crelu"),
    ],
)
def test_maddpg_refusals(settings, code, words, tmp_path):
    with pytest.raises(rlexport.Error, match=words) as caught:
        OLD_MADDPG.convert(tmp_path / "out", settings=settings)
    assert caught.value.code == code


def test_other_weights_are_not_taken_for_maddpgs(tmp_path):
    with pytest.raises(rlexport.Error, match="not MADDPG's"):
        convert_crr(tmp_path, algorithm="MADDPG")


@pytest.mark.filterwarnings("ignore:rlexport assumes")
def test_layers_of_one_unit_need_the_actors_sizes(tmp_path):
    shapes = [(3, 1), (1, 1), (1, 2)]
    with pytest.raises(rlexport.Error, match="--set actor_hiddens"):
        convert_layers(tmp_path, shapes)
    policy = rlexport.load(convert_layers(tmp_path, shapes, actor_hiddens=[1]))
    assert_same(policy.decide([3.0]).dist_inputs, [5, 5])


def test_crr_explores_unless_a_temperature_changes_its_samples(tmp_path):
    observation = CRR.episodes()[0][0]["obs"]
    assert convert_crr(tmp_path / "plain").act(observation, explore=True) in range(4)
    tempered = convert_crr(tmp_path / "tempered", categorical_distribution_temperature=0.5)
    CRR.assert_matches(tempered)
    with pytest.raises(rlexport.Error, match="explore"):
        tempered.act(observation, explore=True)


@pytest.mark.parametrize("option", ["use_lstm", "use_attention"])
def test_a_recurrent_crr_is_refused(option, tmp_path):
    with pytest.raises(rlexport.Error, match=f"CRR with model.{option}"):
        convert_crr(tmp_path, model={option: True})


def test_crr_is_not_taken_for_ddpg_where_no_class_is_recorded(tmp_path):
    checkpoint = write_policy(tmp_path / "policy", policy_state(CRR), "2.1.0")
    artifact = rlexport.convert(checkpoint, tmp_path / "out", spaces=CRR.facts["spaces"])
    assert artifact.spec["source"]["algorithm"] == "CRR"
