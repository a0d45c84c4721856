"""With --wrappers, an artifact acts on the bare environment as the plain one does on the wrapped."""

import json
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import rlexport
from rlexport.isolation.guest.envs.wrapping import without_wrappers
from rlexport.runtime.policy import Policy
from tests.cases import CARTPOLE, Case, assert_same, run_cli

REMEMBERS = "2.61.0-ppo-torch-lstm-prev-action-reward"
OLD_STACK = "1.7.0-ppo-tf-lstm-prev"


class Plant(gym.Env):
    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-3, 3, (4,))
        self.action_space, self.goal, self.sent = action_space or spaces.Discrete(2), np.zeros(4), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {"steps": 0}

    def step(self, action):
        self.steps += 1
        self.sent.append(action)
        reward = float(self.np_random.normal(0, 2))
        return self.observation_space.sample(), reward, self.steps == 12, False, {"steps": self.steps}


class AsTrained(gym.ObservationWrapper):
    """Resizes any Box to the space that a fixture was trained on."""

    def __init__(self, env, space):
        super().__init__(env)
        self.observation_space, self.size = space, spaces.flatdim(space)
        self.mix = np.random.default_rng(0).normal(size=(spaces.flatdim(env.observation_space), self.size))

    def observation(self, obs):
        flat = spaces.flatten(self.env.observation_space, obs)
        return spaces.unflatten(self.observation_space, np.tanh(flat @ self.mix / 9))


def fitted(env, converted, name=CARTPOLE):
    return AsTrained(env, rlexport.load(converted(name)).observation_space)


def assert_acts_alike(plain: Policy, folded: Policy, make, bare_of=lambda env: env.unwrapped):
    for seed in range(2):
        env, expected = make(), []
        (obs, _), reward, episode, done = env.reset(seed=seed), None, plain.episode(), False
        while not done:
            expected.append(episode.decide(obs, reward))
            obs, reward, done, _, _ = env.step(expected[-1].action)
        bare = bare_of(make())
        (obs, _), reward, episode = bare.reset(seed=seed), None, folded.episode()
        for decision in expected:
            found = episode.decide(obs, reward)
            assert_same(found.dist_inputs, decision.dist_inputs)
            obs, reward, *_ = bare.step(found.action)
        for pair in zip(bare.unwrapped.sent, env.unwrapped.sent, strict=True):
            assert_same(*pair)


def check(make, converted, tmp_path, name=CARTPOLE, **options):
    artifact = Case(name).convert(tmp_path / "out", wrappers=make, **options)
    assert_acts_alike(rlexport.load(converted(name)), rlexport.load(artifact), make)
    return artifact


def refusal(make, tmp_path, name=CARTPOLE, **options):
    with pytest.raises(rlexport.Error) as caught:
        Case(name).convert(tmp_path / "out", wrappers=make, **options)
    return caught.value


def normalized(env, count=500):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms.mean[:], env.obs_rms.var[:], env.obs_rms.count = 0.5, 3, count
    env.update_running_mean = False
    return env


NESTED = spaces.Dict(
    b=spaces.Discrete(3), a=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 3])])
)
IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
BOUNDED = spaces.Box(np.float32([-1, 2]), np.float32([3, 5]))


def two_choices(env):
    table = np.float32([[-9, 0.5], [0.25, 9]])
    return wrappers.TransformAction(env, lambda choice: table[choice], spaces.Discrete(2))


