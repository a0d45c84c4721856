import json
import logging
import pickle
import random
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlexport
from tests.cases import Case, run_cli
from tests.servers import serving
from tests.workflows import envs

ROOT = Path(__file__).parents[2]
ENVS = "tests.workflows.envs"
WEAK = "2.61.0-ppo-torch-grid-search"
LSTM = "2.61.0-ppo-torch-lstm-prev-action-reward"
TEAM = "2.61.0-ppo-torch-multi-agent"


def by_hand(policy, env, seeds, explore=False):
    returns = []
    for seed in seeds:
        episode = policy.episode(explore=explore, seed=seed if explore else None)
        observation, reward, total, done = env.reset(seed=seed)[0], None, 0.0, False
        while not done:
            observation, reward, *ends, _ = env.step(episode.act(observation, reward))
            total, done = total + reward, any(ends)
        returns.append(total)
    return returns


def refusal(*arguments, **options):
    with pytest.raises(rlexport.Error) as caught:
        rlexport.evaluate(*arguments, **options)
    return f"{caught.value.code}: {caught.value}"


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize("copies", [1, 3])
def test_returns_are_those_of_a_plain_loop(converted, explore, copies):
    expected = by_hand(rlexport.load(converted(WEAK)), gymnasium.make("CartPole-v1"), range(7, 12), explore)
    result = rlexport.evaluate(
        converted(WEAK), "CartPole-v1", episodes=5, seed=7, envs=copies, explore=explore
    )
    assert result.returns == result.lengths == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize(
    ("episodes", "t"), [(2, 12.7062), (5, 2.7764), (6, 2.5706), (10, 2.2622), (101, 1.9840)]
)
def test_the_interval_is_students(cartpole, episodes, t):
    result = rlexport.evaluate(cartpole, envs.Walk, env_config={"global_noise": True}, episodes=episodes)
    margin = t * np.std(result.returns, ddof=1) / episodes**0.5
    assert np.subtract(result.ci95, np.mean(result.returns)) == pytest.approx([-margin, margin], rel=2e-4)


def test_every_way_to_give_the_policy_and_the_environment(converted, tmp_path):
    artifact = converted(WEAK)
    expected = rlexport.evaluate(artifact, "CartPole-v1", episodes=2).returns
    archive = shutil.make_archive(tmp_path / "packed", "zip", artifact)
    policy = pickle.loads(pickle.dumps(rlexport.load(artifact)))
    for source, env in [
        (archive, gymnasium.make("CartPole-v1")),
        (policy, lambda config: gymnasium.make("CartPole-v1")),
        (policy, "gymnasium.envs:CartPole-v1"),
        (policy, "gymnasium.envs.classic_control:CartPoleEnv"),
        (policy, f"{ENVS}:OldCartPole"),
        (policy, f"{envs.__file__}:OldCartPole"),
    ]:
        assert rlexport.evaluate(source, env, episodes=2).returns == expected


@pytest.mark.slow
def test_a_served_policy(converted):
    options = {"env_config": {"size": 5, "actions": gymnasium.spaces.Discrete(3)}, "envs": 2, "explore": True}
    with serving(converted(LSTM).path) as server:
        remote = rlexport.evaluate(rlexport.connect(server.url), envs.Walk, **options)
    assert remote == rlexport.evaluate(converted(LSTM), envs.Walk, **options)


@pytest.mark.parametrize(
    "name",
    [LSTM, "1.7.0-ppo-tf-lstm-prev", "2.61.0-ppo-torch-frame-stacking", "2.9.3-ppo-torch-nested-actions"],
)
def test_batched_episodes_get_rllibs_actions(converted, name):
    policy, recorded = rlexport.load(converted(name)), Case(name).episodes()
    config = {"case": name, "spaces": (policy.observation_space, policy.action_space)}
    result = rlexport.evaluate(policy, envs.Replay, env_config=config, episodes=5, envs=3)
    assert result.lengths == [len(recorded[seed % len(recorded)]) for seed in range(5)]


