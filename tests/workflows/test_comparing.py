import copy
import json
import os
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import gymnasium
import msgspec
import numpy as np
import pytest

import rlexport
from rlexport.formats.codecs import encode_json
from rlexport.formats.recording import Step
from rlexport.formats.spaces import Box, Dict, Discrete, MultiDiscrete
from rlexport.formats.spec import Assumption
from tests.built import artifact_of, linear_ir, linear_policy
from tests.cases import Case, run_cli
from tests.contract.kinds import (
    DQN,
    FRAMES,
    LSTM,
    MULTI_AGENT,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    SAC,
    refused,
)
from tests.workflows import envs

ROOT = Path(__file__).parents[2]
WEAK = "2.61.0-ppo-torch-grid-search"
OTHER_LSTM = "1.7.0-ppo-tf-lstm-prev"  # With the spaces of LSTM, like ATTENTION.
ATTENTION = "2.1.0-ppo-torch-attention"
LINE = Box((1,))
MARKUP = '</title><script>alert(1)</script><img src="x">\x1b[2J'


def step(observation, action=0, **fields):
    usual = {"time": 1.8e9, "model": "model", "version": "1", "artifact": "", "policy": "default_policy"}
    return Step(observation=observation, action=action, **{**usual, **fields})


def record(folder, *files):
    folder.mkdir(exist_ok=True)
    for at, steps in enumerate(files):
        lines = (encode_json(msgspec.structs.asdict(item)) + b"\n" for item in steps)
        (folder / f"steps-{at}.jsonl").write_bytes(b"".join(lines))
    return folder


def rllib_steps(name, policy="default_policy", **fields):
    """What RLlib played, as a server would have recorded it."""
    return [
        step(
            item["obs"],
            item["action"],
            reward=item["reward"],
            policy=policy,
            episode=f"e{at}",
            step=number,
            **fields,
        )
        for at, episode in enumerate(Case(name).episodes(policy))
        for number, item in enumerate(episode)
    ]


def random_episodes(lengths):
    """With the spaces of LSTM, and actions that no policy chose."""
    rng = np.random.default_rng(0)
    return [
        [
            step(
                rng.normal(size=5) * 3,
                int(rng.integers(3)),
                reward=rng.normal(),
                episode=f"e{at}",
                step=number,
            )
            for number in range(length)
        ]
        for at, length in enumerate(lengths)
    ]


def by_hand(artifact, episodes):
    """Each step's probabilities. A mask makes the policy remember the recorded action."""
    policy, rows = rlexport.load(artifact), []
    for steps in episodes:
        episode = policy.episode()
        for item in steps:
            rows.append(np.exp(copy.copy(episode).decide(item.observation, item.reward).dist_inputs))
            episode.act(item.observation, item.reward, action_mask=np.eye(3)[item.action])
    return np.array(rows) / np.sum(rows, axis=1, keepdims=True)


def threshold(at, **facts):
    """A policy that takes action 1 for an observation above `at`."""
    return linear_ir(LINE, Discrete(2), [0, -at], slope=[0, 1], **facts)


@pytest.fixture
def pair(tmp_path):
    """They disagree on observations between 0 and 1."""
    return [artifact_of(tmp_path / name, {"default_policy": threshold(at)}) for at, name in enumerate("ab")]


@pytest.fixture
def quarter(tmp_path):
    """A recording, on a quarter of which the pair disagrees."""
    steps = [step([x], request_id=f"r{at}") for at, x in enumerate([-3, -2, -1, 0.25, 0.5, 2, 3, 4])]
    return record(tmp_path / "recording", steps)


def test_specs_show_layers_assumptions_and_weights(cartpole, converted, tmp_path):
    same = rlexport.compare(cartpole, shutil.make_archive(tmp_path / "packed", "zip", cartpole))
    assert (same.differences, same.steps, same.agreement, same.passed) == ([], 0, None, True)

    guess = Assumption("It is tanh.", "--set x")
    plain = linear_policy(tmp_path / "plain", Box((4,)), Discrete(2), [0, 1], assumptions=[guess])
    result = rlexport.compare(cartpole, plain)
    found = {item.field: item for item in result.differences}
    assert {"observation", "network", "assumption", "weights"} <= found.keys() and "action" not in found
    assert (found["assumption"].old, found["network"].new) == ("", "2 outputs")
    assert not result.spaces_changed  # Only the observation's bounds differ.