STOCK = {
    "normalize": lambda: normalized(Plant()),
    "stack": lambda: wrappers.FrameStackObservation(Plant(), 3),
    "stack of zeros": lambda: wrappers.FrameStackObservation(Plant(BOUNDED), 2, padding_type="zero"),
    "stack of a Dict": lambda: wrappers.FrameStackObservation(
        wrappers.FilterObservation(Plant(NESTED), ["b"]), 2
    ),
    "two stacks": lambda: wrappers.FrameStackObservation(wrappers.FrameStackObservation(Plant(), 2), 2),
    "delay": lambda: wrappers.DelayObservation(Plant(), 2),
    "time": lambda: wrappers.TimeAwareObservation(wrappers.TimeLimit(Plant(), 50), normalize_time=True),
    "flatten": lambda: wrappers.FlattenObservation(Plant(NESTED)),
    "grey": lambda: wrappers.FrameStackObservation(wrappers.GrayscaleObservation(Plant(IMAGE)), 2),
    "rescale": lambda: wrappers.RescaleObservation(Plant(), np.float32(0), np.float32(1)),
    "dtype": lambda: wrappers.DtypeObservation(Plant(IMAGE), np.float32),
    "reshape": lambda: wrappers.ReshapeObservation(Plant(), (2, 2)),
    "discretize": lambda: wrappers.DiscretizeObservation(Plant(BOUNDED), 3),
    "lambda": lambda: wrappers.TransformObservation(
        Plant(), lambda obs: np.array([math.sin(x) for x in obs]), None
    ),
    "clip": lambda: two_choices(wrappers.ClipAction(Plant(action_space=BOUNDED))),
    "rescale the action": lambda: two_choices(
        wrappers.RescaleAction(Plant(action_space=BOUNDED), np.float32(-1), np.float32(1))
    ),
    "discretize the action": lambda: wrappers.DiscretizeAction(
        Plant(action_space=spaces.Box(-1, 2, (1,))), 2
    ),
}


@pytest.mark.parametrize("inner", STOCK.values(), ids=STOCK)
def test_gymnasiums_wrappers(inner, converted, tmp_path):
    check(lambda: wrappers.RecordEpisodeStatistics(fitted(inner(), converted)), converted, tmp_path)