def test_agents_that_take_turns_keep_their_own_memory_and_rewards(converted):
    steps = Case(LSTM).episodes()[0]
    result = rlexport.evaluate(
        converted(LSTM), envs.TakingTurns, env_config={"case": LSTM}, episodes=2, envs=2
    )
    assert result.lengths == [2 * len(steps)] * 2
    assert result.mean_return == pytest.approx(2 * sum(step["reward"] for step in steps[1:]))
    assert result.agents == {"0": "default_policy", "1": "default_policy"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"agents": {"car_*": "driver", "light": "signal"}},
        {"agents": {"light": "signal"}, "policy": "driver"},
        {"agents": lambda agent: "signal" if agent == "light" else "driver"},
    ],
)
def test_a_parallel_environment(converted, options):
    result = rlexport.evaluate(converted(TEAM), envs.Crossing, episodes=3, envs=2, **options)
    assert (result.returns, result.lengths) == ([40] * 3, [5] * 3)
    assert result.agents == {"car_0": "driver", "car_1": "driver", "light": "signal"}
    parts = {name: (part.mean_return, part.info["pay"]["mean"]) for name, part in result.policies.items()}
    assert parts == {"driver": (10, 2), "signal": (20, 10)}


def test_a_wrong_or_missing_map_is_named(converted):
    team = converted(TEAM)
    assert "agent 'light' does not fit the policy 'driver'" in refusal(team, envs.Crossing, policy="driver")
    assert "no agent 'lihgt'" in refusal(team, envs.Crossing, agents={"lihgt": "signal"})
    assert "no policy 'lamp'" in refusal(team, envs.Crossing, agents={"light": "lamp"})
    assert "--agent AGENT=POLICY" in refusal(team, envs.TakingTurns, env_config={"case": LSTM})
    assert "several policies" in refusal(team, "CartPole-v1")


def test_the_cap_and_the_info_fields(cartpole, caplog):
    result = rlexport.evaluate(cartpole, envs.Walk, env_config={"length": 10**9}, episodes=1, max_steps=9)
    assert (result.lengths, result.capped, result.ci95) == ([9], 1, None)
    assert result.info == {"steps": {"mean": 5, "last": 9}, "deep/won": {"mean": 1, "last": 1}}
    assert "cut off at 9 steps" in caplog.text
    assert rlexport.evaluate(cartpole, envs.Walk, env_config={"length": 9}, max_steps=9).capped == 0


def test_the_callers_generators_are_left_alone(cartpole):
    draws = []
    for play in (False, True):
        random.seed(1), np.random.seed(1)
        if play:
            rlexport.evaluate(cartpole, envs.Walk, env_config={"global_noise": True})
        draws.append((random.random(), np.random.rand()))
    assert draws[0] == draws[1]


def test_returns_are_identical_however_the_work_is_spread(converted):
    artifact = converted("2.61.0-sac-torch-pendulum")
    config = {"size": 3, "actions": gymnasium.spaces.Box(-2, 2, (1,)), "global_noise": True}
    here, spread = (
        rlexport.evaluate(artifact, lambda _: envs.Walk(config), episodes=50, workers=workers)
        for workers in (0, 3)
    )
    assert here == spread
    assert len(set(here.returns)) == 50


