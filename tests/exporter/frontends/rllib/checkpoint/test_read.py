"""What reading yields for real checkpoints of each layout, as Ray wrote them and as users keep them."""

import io
import json
import pickle
import shutil
import tarfile
import tracemalloc

import numpy as np
import pytest

from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.tune.locate import locate
from rlexport.formats.spaces import Box, Dict, Discrete
from tests.cases import CASES

EVERY_CASE = {file.parent.name: json.loads(file.read_text()) for file in sorted(CASES.glob("*/case.json"))}


def only(checkpoint):
    (policy,) = checkpoint.policies.values()
    return policy


def short_names(connectors):
    return [connector.name.rpartition(".")[2] for connector in connectors]


@pytest.mark.parametrize("name", [name for name, case in EVERY_CASE.items() if case["algorithm"] != "keras"])
def test_every_case_gives_its_policies_release_and_kinds_of_space(name):
    case = EVERY_CASE[name]
    checkpoint = read_checkpoint(locate(CASES / name / case["checkpoint"]))
    assert checkpoint.ray_version == (None if case["ray"] in ("0.7.2", "0.7.3", "0.7.5") else case["ray"])
    for policy_id, spaces in case["spaces"].items():
        policy = checkpoint.policies[policy_id]
        assert policy.weights is not None
        assert policy.problems == []
        if case.get("spaces_in_checkpoint", True):
            assert type(policy.action_space or policy.model_action_space).__name__ == spaces["action"]["type"]


def test_an_early_dqn_is_a_vector_with_the_config_of_its_results(copy_case):
    checkpoint = read_checkpoint(copy_case("0.7.3-dqn-tf-dueling"))
    policy = only(checkpoint)
    assert (checkpoint.algorithm_names, checkpoint.env, checkpoint.iteration) == (["DQN"], "CartPole-v0", 2)
    assert policy.weights.shape == (4030,)
    assert (policy.config_kind, policy.config_source) == ("merged", "result.json")
    assert policy.config["model"]["fcnet_activation"] == "tanh"


def test_the_config_falls_back_to_what_the_user_set(copy_case):
    file = copy_case("0.7.3-dqn-tf-dueling")
    for lost, source in (("result.json", "params.pkl"), ("params.pkl", "params.json"), ("params.json", None)):
        (file.parents[1] / lost).unlink()
        policy = only(read_checkpoint(file))
        assert (policy.config_source, policy.config_kind) == (source, source and "overrides")
        assert policy.config.get("env") == (source and "CartPole-v0")


def test_the_files_of_another_run_are_not_used(copy_case):
    trial = copy_case("0.7.3-dqn-tf-dueling").parents[1]
    moved = shutil.move(copy_case("1.4.1-ppo-torch-bare").parent, trial)
    checkpoint = read_checkpoint(trial / moved)
    assert (only(checkpoint).config, checkpoint.algorithm_names) == ({}, [])


def test_results_that_end_before_the_checkpoint_are_another_runs(copy_case):
    trial = copy_case("0.7.3-dqn-tf-dueling").parents[1]
    (trial / "checkpoint_50").mkdir()
    file = shutil.copy(copy_case("1.4.1-ppo-torch-bare"), trial / "checkpoint_50" / "checkpoint-50")
    assert only(read_checkpoint(file)).config_kind is None


def test_the_arguments_of_a_training_function_are_not_taken_for_rllibs_config(copy_case):
    file = copy_case("0.7.3-dqn-tf-dueling")
    (file.parents[1] / "result.json").write_text('{"training_iteration": 2, "config": {"env": "mine"}}\n')
    assert only(read_checkpoint(file)).config_kind is None


def test_a_multi_module_of_the_users_is_recorded_with_all_its_modules(copy_case):
    root = copy_case("2.61.0-ppo-torch-multi-agent")
    file = root / "learner_group/learner/rl_module/class_and_ctor_args.pkl"
    file.write_bytes(file.read_bytes().replace(b"MultiRLModule", b"SharedEncoder"))
    policies = read_checkpoint(root).policies
    container = policies["driver"].container
    assert container.class_name.endswith(".SharedEncoder")
    assert container.modules.keys() == policies.keys()
    assert policies["driver"].problems == []


def test_a_repositorys_own_params_are_not_used(copy_case, tmp_path):
    file = shutil.copy(copy_case("1.4.1-ppo-torch-bare"), tmp_path / "checkpoint-best")
    (tmp_path / "params.json").write_text('{"title": "my project"}')
    assert only(read_checkpoint(file)).config_kind is None


def test_a_bare_1_13_checkpoint_has_its_config_in_the_metadata(copy_case):
    policy = only(read_checkpoint(copy_case("1.13.0-pg-tf-bare")))
    assert (policy.config_source, policy.config["framework"]) == (".tune_metadata", "tf")
    assert (policy.class_name.rpartition(".")[2], policy.action_space) == ("PGTFPolicy", Discrete(2))


def test_multi_agent_spaces_come_from_the_pickled_params(copy_case):
    policies = read_checkpoint(copy_case("1.4.1-dqn-tf-multiagent")).policies
    assert [policy.action_space.n for policy in policies.values()] == [3, 4] * 3
    assert [policy.observation_space.shape for policy in policies.values()] == [
        (5,),
        (5,),
        (6,),
        (6,),
        (7,),
        (7,),
    ]
    assert not any("_optimizer_variables" in name for policy in policies.values() for name in policy.weights)