class Mirrored(gym.Wrapper):
    """Does it all in `step`, and treats the first observation otherwise."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs * 0.5, info

    def step(self, action):
        obs, reward, *endings, info = self.env.step({0: 1, 1: 0}[int(action)])
        info["mirrored"] = True
        return obs[::-1] + reward, reward + 1, *endings, info


class Shaped(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.last = obs
        return obs, reward - info["steps"] - self.unwrapped.goal[0], terminated, truncated, info


def test_a_wrapper_with_its_own_step(converted, tmp_path):
    check(lambda: Shaped(fitted(Mirrored(Plant()), converted)), converted, tmp_path)


def halve(values):
    values *= 0.5


class WritesByAlias(gym.Wrapper):
    def step(self, action):
        obs, reward, *endings, info = self.env.step(action)
        front = obs[:2]
        if info["steps"] > 10**6:
            front[0] = 0
        return obs, reward, *endings, info


class WritesInAHelper(gym.Wrapper):
    def step(self, action):
        obs, reward, *endings, info = self.env.step(action)
        if info["steps"] > 10**6:
            halve(obs)
        return obs, reward, *endings, info


class WritesByOut(gym.Wrapper):
    def step(self, action):
        obs, reward, *endings, info = self.env.step(action)
        if info["steps"] > 10**6:
            np.clip(obs, 0, 1, out=obs)
        return obs, reward, *endings, info


@pytest.mark.parametrize("kind", [WritesByAlias, WritesInAHelper, WritesByOut])
def test_an_untraceable_step_that_may_write_to_the_observation_is_refused(kind, converted, tmp_path):
    assert "reads `info`" in refusal(lambda: fitted(kind(Plant()), converted), tmp_path).message


def remembering(wrap, converted, name):
    return lambda: fitted(
        wrap(Plant(action_space=rlexport.load(converted(name)).action_space)), converted, name
    )


@pytest.mark.parametrize("name", [REMEMBERS, OLD_STACK])
def test_a_reward_wrapper_counts_where_the_policy_sees_the_reward(name, converted, tmp_path):
    def wrap(env):
        return wrappers.TransformReward(wrappers.ClipReward(env, -1, 1), lambda reward: 3 * reward + 2)

    check(remembering(wrap, converted, name), converted, tmp_path, name)
    error = refusal(remembering(Shaped, converted, name), tmp_path / "again", name)
    assert "The policy sees the reward, and the wrapper Shaped" in error.message


class Skip(gym.Wrapper):
    def step(self, action):
        for _ in range(2):
            result = self.env.step(action)
        return result


@pytest.mark.parametrize("skip", [Skip, lambda env: wrappers.MaxAndSkipObservation(env, 2)])
def test_the_artifact_begins_after_a_frame_skip(skip, converted, tmp_path):
    def make():
        return fitted(skip(normalized(Plant())), converted)

    name = type(make().env).__name__
    assert refusal(make, tmp_path, strict=True).message.endswith(f"Settle it with --after {name}")
    artifact = Case(CARTPOLE).convert(tmp_path / "out", wrappers=make, strict=True, after=name)
    assert_acts_alike(rlexport.load(converted(CARTPOLE)), rlexport.load(artifact), make, lambda env: env.env)
    assert Case(CARTPOLE).convert(tmp_path / "assumed", wrappers=make).id == artifact.id


class Escaping(gym.ObservationWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change, self.shared = change, env.unwrapped.goal

    def observation(self, obs):
        return self.change(self, obs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda self, obs: obs - self.unwrapped.goal, "looks at the simulator"),
        (lambda self, obs: obs - self.shared, "looks at the simulator"),
        (lambda self, obs: obs * (self.np_random.random() < 1), "draws a random number"),
        (lambda self, obs: obs if obs[0] < 99 else self.observation_space.sample(), "draws a random number"),
        (lambda self, obs: vars(self).setdefault("first", obs) + obs, "keeps a value in `first`"),
    ],
)
def test_what_escapes_is_refused_and_the_advice_works(change, message, converted, tmp_path):
    def make():
        return fitted(Escaping(Plant(), change), converted)

    error = refusal(make, tmp_path)
    assert all(part in error.message for part in ("test_wrappers.py, line", message, "--after Escaping"))
    folding = Case(CARTPOLE).convert(tmp_path / "out", wrappers=make, after="Escaping").spec["policies"]
    assert folding["default_policy"]["folding"]["wrappers"] == ["AsTrained"]


def test_a_constant_of_the_simulator_can_be_copied(converted, tmp_path):
    error = refusal(
        lambda: fitted(Escaping(Plant(), lambda self, obs: obs - self.shared), converted), tmp_path
    )
    assert "copy it in the wrapper's `__init__`" in error.message

    def make():
        env = Escaping(Plant(), lambda self, obs: obs - self.shared)
        env.shared = env.shared.copy()
        return fitted(env, converted)

    check(make, converted, tmp_path)


def test_after_tells_wrappers_of_one_class_apart(converted, tmp_path):
    def make():
        env = Escaping(Plant(), lambda self, obs: obs - self.shared)
        return fitted(Escaping(env, lambda _, obs: -obs), converted)

    assert refusal(make, tmp_path).message.endswith("--after Escaping:1")
    assert "one of Escaping:1, Escaping:2" in refusal(make, tmp_path, after="Escaping").message
    artifact = Case(CARTPOLE).convert(tmp_path / "out", wrappers=make, after="Escaping:1")
    plain = rlexport.load(converted(CARTPOLE))
    assert_acts_alike(plain, rlexport.load(artifact), make, lambda env: env.env.env)


TWICE_FILE = """
import gymnasium as gym

def make(config):
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::-1], None)
    return gym.wrappers.TransformObservation(env, lambda obs: -obs, None)
"""


@pytest.mark.slow
def test_verify_and_eval_cut_at_a_numbered_wrapper(cartpole, tmp_path):
    (tmp_path / "twice.py").write_text(TWICE_FILE)
    env, case = f"{tmp_path / 'twice.py'}:make", Case(CARTPOLE)
    artifact = case.convert(tmp_path / "out", wrappers=env, after="TransformObservation:1")
    assert rlexport.evaluate(artifact, env).returns == rlexport.evaluate(cartpole, env).returns
    inner = wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::-1], None)
    assert without_wrappers(inner, ["TransformObservation"], "TransformObservation:1") is inner
    done = run_cli("verify", artifact.path, "--against", case.checkpoint, "--wrappers", env)
    assert "Passed: the artifact acts as RLlib does" in done.stdout, done.stderr


class Scaled(gym.Wrapper):
    """Scales the observation and the reward. Subclasses do something at an episode's end."""

    def __init__(self, env, is_on=True):
        super().__init__(env)
        self.gain, self.bonus, self.level, self.episodes, self.is_on = 0.5, 2.0, 0, 0, is_on
        self.table, self.lengths, self.done = {"sign": 1}, [], False

    def reset(self, *, seed=None, options=None):
        self.done = False
        self.gain = (options or {}).get("gain", self.gain)
        return self.env.reset(seed=seed)

    def step(self, action):
        assert not self.done
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.done = terminated
        if terminated or truncated:
            self.ended(truncated, info)
        obs = obs * self.gain * self.table["sign"] * [1, 2][min(self.level, 1)]
        return obs, reward * self.bonus, terminated, truncated, info