def test_other_spaces_fail_a_replay_or_a_threshold(cartpole, converted, quarter):
    noted = rlexport.compare(cartpole, converted(SAC))
    assert noted.spaces_changed and noted.passed and "its observation is Box" in noted.notes[0]
    for options in {"on": quarter}, {"env": "CartPole-v1", "max_drop": 1000}:
        result = rlexport.compare(cartpole, converted(SAC), **options)
        assert (result.failures, result.agreement, result.returns) == (noted.notes, None, None)
    assert "NEW has no policy 'driver'." in rlexport.compare(converted(MULTI_AGENT), cartpole).notes


def test_agreement_and_the_worst_steps(pair, quarter):
    result = rlexport.compare(*pair, on=quarter)
    assert isinstance(result, rlexport.Comparison)
    assert (result.steps, result.agreement, result.recorded) == (8, 0.75, {"model/1": 8})
    part = result.policies["default_policy"]
    assert [(item.request_id, item.observation, item.old, item.new) for item in part.worst_steps] == [
        ("r4", [0.5], 1, 0),
        ("r3", [0.25], 1, 0),
    ]
    assert part.largest_difference == part.worst_steps[0].difference == pytest.approx(np.tanh(0.25))
    assert (part.measure, sum(part.histogram)) == ("probability", 8)
    assert rlexport.compare(*pair, on=quarter, min_agreement=0.75).passed
    assert "75% of its steps" in rlexport.compare(*pair, on=quarter, min_agreement=0.76).failures[0]


def test_the_worst_steps_are_kept_across_batches(pair, tmp_path):
    values = np.random.default_rng(0).permutation(np.arange(1, 2501) / 10_000).tolist()
    result = rlexport.compare(*pair, on=record(tmp_path / "long", [step([x]) for x in values]))
    worst = [item.observation[0] for item in result.policies["default_policy"].worst_steps]
    assert (result.steps, result.agreement) == (2500, 0)
    assert worst == pytest.approx(sorted(values, reverse=True)[:10])


@pytest.mark.parametrize("name", [DQN, FRAMES, LSTM, NESTED_ACTIONS, NESTED_OBSERVATIONS, SAC])
def test_an_artifact_agrees_with_itself(converted, tmp_path, name):
    steps = rllib_steps(name)
    result = rlexport.compare(converted(name), converted(name), on=record(tmp_path, steps), min_agreement=1)
    assert (result.steps, result.agreement, result.skipped, result.passed) == (len(steps), 1, {}, True)
    assert json.loads(json.dumps(result.to_dict()))["policies"]["default_policy"]["largest_difference"] == 0


@pytest.mark.parametrize("other", [OTHER_LSTM, ATTENTION])
def test_recurrent_policies_are_replayed_in_episode_order(converted, tmp_path, other):
    episodes = random_episodes([9, 4, 12, 1])
    steps = [item for episode in episodes for item in episode]
    mixed = [steps[at] for at in np.random.default_rng(1).permutation(len(steps))]
    result = rlexport.compare(converted(LSTM), converted(other), on=record(tmp_path, mixed[::2], mixed[1::2]))

    old, new = by_hand(converted(LSTM), episodes), by_hand(converted(other), episodes)
    chosen = np.stack([old.argmax(axis=1), new.argmax(axis=1)], axis=1)
    differences = np.take_along_axis(abs(old - new), chosen, axis=1).max(axis=1)
    assert 0 < result.agreement == np.mean(chosen[:, 0] == chosen[:, 1]) < 1
    part = result.policies["default_policy"]
    assert part.mean_difference == pytest.approx(differences.mean(), abs=1e-6)
    assert part.largest_difference == pytest.approx(differences.max(), abs=1e-6)
    assert result.notes == []