def test_eager_weights_are_a_list_and_the_flattened_space_is_kept_apart(copy_case):
    policy = only(read_checkpoint(copy_case("1.13.0-ppo-tf2-dict-obs")))
    assert [array.shape for array in policy.weights[:3]] == [(17, 32), (32,), (17, 32)]
    assert (type(policy.observation_space), policy.model_observation_space.shape) == (Dict, (17,))


def test_es_has_a_vector_and_a_filter(copy_case):
    policy = only(read_checkpoint(copy_case("1.13.0-es-tf-pendulum")))
    assert (policy.weights.shape, policy.filter.count, policy.filter.clip) == ((945,), 2400, None)


@pytest.mark.parametrize(
    "part", ["", "algorithm_state.pkl", "policies", "policies/default_policy/policy_state.pkl"]
)
def test_any_part_of_a_checkpoint_finds_the_filter_that_only_the_algorithm_keeps(copy_case, part):
    checkpoint = read_checkpoint(locate(copy_case("2.1.0-ppo-tf-meanstd") / part))
    assert (only(checkpoint).filter.count, checkpoint.iteration) == (441, 2)


def test_a_policys_folder_picks_that_policy(copy_case, tmp_path):
    root = copy_case("2.3.1-ppo-torch-multi-agent")
    first, second, *_ = read_checkpoint(root).policies.items()
    assert list(read_checkpoint(locate(root / "policies" / second[0])).policies) == [second[0]]
    renamed = shutil.copy(root / "policies" / first[0] / "policy_state.pkl", tmp_path / "best.pkl")
    assert only(read_checkpoint(renamed)).config["model"] == first[1].config["model"]


def test_marker_files_are_not_needed_and_their_paths_are_not_followed(copy_case, tmp_path):
    root = copy_case("2.9.3-ppo-torch-msgpack")
    (tmp_path / "elsewhere").write_bytes(b"not this")
    (root / "rllib_checkpoint.json").write_text(json.dumps({"state_file": str(tmp_path / "elsewhere")}))
    expected = only(read_checkpoint(root))
    for marker in root.rglob("rllib_checkpoint.json"):
        marker.unlink()
    policy = only(read_checkpoint(locate(root)))
    np.testing.assert_equal(policy.weights, expected.weights)
    assert short_names(policy.observation_connectors)[0] == "ObsPreprocessorConnector"


def test_an_actor_handle_is_counted_once(copy_case):
    assert read_checkpoint(copy_case("2.9.3-ppo-torch-actor-handle")).ignored["actor handle"] == 1


@pytest.mark.parametrize("name", ["2.40.0-ppo-torch-mean-std-filter", "2.61.0-ppo-torch-no-local-runner"])
@pytest.mark.parametrize("part", ["", "learner_group/learner/rl_module/default_policy"])
def test_a_module_comes_with_its_connectors(copy_case, name, part):
    policy = only(read_checkpoint(locate(copy_case(name) / part)))
    first = policy.observation_connectors[0]
    assert short_names([first]) == ["MeanStdFilter"]
    assert first.filters[None].means[0].shape == policy.observation_space.shape
    assert first.filters[None].clip == first.arguments["clip_by_value"]
    assert "NormalizeAndClipActions" in short_names(policy.action_connectors)
    assert (policy.config["framework"], policy.model_config["fcnet_activation"]) == ("torch", "tanh")


def test_multi_agent_modules_have_spaces_by_agent(copy_case):
    checkpoint = read_checkpoint(copy_case("2.61.0-ppo-torch-multi-agent"))
    assert checkpoint.agent_spaces["light"] == (Box((3,)), Discrete(4))
    assert checkpoint.policies["signal"].model_action_space == Discrete(4)
    assert checkpoint.policies["signal"].observation_space is None


@pytest.mark.parametrize("part", ["", "learner", "learner/rl_module"])
def test_modules_apart_from_their_algorithm(copy_case, tmp_path, part):
    moved = shutil.move(copy_case("2.61.0-ppo-torch-multi-agent") / "learner_group" / part, tmp_path / "kept")
    checkpoint = read_checkpoint(locate(moved))
    assert (list(checkpoint.policies), checkpoint.ray_version) == (["driver", "signal"], "2.61.0")
    assert checkpoint.policies["driver"].observation_connectors is None


@pytest.mark.parametrize("form", ["by name", "tar"])
def test_a_checkpoint_packed_into_one_pickle(copy_case, tmp_path, form):
    file = copy_case("1.13.0-pg-tf-bare")
    if form == "tar":
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(file.parent, "")
        packed = {"fs_checkpoint": buffer.getvalue()}
    else:
        packed = {
            "checkpoint_name": file.name,
            "data": {f.name: f.read_bytes() for f in file.parent.iterdir()},
        }
    (folder := tmp_path / "air").mkdir()
    (folder / "dict_checkpoint.pkl").write_bytes(pickle.dumps(packed))
    policy, expected = only(read_checkpoint(locate(folder))), only(read_checkpoint(file))
    np.testing.assert_equal(policy.weights, expected.weights)
    assert policy.config["model"] == expected.config["model"]


def test_reading_takes_the_files_size_in_memory_once(tmp_path):
    worker = {"filters": {}, "state": {"default_policy": {f"w{n}": np.ones((500, 500)) for n in range(8)}}}
    (file := tmp_path / "checkpoint-1").write_bytes(pickle.dumps({"worker": pickle.dumps(worker, 3)}, 3))
    tracemalloc.start()
    try:
        assert len(only(read_checkpoint(file)).weights) == 8
        assert tracemalloc.get_traced_memory()[1] < 1.1 * file.stat().st_size
    finally:
        tracemalloc.stop()