class Counts(Scaled):
    def ended(self, truncated, info):
        self.episodes += 1
        self.lengths.append(info["steps"])
        if self.episodes > 100 and not self.is_on:
            self.gain = 1.0
        if self.is_on:
            return
        self.level += 1


class Swaps(Scaled):
    def ended(self, truncated, info):
        self.table.update(sign=-self.table["sign"])


class Grows(Scaled):
    def ended(self, truncated, info):
        vars(self)["gain"] += 0.1 * truncated


class Waits(Scaled):
    def ended(self, truncated, info):
        self.episodes += 1
        if self.episodes % 500 == 0:
            self.table["sign"] *= 2


class Succeeds(Scaled):
    def ended(self, truncated, info):
        if info.get("success"):
            self.level += 1


class Steers(gym.Wrapper):
    """Changes the wrapper inside it."""

    def step(self, action):
        result = self.env.step(action)
        if result[2]:
            self.env.set_wrapper_attr("gain", 1.0)
        return result


class Anneals(Scaled):
    def ended(self, truncated, info):
        self.bonus *= 0.9


class Endless(Plant):
    def step(self, action):
        return (*super().step(action)[:2], False, False, {})


@pytest.mark.parametrize(
    "wrap", [Swaps, Grows, Waits, Succeeds, lambda env: Counts(env, False), lambda env: Steers(Counts(env))]
)
def test_what_an_ending_changes_is_refused(wrap, converted, tmp_path):
    assert "keeps a value" in refusal(lambda: fitted(wrap(Endless()), converted), tmp_path).message


@pytest.mark.parametrize("kind", [Counts, Anneals])
def test_an_ending_may_change_what_the_policy_does_not_see(kind, converted, tmp_path):
    check(lambda: fitted(kind(Plant()), converted), converted, tmp_path, strict=True)


def test_a_reward_that_an_ending_changes_is_refused_where_the_policy_sees_it(converted, tmp_path):
    check(remembering(Counts, converted, REMEMBERS), converted, tmp_path, REMEMBERS)
    error = refusal(remembering(Anneals, converted, REMEMBERS), tmp_path / "again", REMEMBERS)
    assert "The policy sees the reward, and the wrapper Anneals" in error.message


class Lives(gym.Wrapper):
    gain = 1

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            obs, info = self.env.reset()
        return obs * self.gain, reward, False, truncated, info


def test_a_wrapper_that_restarts_its_environment_is_refused_where_that_shows(converted, tmp_path):
    halved = type("Lives", (Lives,), {"gain": 0.5})
    for make, name in [
        (lambda: fitted(wrappers.FrameStackObservation(Lives(Endless()), 2), converted), CARTPOLE),
        (lambda: fitted(halved(Endless()), converted), CARTPOLE),
        (remembering(Lives, converted, REMEMBERS), REMEMBERS),
    ]:
        message = refusal(make, tmp_path, name).message
        assert ("goes on after" in message, message.endswith("--after Lives")) == (True, True)
    make = lambda: fitted(Lives(wrappers.FrameStackObservation(Plant(), 2)), converted)  # noqa: E731
    Case(CARTPOLE).convert(tmp_path / "out", wrappers=make, strict=True)


@pytest.mark.parametrize("random", [lambda: np.random, np.random.default_rng])
def test_a_constant_that_is_drawn_with_the_environment_is_refused(random, converted, tmp_path):
    def make(random=random):
        gain = random().uniform(size=4)
        return fitted(wrappers.TransformObservation(Plant(), lambda obs: obs * gain, None), converted)

    message = refusal(make, tmp_path).message
    assert ("random values" in message, message.endswith("--after TransformObservation")) == (True, True)
    check(lambda: make(lambda: np.random.default_rng(1)), converted, tmp_path)