def test_a_policy_that_remembers_its_own_action_is_noted(converted, tmp_path):
    name = "2.61.0-ppo-torch-lagged-3"
    result = rlexport.compare(converted(name), converted(name), on=record(tmp_path, rllib_steps(name)))
    assert result.agreement == 1 and "NEW's policy 'default_policy' remembered its own" in result.notes[1]


def changed(steps, at, **fields):
    return [*steps[:at], msgspec.structs.replace(steps[at], **fields), *steps[at + 1 :]]


FAULTS = {
    "no-start": (lambda steps: steps[2:], 4, 0),
    "gap": (lambda steps: steps[:2] + steps[3:], 3, 2),
    "no-reward": (lambda steps: changed(steps, 4, reward=None), 2, 4),
    "fork": (lambda steps: steps + changed(steps, 3, observation=[0] * 5)[3:4], 4, 3),
    "no-state": (lambda steps: [step(item.observation, episode_id="mine") for item in steps], 6, 0),
    "retry": (lambda steps: steps + steps[2:3], 1, 6),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_steps_with_an_unknown_state_are_skipped_and_told(converted, tmp_path, caplog, cause):
    damage, skipped, kept = FAULTS[cause]
    whole, broken = random_episodes([5, 6])
    artifacts = converted(LSTM), converted(OTHER_LSTM)
    result = rlexport.compare(*artifacts, on=record(tmp_path / "damaged", whole, damage(broken)))
    assert (result.steps, result.skipped) == (5 + kept, {cause: skipped})
    assert (f"leaves out {skipped} of" in caplog.text) == (cause != "retry")
    assert f"{skipped} steps skipped" in repr(result)
    intact = rlexport.compare(*artifacts, on=record(tmp_path / "intact", whole, broken[:kept]))
    assert result.policies == intact.policies


def test_gaps_matter_only_where_either_has_a_memory(converted, tmp_path):
    plain = linear_policy(tmp_path / "plain", Box((5,)), Discrete(3), [0, 1, 0])
    recording = record(tmp_path / "tail", random_episodes([8])[0][1::2])
    result = rlexport.compare(plain, plain, on=recording)
    assert (result.steps, result.skipped) == (4, {})
    for artifacts in (plain, converted(LSTM)), (converted(LSTM), plain):
        with refused("mismatch", "None of the recording's 4 steps", "first step is missing"):
            rlexport.compare(*artifacts, on=recording)


def test_masks_apply_to_both(tmp_path):
    old = linear_policy(tmp_path / "old", LINE, MultiDiscrete((3, 2)), [2, 1, 0, 0, 1])
    new = linear_policy(tmp_path / "new", LINE, MultiDiscrete((3, 2)), [0, 1, 2, 0, 1])
    masks = [None, [0, 1, 0, 1, 1], [1, 1, 0, 1, 0]]
    recording = record(tmp_path / "masked", [step([0], [1, 1], action_mask=mask) for mask in masks])
    result = rlexport.compare(old, new, on=recording)
    worst = result.policies["default_policy"].worst_steps
    assert result.agreement == 1 / 3
    assert sorted((item.old, item.new) for item in worst) == [([0, 0], [1, 0]), ([0, 1], [2, 1])]
    json.dumps(result.to_dict(), allow_nan=False)


def test_continuous_parts_have_a_tolerance_and_keys_no_order(tmp_path):
    parts = {"move": Box((1,)), "fire": Discrete(2)}
    seen = {"b": LINE, "a": Discrete(2)}
    old = linear_policy(tmp_path / "old", Dict(seen), Dict(parts), [0, 1, 0.5, 0])
    new = linear_policy(
        tmp_path / "new", Dict(dict(sorted(seen.items()))), Dict(dict(sorted(parts.items()))), [0, 1, 0.75, 0]
    )
    recording = record(tmp_path / "nested", [step({"a": 1, "b": [2]})])
    (worst,) = rlexport.compare(old, new, on=recording).policies["default_policy"].worst_steps
    assert (worst.difference, worst.new) == (0.25, {"move": [0.75], "fire": 1})
    assert worst.observation == {"a": 1, "b": [2]}
    assert rlexport.compare(old, new, on=recording, tolerance=0.25).agreement == 1


def test_a_real_team_is_replayed_by_policy(converted, tmp_path):
    team = converted(MULTI_AGENT)
    cars, light = (
        rllib_steps(MULTI_AGENT, "driver", agent="car"),
        rllib_steps(MULTI_AGENT, "signal", agent="light"),
    )
    result = rlexport.compare(
        team, team, on=record(tmp_path / "all", cars, light, [step([0], policy="gone")])
    )
    assert {name: part.steps for name, part in result.policies.items()} == {
        "driver": len(cars),
        "signal": len(light),
    }
    assert (result.agreement, result.skipped) == (1, {"no-policy": 1})
    partial = rlexport.compare(team, team, on=record(tmp_path / "cars", cars))
    assert partial.notes == ["No step of the policy 'signal' was compared."]


def test_a_busy_policy_hides_no_other(tmp_path):
    old = artifact_of(tmp_path / "old", {"busy": threshold(0), "rare": threshold(0)})
    new = artifact_of(tmp_path / "new", {"busy": threshold(0), "rare": threshold(1)})
    recording = record(tmp_path / "steps", [step([0.5], policy=name) for name in ["busy"] * 99 + ["rare"]])
    result = rlexport.compare(old, new, on=recording, min_agreement=0.9)
    assert result.agreement == 0.99
    assert result.failures == [
        "The policy 'rare' has equal actions on 0% of its steps, below --min-agreement 0.9."
    ]


def test_an_agent_follows_its_new_policy_unless_the_caller_chose_one(tmp_path):
    def team(name, low, high):
        policies = {"low": threshold(0, agents=low), "high": threshold(1, agents=high), "spare": threshold(0)}
        return artifact_of(tmp_path / name, policies)

    steps = [
        step([0.5], agent=agent, policy=policy)
        for agent, policy in [("a", "low"), ("b", "low"), ("b", "spare")]
    ]
    result = rlexport.compare(
        team("old", ("a", "b"), ()), team("new", ("a",), ("b",)), on=record(tmp_path / "r", steps)
    )
    assert {name: part.agreement for name, part in result.policies.items()} == {
        "low": 1,
        "low to high": 0,
        "spare": 1,
    }


def test_choosing_among_models_and_versions(pair, tmp_path):
    steps = [step([0.5], model="a"), step([2], model="a", version="2"), step([0, 0], model="b")]
    recording = record(tmp_path / "steps", steps)
    with refused("bad-argument", "'a', 'b'", "--model"):
        rlexport.compare(*pair, on=recording)
    with refused("not-found", "only of 'a/1', 'a/2', 'b/1'"):
        rlexport.compare(*pair, on=recording, model="c")
    with refused("mismatch", "OLD can't take a step that 'b/1' answered", "shape (2,)"):
        rlexport.compare(*pair, on=recording, model="b")
    assert rlexport.compare(*pair, on=recording, model="a/2").agreement == 1
    served = changed(steps, 0, artifact=rlexport.load(pair[0]).artifact_id)
    assert rlexport.compare(*pair, on=record(recording, served)).recorded == {"a/1": 1, "a/2": 1}


def test_bad_recordings(pair, quarter, tmp_path):
    with refused("not-found", "serve --record"):
        rlexport.compare(*pair, on=tmp_path / "missing")
    with refused("not-found", "no steps yet"):
        rlexport.compare(*pair, on=record(tmp_path / "empty", []))
    with refused("mismatch", "step 0 of the episode 'e'", "allows nothing"):
        rlexport.compare(
            *pair, on=record(tmp_path / "mask", [step([0], action_mask=[0, 0], episode="e", step=0)])
        )
    with (quarter / "steps-0.jsonl").open("a") as file:
        print('{"time": 1', end="", file=file, flush=True)
        assert rlexport.compare(*pair, on=quarter).steps == 8  # A kill has cut the last line short.
        print(file=file)
    with refused("corrupt", "Line 9"):
        rlexport.compare(*pair, on=quarter)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_agreement": 0.9}, "needs steps"),
        ({"on": "x", "min_agreement": 90}, "from 0 to 1"),
        ({"on": "x", "max_drop": 1}, "give --env"),
        ({"env": "CartPole-v1", "max_drop": 1, "episodes": 1}, "2 or more"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"tolerance": float("inf")}, "finite"),
        ({"on": 3}, "path or URL"),
        ({"model": "a"}, "give --on"),
        ({"on": "x", "policy": "a"}, "give --env"),
        ({"episodes": 3}, "give --env"),
        ({"html": "spec.json"}, "ends in .html"),
    ],
)
def test_bad_options(cartpole, options, words):
    with refused("bad-argument", words):
        rlexport.compare(cartpole, cartpole, **options)


