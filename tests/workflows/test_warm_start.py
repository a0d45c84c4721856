import shutil
from contextlib import contextmanager, suppress

import gymnasium
import numpy as np
import pytest
import safetensors.numpy

import rlexport
from rlexport.workflows.warm_start.source import match_constants, read_source
from tests.cases import CARTPOLE, Case, all_cases, assert_same
from tests.clusters import local_ray

pytestmark = pytest.mark.filterwarnings("ignore")  # Ray's own.
DEFAULTS, FILTERED = "1.7.0-ppo-tf-defaults", "2.1.0-ppo-tf-meanstd"


def test_the_spec_records_what_format_1_leaves_in_the_graph(converted):
    compared = set()
    for case in filter(lambda case: case.converts_plainly, all_cases()):
        for name in converted(case.name).spec["policies"]:
            with suppress(rlexport.Error):  # No warm start covers it.
                source = read_source(converted(case.name), name)
                matched = match_constants(source.policy._runner.bundle.graphs["act"])
                recorded = dict(source.constants)
                if "support" not in source.weights:  # Only with atoms does the axis matter.
                    for constants in (matched, recorded):
                        constants.pop("dueling_centres_actions", None)
                else:
                    recorded.setdefault("dueling_centres_actions", 0)
                assert recorded == pytest.approx(matched), case.name
                compared |= recorded.keys()
    assert compared == {"filter_clip", "log_std_clip", "dueling_centres_actions"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("1.13.0-es-tf-pendulum", "the algorithm 'ES'"),
        ("2.61.0-bc-torch-cartpole", "the algorithm 'BC'"),
        ("1.7.0-ppo-tf-lstm-prev", "memory of earlier steps .*lstm"),
        ("2.61.0-ppo-torch-old-stack-atari", "a convolutional network"),
        ("1.4.1-sac-torch-bounds", "clipped to Box"),
    ],
)
def test_the_rest_is_refused_by_name(converted, name, cause):
    with pytest.raises(rlexport.Error, match=cause) as refusal:
        rlexport.warm_start_config(converted(name))
    assert refusal.value.code == "unsupported"


def test_another_family_is_refused(cartpole):
    with pytest.raises(rlexport.Error, match="PPO or APPO or IMPALA, not 'DQN'"):
        rlexport.warm_start_config(cartpole, algorithm="DQN")


def test_only_an_algorithm_is_taken(cartpole):
    with pytest.raises(rlexport.Error, match="a built RLlib Algorithm"):
        rlexport.warm_start({"lr": 0.1}, cartpole)


def test_a_filter_needs_its_count(converted, tmp_path):
    folder = shutil.copytree(converted(FILTERED), tmp_path / "copy")
    (folder / "training.safetensors").unlink()
    with pytest.raises(rlexport.Error, match=r"training\.safetensors is missing"):
        rlexport.warm_start_config(folder)


@pytest.fixture(scope="module")
def cluster():
    with local_ray(cpus=4):
        yield


def noise_env(policy):
    spaces = policy.observation_space, policy.action_space

    class Noise(gymnasium.Env):
        def __init__(self, config=None):
            self.observation_space, self.action_space = spaces

        def reset(self, **_):
            self.steps = 0
            return self.observation_space.sample(), {}

        def step(self, action):
            self.steps += 1
            return self.observation_space.sample(), 1.0, self.steps == 10, False, {}

    return Noise


def config_for(artifact, **options):
    config = rlexport.warm_start_config(artifact, **options)
    config.environment(noise_env(rlexport.load(artifact)))
    return config.env_runners(num_env_runners=0).learners(num_learners=0)


@contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def learner_state(algorithm, module="default_policy"):
    return algorithm.learner_group.get_weights()[module]


def assert_saved_like(algorithm, case, folder):
    """RLlib's own checkpoint of the algorithm must give the answers that the old release recorded."""
    artifact = rlexport.convert(algorithm.save_to_path(folder / "saved"), folder / "again")
    case.assert_matches(rlexport.load(artifact))