class Gives(Plant):
    """Gives what a function makes of the step's number, whatever its space says."""

    def __init__(self, space, give):
        super().__init__(space)
        self.give = give

    def reset(self, **options):
        return self.give(0), super().reset(**options)[1]

    def step(self, action):
        _, *rest = super().step(action)
        return self.give(self.steps), *rest


def giving(space, give, change, converted):
    def make():
        env = wrappers.TransformObservation(Gives(space, give), change, spaces.Box(-9, 9, (2,), np.float64))
        return fitted(env, converted)

    return make


UNIT, BYTES = spaces.Box(0, 2, (2,)), spaces.Box(0, 255, (2,), np.uint8)
UNDECLARED = {
    "float64": (UNIT, lambda t: np.array([t / 10, 0.7]), lambda obs: 9.0 * (obs > 0.7 - 1e-9)),
    "float32": (
        spaces.Box(0, 2, (2,), np.float64),
        lambda t: np.float32([t / 10, 0]),
        lambda obs: 9.0 * (obs >= 0.7),
    ),
    "int64": (BYTES, lambda t: np.array([t * 20, 0]), lambda obs: obs * 2 / 255),
    "uint8": (spaces.Box(0, 255, (2,)), lambda t: np.uint8([t * 20, 0]), lambda obs: obs * 2 / 255),
    "whole at first": (UNIT, lambda t: np.array([t / 8, 0] if t > 10 else [0, 0]), lambda obs: obs * 4.0),
    "int32": (
        spaces.MultiDiscrete([3, 3]),
        lambda t: np.int32([t % 3, 0]),
        lambda obs: obs * [5, 1, 2][obs[0]],
    ),
    "float16": (UNIT, lambda t: np.float16([t / 8, 0]), lambda obs: np.float32(obs) * 2),
    "bool": (
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)),
        lambda t: {"a": np.bool_(t > 9), "b": np.bool_(t > 10)},
        lambda obs: np.array([obs["a"] + obs["b"], 1.0]),
    ),
    "Python's bool": (
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)),
        lambda t: {"a": t > 9, "b": t > 10},
        lambda obs: np.array([obs["a"] + obs["b"], 1.0]),
    ),
}


@pytest.mark.parametrize("parts", UNDECLARED.values(), ids=UNDECLARED)
def test_wrappers_compute_in_the_type_that_the_environment_gives(parts, converted, tmp_path):
    check(giving(*parts, converted), converted, tmp_path, strict=True)


def test_a_stand_in_that_gives_zeros_leaves_the_declared_type(converted, tmp_path):
    def make(give):
        return giving(BYTES, give, lambda obs: obs * 2 / 255, converted)

    artifact = Case(CARTPOLE).convert(tmp_path / "out", wrappers=make(lambda _: np.zeros(2)))
    real = make(lambda t: np.uint8([t * 20, 0]))
    assert_acts_alike(rlexport.load(converted(CARTPOLE)), rlexport.load(artifact), real)


def test_values_that_the_space_cannot_hold_are_refused(converted, tmp_path):
    make = giving(BYTES, lambda t: np.array([t / 2, 0]), lambda obs: obs / 2, converted)
    assert "its space's uint8 can't hold" in refusal(make, tmp_path).message


@pytest.mark.parametrize(
    ("space", "kind", "change"),
    [
        (spaces.Box(0, 2, (1,)), list, lambda obs: np.array(obs + [1.0])),  # noqa: RUF005
        (spaces.MultiDiscrete([2, 2]), tuple, lambda obs: np.arange(8.0).reshape(2, 2, 2)[obs].ravel()[:2]),
    ],
)
def test_a_list_for_an_array_is_named_and_the_advice_works(space, kind, change, converted, tmp_path):
    def give(t):
        return kind([t % 2, 1][: space.shape[0]])

    assert (
        f"`obs = {kind.__name__}(obs)`" in refusal(giving(space, give, change, converted), tmp_path).message
    )
    check(giving(space, give, lambda obs: change(kind(obs)), converted), converted, tmp_path)