def test_a_report_that_cannot_be_written_is_refused_before_the_work(cartpole, tmp_path):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "file").write_text("mine")
    with refused("exists", "is a folder"):
        rlexport.compare(cartpole, "missing", html=tmp_path / "folder.html")
    with refused("io", "no writable folder"):
        rlexport.compare(cartpole, "missing", html=tmp_path / "file" / "report.html")


def test_returns_are_paired_by_seed(cartpole, converted):
    options = {"episodes": 5, "seed": 7, "max_steps": 200}
    old, new = (rlexport.evaluate(item, "CartPole-v1", **options) for item in (converted(WEAK), cartpole))
    result = rlexport.compare(converted(WEAK), cartpole, env="CartPole-v1", max_drop=0, **options)
    returns, differences = result.returns, np.subtract(new.returns, old.returns)
    assert (returns.seeds, returns.old, returns.new) == ([7, 8, 9, 10, 11], old.returns, new.returns)
    margin = 2.7764 * differences.std(ddof=1) / 5**0.5
    assert margin and returns.ci95 == pytest.approx(
        differences.mean() + np.array([-margin, margin]), rel=1e-3
    )
    assert result.passed == (returns.ci95[0] >= 0)


def test_without_a_recording_the_old_episodes_are_replayed(cartpole, converted):
    old, new, env, equal = (
        rlexport.load(converted(WEAK)),
        rlexport.load(cartpole),
        gymnasium.make("CartPole-v1"),
        [],
    )
    for seed in range(2):
        observation, ends = env.reset(seed=seed)[0], []
        while not any(ends):
            equal.append(old.act(observation) == new.act(observation))
            observation, _, *ends, _ = env.step(old.act(observation))
    result = rlexport.compare(converted(WEAK), cartpole, env="CartPole-v1", episodes=2)
    assert (result.steps, result.agreement) == (len(equal), np.mean(equal))