@pytest.mark.slow
def test_a_tensorflow_policy_of_2021_goes_on_in_torch(cluster, converted):
    import torch

    artifact = converted(DEFAULTS)
    config = rlexport.warm_start_config(artifact).env_runners(num_env_runners=0).debugging(seed=0)
    config.training(train_batch_size_per_learner=800, num_epochs=2)
    steps = [step for episode in Case(DEFAULTS).episodes() for step in episode]
    batch = {"obs": torch.tensor(np.stack([step["obs"] for step in steps]))}

    def logits(algorithm):
        return algorithm.get_module().forward_inference(batch)["action_dist_inputs"].detach().numpy()

    with built(config) as algorithm:
        (lost,) = rlexport.warm_start(algorithm, artifact)
        assert "optimizer state" in lost
        before = logits(algorithm)
        assert_same(before, [step["dist_inputs"] for step in steps])
        result = algorithm.train()
        assert result["env_runners"]["episode_return_mean"] > 100  # A new policy gets about 20.
        assert not np.allclose(logits(algorithm), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("0.7.3-ppo-tf-meanstd", None),
        ("0.7.3-dqn-tf-dueling", None),
        ("1.4.1-ppo-torch-continuous", "IMPALA"),
        ("1.13.0-ppo-tf2-dict-obs", "APPO"),
        ("2.40.0-dqn-torch-distributional", None),
        ("2.61.0-ppo-torch-dict-actions", None),
        ("2.61.0-ppo-torch-mean-std-filter", None),
        ("2.61.0-sac-torch-pendulum", None),
    ],
)
def test_the_algorithm_answers_as_the_old_release_did(cluster, converted, tmp_path, name, algorithm):
    with built(config_for(converted(name), algorithm=algorithm)) as started:
        rlexport.warm_start(started, converted(name))
        assert_saved_like(started, Case(name), tmp_path)
        module = started.learner_group._learner.module["default_policy"]
        for online, target in getattr(module, "get_target_network_pairs", list)():
            assert all((a == b).all() for a, b in zip(online.parameters(), target.parameters(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("local", [True, False])
def test_every_runner_gets_weights_and_filter(cluster, converted, local):
    from ray.rllib.utils.filter import RunningStat

    artifact = converted(FILTERED)
    config = config_for(artifact).env_runners(num_env_runners=1, create_local_env_runner=local)
    config.training(train_batch_size_per_learner=128, num_epochs=1).evaluation(evaluation_interval=100)
    stored = safetensors.numpy.load_file(artifact.path / "training.safetensors")
    count, first = (
        stored["default_policy/filter.count"],
        rlexport.load(artifact).weights["actor.encoder.0.weight"],
    )

    def states(*groups):
        for state in [
            state for group in groups for state in group.foreach_env_runner(lambda runner: runner.get_state())
        ]:
            (statistics,) = state["env_to_module_connector"]["MeanStdFilter"][None]["running_stats"]
            yield state["rl_module"], RunningStat.from_state(statistics)

    with built(config) as algorithm:
        rlexport.warm_start(algorithm, artifact)
        found = list(states(algorithm.env_runner_group, algorithm.eval_env_runner_group))
        assert len(found) >= 2
        for weights, statistics in found:
            np.testing.assert_array_equal(weights["encoder.actor_encoder.net.mlp.0.weight"], first)
            np.testing.assert_array_equal(statistics.mean, stored["default_policy/filter.mean"])
            assert statistics.n == count
        algorithm.train()
        for _, statistics in states(algorithm.env_runner_group):  # Neither forgotten nor counted twice.
            assert count + 128 <= statistics.n < count + 200


@pytest.mark.slow
def test_old_sac_critics_give_the_same_q_values(cluster, converted):
    import torch

    artifact = converted("1.7.0-sac-tf-pendulum")
    stored = safetensors.numpy.load_file(artifact.path / "training.safetensors")
    inputs = np.random.default_rng(0).uniform(-1, 1, (16, 4)).astype(np.float32)
    batch = {"obs": torch.tensor(inputs[:, :3]), "actions": torch.tensor(inputs[:, 3:])}
    config = config_for(artifact).training(num_steps_sampled_before_learning_starts=20)
    config.reporting(min_sample_timesteps_per_iteration=30, min_time_s_per_iteration=0)
    with built(config) as algorithm:
        with pytest.warns(UserWarning, match="leaves out the tanh"):
            rlexport.warm_start(algorithm, artifact)
        module = algorithm.learner_group._learner.module["default_policy"]
        for copy, name in enumerate(["qf", "qf_twin"], 1):
            expected = inputs
            for layer in ("1", "2", "out"):
                prefix = f"default_policy/rllib/default_policy/fc_{layer}_{copy}"
                expected = expected @ stored[f"{prefix}/kernel"] + stored[f"{prefix}/bias"]
                expected = expected if layer == "out" else np.maximum(expected, 0)
            for prefix in (name, f"target_{name}"):
                found = getattr(module, prefix)(getattr(module, f"{prefix}_encoder")(batch)["encoder_out"])
                assert_same(found.detach().numpy(), expected)
        assert config.initial_alpha == pytest.approx(
            np.exp(stored["default_policy/rllib/default_policy/log_alpha"])
        )
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["qf_loss"])


@pytest.mark.slow
def test_critics_that_do_not_fit_are_reported(cluster, converted):
    artifact = converted("2.61.0-sac-torch-pendulum")
    config = config_for(artifact)
    with built(config) as algorithm:
        rlexport.warm_start(algorithm, artifact)
        stored = safetensors.numpy.load_file(artifact.path / "training.safetensors")
        name = "qf_twin_encoder.output_layer.weight"
        np.testing.assert_array_equal(learner_state(algorithm)[name], stored[f"default_policy/rllib/{name}"])
    config.rl_module(model_config={**config.model_config, "fusionnet_hiddens": [7]})
    with built(config) as algorithm, pytest.warns(UserWarning, match="The critics start afresh"):
        rlexport.warm_start(algorithm, artifact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (
            lambda c: c.rl_module(model_config={**c.model_config, "fcnet_activation": "relu"}),
            "fcnet_activation='tanh'",
        ),
        (
            lambda c: c.rl_module(model_config={**c.model_config, "fcnet_hiddens": [8]}),
            r"fcnet_hiddens=\[32, 24\]",
        ),
        (
            lambda c: c.rl_module(model_config={**c.model_config, "vf_share_layers": True}),
            "vf_share_layers=False",
        ),
        (lambda c: c.environment(normalize_actions=False), "normalize_actions=True"),
        (lambda c: c.env_runners(env_to_module_connector=None), "the connector MeanStdFilter"),
        (lambda c: c.environment("CartPole-v1"), "observation space"),
    ],
)
def test_a_config_that_would_act_otherwise_changes_nothing(cluster, converted, change, advice):
    with built(change(config_for(converted(FILTERED)))) as algorithm:
        before = {name: array.copy() for name, array in learner_state(algorithm).items()}
        with pytest.raises(rlexport.Error, match=advice) as refusal:
            rlexport.warm_start(algorithm, converted(FILTERED))
        assert refusal.value.code == "mismatch"
        np.testing.assert_equal(dict(learner_state(algorithm)), before)


@pytest.mark.slow
def test_one_module_of_a_multi_agent_algorithm(cluster, converted, tmp_path):
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.env.multi_agent_env import make_multi_agent

    artifact = converted(FILTERED)
    config = config_for(artifact).environment(
        make_multi_agent(noise_env(rlexport.load(artifact))), env_config={"num_agents": 2}
    )
    config.multi_agent(policies={"new", "old"}, policy_mapping_fn=lambda agent, *_: ["new", "old"][agent])
    config.env_runners(
        env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True, clip_by_value=np.inf)
    )
    with built(config) as algorithm:
        other = {name: array.copy() for name, array in learner_state(algorithm, "new").items()}
        with pytest.raises(rlexport.Error, match="set `module` to one of"):
            rlexport.warm_start(algorithm, artifact)
        rlexport.warm_start(algorithm, artifact, module="old")
        np.testing.assert_equal(dict(learner_state(algorithm, "new")), other)
        saved = algorithm.save_to_path(tmp_path / "saved")
        again = rlexport.convert(saved, tmp_path / "again", policies="old", agents={1: "old"})
        Case(FILTERED).assert_matches(rlexport.load(again))


@pytest.mark.slow
def test_a_callback_can_do_it(cluster, cartpole, tmp_path):
    config = config_for(cartpole)
    config.callbacks(on_algorithm_init=lambda algorithm, **_: rlexport.warm_start(algorithm, cartpole.path))
    with built(config) as algorithm:
        assert_saved_like(algorithm, Case(CARTPOLE), tmp_path)