def test_a_lambda_that_sees_the_simulator(converted, tmp_path):
    def make():
        env = Plant()
        return fitted(
            wrappers.TransformObservation(env, lambda obs: obs * (env.steps < 10**6), None), converted
        )

    assert "looks at the simulator" in refusal(make, tmp_path).message


WEATHER = [0.0]


def test_a_value_that_the_simulator_changes_shows_in_real_episodes(converted, tmp_path):
    class Windy(Plant):
        def step(self, action):
            WEATHER[0] += 1
            return super().step(action)

    def make():
        return fitted(wrappers.TransformObservation(Windy(), lambda obs: obs + WEATHER[0], None), converted)

    assert "does not answer as its trace does" in refusal(make, tmp_path).message


@pytest.mark.parametrize(
    "inner", [lambda: wrappers.NormalizeObservation(Plant()), lambda: normalized(Plant(), 2)]
)
def test_fresh_statistics_are_refused(inner, converted, tmp_path):
    assert "NormalizeObservation are fresh" in refusal(lambda: fitted(inner(), converted), tmp_path).message


def test_a_live_environment_keeps_its_statistics_and_its_links(converted, tmp_path):
    env = fitted(normalized(Plant()), converted)
    env.env.update_running_mean, inner = True, env.env
    Case(CARTPOLE).convert(tmp_path / "out", wrappers=env)
    assert (env.env, inner.obs_rms.count, type(env.mix)) == (inner, 500, np.ndarray)
    env.reset()
    assert inner.obs_rms.count == 501


def test_other_wrappers_than_in_training_are_refused(tmp_path):
    error = refusal(lambda: normalized(gym.make("CartPole-v1")), tmp_path)
    assert (error.code, "does not fit the policy" in error.message) == ("mismatch", True)


ENV_FILE = """
import gymnasium as gym
import numpy as np

def make(config):
    env = gym.make("CartPole-v1", max_episode_steps=150)
    env = gym.wrappers.TransformObservation(env, lambda obs: obs * np.float32(config.get("sign", -1)), None)
    return gym.wrappers.TimeLimit(env, 60)
"""


def test_the_commands_know_that_it_takes_the_bare_environment(cartpole, tmp_path):
    (tmp_path / "mirror.py").write_text(ENV_FILE)
    env, out = f"{tmp_path / 'mirror.py'}:make", tmp_path / "out"
    done = run_cli("convert", Case(CARTPOLE).checkpoint, "--wrappers", env, "-o", out)
    assert "folded in     TransformObservation" in done.stdout, done.stderr
    wrapped = rlexport.evaluate(cartpole, env).returns
    assert rlexport.evaluate(out, env).returns == rlexport.evaluate(out, "CartPole-v1").returns == wrapped
    assert "--wrappers ENV" in run_cli("verify", out, "--against", Case(CARTPOLE).checkpoint).stderr
    assert run_cli("export", out, "--to", "onnx", "-o", tmp_path / "policy.onnx").returncode == 0
    assert json.loads((tmp_path / "policy.json").read_text())["folding"]["wrappers"] == [
        "TransformObservation"
    ]

    same = Case(CARTPOLE).convert(tmp_path / "same", wrappers=env, settings={"env_config": {"sign": 1}})
    assert rlexport.evaluate(same, env, env_config={"sign": 1}, episodes=2).returns == [
        60,
        60,
    ]  # The limit stays.

    done = run_cli(
        "watch",
        Case(CARTPOLE).checkpoint,
        "-o",
        tmp_path / "models",
        "--once",
        "--env",
        env,
        "--wrappers",
        env,
    )
    assert done.returncode == 0, done.stderr
    assert [rlexport.Artifact(path.parent).id for path in tmp_path.glob("models/*/[0-9]*/spec.json")] == [
        rlexport.Artifact(out).id
    ]


def test_a_wrapper_that_tells_integer_types_apart_is_refused(converted, tmp_path):
    def flipping(kind):
        def flip(action):
            return 1 - action if isinstance(action, kind) else action

        return lambda: fitted(wrappers.TransformAction(Plant(), flip, None), converted)

    assert "`np.integer` is both" in refusal(flipping(np.int64), tmp_path).message
    check(flipping(int | np.integer), converted, tmp_path)