def test_workers_and_another_python_change_nothing(converted):
    artifacts = converted(LSTM), converted(OTHER_LSTM)
    config = {"size": 5, "actions": gymnasium.spaces.Discrete(3)}
    here = rlexport.compare(*artifacts, env=envs.Walk, env_config=config, episodes=3)
    there = rlexport.compare(*artifacts, env=envs.Walk, env_config=config, episodes=3, workers=1)
    assert (there.returns, there.policies) == (here.returns, here.policies) and not here.skipped
    team = converted(MULTI_AGENT)
    hosted = rlexport.compare(
        team, team, env="tests.workflows.envs:Crossing", episodes=2, python=sys.executable
    )
    assert {name: part.steps for name, part in hosted.policies.items()} == {"driver": 20, "signal": 4}


def test_a_drop_fails_unless_it_is_ruled_out(tmp_path):
    """In Walk, each step with action 1 earns 1."""
    always, never = (
        linear_policy(tmp_path / f"{bias}", Box((4,)), Discrete(2), [0, bias]) for bias in (1, -1)
    )
    low, high = rlexport.compare(always, never, env=envs.Walk).returns.ci95

    def failures(most):
        return " ".join(rlexport.compare(always, never, env=envs.Walk, max_drop=most).failures)

    assert "which is a drop" in failures(-high - 0.1)
    assert "does not rule out" in failures(-low - 0.1)
    assert failures(-low) == ""
    assert rlexport.compare(never, always, env=envs.Walk, max_drop=0).passed