def test_another_python_hosts_the_environment(converted, monkeypatch, caplog):
    monkeypatch.chdir(ROOT)
    assert rlexport.evaluate(converted(TEAM), f"{ENVS}:Crossing", python=sys.prefix) == rlexport.evaluate(
        converted(TEAM), envs.Crossing
    )
    caplog.set_level(logging.INFO)
    options = {"env_config": {"trouble": "talks", "global_noise": True}, "episodes": 4, "envs": 2}
    hosted = rlexport.evaluate(
        converted(WEAK), f"{ENVS}:Troubled", python=sys.executable, workers=1, **options
    )
    assert "[worker 1] 100% of episode 3" in caplog.text
    assert hosted == rlexport.evaluate(converted(WEAK), envs.Troubled, **options)


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        ("Acrobot-v1", {}, "its action is Discrete(3), and the policy's is Discrete(2)"),
        (envs.Walk, {"env_config": {"size": 5}}, "its observation is Box(-inf, inf, (5,), float32)"),
        (envs.Nested, {}, "mismatch: The environment does not fit"),
        ("CartPol-v1", {}, "Did you mean: `CartPole`?"),
        ("no_such_module:make", {}, "not-found: There is no module 'no_such_module'"),
        ("missing.py:make", {}, "not-found: The environment's file 'missing.py'"),
        (lambda: 3, {}, "gave a int"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "--envs N makes the copies"),
        (lambda env=envs.OldCartPole(): env, {"envs": 2}, "same environment each time"),  # noqa: B008
        ("CartPole-v1", {"env_config": {"gravity": 1}}, "unexpected keyword argument 'gravity'"),
        (envs.Troubled, {"env_config": {"trouble": "nan-reward"}}, "gave the reward nan"),
        (envs.Troubled, {"env_config": {"trouble": "nan-observation"}}, "holds NaN"),
        (envs.Troubled, {"env_config": {"trouble": "dies"}, "workers": 1}, "Worker 1 ended with status 7"),
        ("CartPole-v1", {"episodes": 0}, "episodes must be a whole number from 1"),
        ("CartPole-v1", {"seed": -1}, "seed must be"),
        ("CartPole-v1", {"python": "/no/such/python"}, "neither a Python executable"),
        (envs.Walk, {"python": sys.executable}, "name the environment"),
        (None, {}, "env must be"),
    ],
)
def test_refusals(cartpole, env, options, expected):
    assert expected in refusal(cartpole, env, **options)


def test_other_action_bounds_are_refused(converted):
    config = {"size": 3, "actions": gymnasium.spaces.Box(-1, 1, (1,))}
    message = refusal(converted("2.61.0-sac-torch-pendulum"), envs.Walk, env_config=config)
    assert "action is Box(-1, 1, (1,), float32), and the policy's is Box(-2, 2" in message


@pytest.mark.parametrize("workers", [0, 2])
def test_the_command_keeps_its_json_apart_from_what_the_environment_says(cartpole, tmp_path, workers):
    (tmp_path / "config.json").write_text('{"trouble": "talks", "length": 2}\r\n', encoding="utf-8-sig")
    options = ["--env-config", tmp_path / "config.json", "--episodes", 4, "--log-level", "INFO", "--json"]
    done = run_cli(
        "eval", cartpole.path, "--env", f"{ENVS}:Troubled", *options, "--workers", workers, cwd=ROOT
    )
    result = json.loads(done.stdout)
    assert (
        result["returns"]
        == rlexport.evaluate(cartpole, envs.Walk, env_config={"length": 2}, episodes=4).returns
    )
    assert (result["mean_return"], result["mean_length"]) == (np.mean(result["returns"]), 2)
    assert done.stderr.count("printed by C") == done.stderr.count("100% of episode") == 8
    assert done.stderr.count("INFO simulator: [worker ") == (8 if workers else 0)
    assert "a detail" not in done.stderr
    assert "\x1b" not in done.stderr


def test_the_command_shows_a_workers_traceback(cartpole):
    options = ["--env", f"{ENVS}:Troubled", "--env-config", "{'trouble': 'raises'}", "--workers", 1]
    done = run_cli("eval", cartpole.path, *options, cwd=ROOT)
    assert done.returncode == 1
    assert "[worker 1] The environment failed in step 1 of the episode with the seed 3" in done.stderr
    assert 'raise ZeroDivisionError("the simulator broke")' in done.stderr
    assert "arena.py" not in done.stderr


@pytest.mark.slow
def test_the_command_reports_each_policy(converted):
    options = ["--env", f"{ENVS}:Crossing", "--agent", "car_*=driver"]
    lines = run_cli("eval", converted(TEAM).path, *options, cwd=ROOT).stdout.splitlines()
    assert "mean return     40 (95% CI 40 to 40)" in lines
    assert " ".join(lines[-2].split()) == "driver 10 (95% CI 10 to 10) car_0, car_1"


@pytest.mark.parametrize("frozen", [False, True])
def test_a_wrapper_that_is_still_learning_is_warned_of(cartpole, caplog, frozen):
    def make():
        env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        env.update_running_mean = not frozen
        return gymnasium.wrappers.RecordEpisodeStatistics(env)

    rlexport.evaluate(cartpole, make, episodes=2, envs=2)
    assert caplog.text.count("NormalizeObservation is still learning") == (0 if frozen else 1)