class Paid(envs.Crossing):
    """The light earns its action, and the cars share the rest of 3."""

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        light = actions.get("light", 0)
        return (
            observations,
            {agent: light if agent == "light" else (3 - light) / 2 for agent in actions},
            *rest,
        )


def test_one_policys_drop_fails_although_the_sum_holds(tmp_path):
    def team(action):
        driver = linear_ir(Box((5,)), Box((3,)), [0, 0.25, -3, 0, 0, 0])
        signal = linear_ir(Box((3,)), Discrete(4), np.eye(4)[action])
        return artifact_of(tmp_path / str(action), {"driver": driver, "signal": signal})

    result = rlexport.compare(team(3), team(1), env=Paid, episodes=2, max_drop=1)
    parts = {name: part.mean_difference for name, part in result.returns.policies.items()}
    assert (result.returns.mean_difference, parts) == (0, {"driver": 2, "signal": -4})
    assert len(result.failures) == 1 and "policy 'signal' changes by -4" in result.failures[0]


def test_an_environment_that_fails_names_the_side(cartpole):
    with refused("code-failed", "With OLD", "the simulator broke"):
        rlexport.compare(cartpole, cartpole, env=envs.Troubled, env_config={"trouble": "raises"})


def test_the_command_prints_json_and_sets_its_status(pair, quarter):
    done = run_cli("compare", *pair, "--on", quarter, "--json", "--min-agreement", 0.9)
    printed = json.loads(done.stdout)
    assert printed == rlexport.compare(*pair, on=quarter, min_agreement=0.9).to_dict()
    assert (printed["steps"], printed["agreement"], printed["passed"], done.returncode) == (8, 0.75, False, 1)
    assert done.stderr.startswith("error (mismatch): The policy 'default_policy' has equal actions on 75%")


def test_the_command_prints_tables_and_keeps_stdout_clean(cartpole, converted, tmp_path):
    recording = record(tmp_path / "steps", rllib_steps(WEAK, episode_id=MARKUP))
    played = (
        "--env",
        "tests.workflows.envs:Troubled",
        "--env-config",
        '{"trouble": "talks"}',
        "--max-drop",
        100,
    )
    done = run_cli("compare", converted(WEAK).path, cartpole.path, "--on", recording, *played, cwd=ROOT)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Passed.")
    for words in "steps of model/1", "default_policy: weights", "worst steps", "new minus old":
        assert words in done.stdout
    assert "printed by" not in done.stdout and "\x1b" not in done.stdout


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path):
    """Of a failed comparison, with markup wherever a user's text goes."""
    old, new = (
        linear_policy(tmp_path / f"<b>{bias}", Box((4,)), Discrete(2), [0, bias], name=MARKUP)
        for bias in (1, -1)
    )
    steps = [step([0] * 4, policy=MARKUP, model=MARKUP, episode_id=MARKUP, agent=MARKUP, request_id=MARKUP)]
    path = tmp_path / "out" / "report.html"
    rlexport.compare(old, new, on=record(tmp_path / "steps", steps), env=envs.Walk, max_drop=0, html=path)
    return path


def test_the_report_is_one_file_in_which_names_stay_text(report):
    page = Page(report)
    assert os.listdir(report.parent) == ["report.html"]
    assert not {"script", "img", "b", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert (page.tags.count("svg"), page.tags.count("circle")) == (3, 20)
    assert "Failed." in page.text and MARKUP in page.text


def test_a_report_of_equal_artifacts_has_plots(cartpole, tmp_path):
    rlexport.compare(cartpole, cartpole, env=envs.Walk, episodes=1, html=tmp_path / "same.html")
    page = Page(tmp_path / "same.html")
    assert page.tags.count("svg") == 3 and "They have the same spaces" in page.text
