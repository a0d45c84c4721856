"""The order in which the Policy stack flattens a Dict, which is decided at each level."""

import functools
import random
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlexport
from tests.cases import Case, run_cli
from tests.exporter.editing import edited
from tests.untidy import UNTIDY, convert, refusal

MIXED = Case(str(UNTIDY / "mixed-dict-order"))
SLOTS = spaces.Dict(OrderedDict((str(at), spaces.Box(-1, 1, (1,))) for at in range(12)))
SPACE = spaces.Dict(OrderedDict(who=spaces.Box(-1, 1, (2,)), slots=SLOTS))


class Env(gymnasium.Env):
    """Its observations are `first()` and then `later()`."""

    def __init__(self, observation_space, first, later=None):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(3)
        self._first, self._later = first, later or first

    def reset(self, **_):
        return self._first(), {}

    def step(self, action):
        return self._later(), 0.0, False, False, {}


def mixed_env(inner=dict, later=None):
    def observation(kind):
        return OrderedDict(who=np.zeros(2, np.float32), slots=kind(SLOTS.sample()))

    return Env(SPACE, lambda: observation(inner), lambda: observation(later or inner))


def test_only_the_level_that_is_open_is_an_assumption(tmp_path):
    artifact, _ = convert(MIXED.checkpoint, tmp_path / "model")
    MIXED.assert_matches(rlexport.load(artifact))
    (assumption,) = artifact.spec["policies"]["default_policy"]["assumptions"]
    assert assumption["settle"] == "--set dict_order.observation.slots=sorted"
    assert refusal(MIXED.checkpoint, tmp_path / "model", strict=True).code == "strict"
    for settings in ({"dict_order.observation.slots": "sorted"}, {"dict_order": "sorted"}):
        assert (
            convert(MIXED.checkpoint, tmp_path / "model", settings=settings, strict=True)[0].id == artifact.id
        )


def test_an_order_that_rllib_would_have_failed_on_is_refused(tmp_path):
    for value, words in (("sorted", "would have failed"), (["who"], "a list of the keys")):
        settings = {"dict_order.observation": value}
        assert words in str(refusal(MIXED.checkpoint, tmp_path / "model", settings=settings))


@pytest.mark.parametrize(("kind", "order"), [(dict, "sorted"), (OrderedDict, "space")])
def test_the_environment_of_the_wrappers_settles_it(kind, order, tmp_path):
    stated, _ = convert(MIXED.checkpoint, tmp_path / "stated", settings={"dict_order": order})
    env = mixed_env(kind)
    env.action_space = rlexport.load(stated).action_space
    assert convert(MIXED.checkpoint, tmp_path / "wrapped", wrappers=env, strict=True)[0].id == stated.id


def test_the_environment_settles_it(tmp_path):
    plain, _ = convert(MIXED.checkpoint, tmp_path / "plain", env=mixed_env(), strict=True)
    MIXED.assert_matches(rlexport.load(plain))
    ordered, _ = convert(MIXED.checkpoint, tmp_path / "ordered", env=mixed_env(OrderedDict), strict=True)
    stated, _ = convert(MIXED.checkpoint, tmp_path / "stated", settings={"dict_order": "space"})
    assert plain.id != ordered.id == stated.id
    named = f"{__file__}:mixed_env"
    done = run_cli("convert", MIXED.checkpoint, "--env", named, "--strict", "-o", tmp_path / "named")
    assert plain.id in done.stdout, done.stderr


def test_an_environment_that_does_not_settle_it(tmp_path):
    broken = Env(SPACE, lambda: 1 / 0)
    assert "plain dict is assumed" in convert(MIXED.checkpoint, tmp_path / "model", env=broken)[1]
    artifact, warned = convert(MIXED.checkpoint, tmp_path / "model", env=mixed_env(OrderedDict, dict))
    assert "reset and step order the keys of observation.slots differently" in warned
    MIXED.assert_matches(rlexport.load(artifact))


def draw_space(draws, depth=0):
    """Few kinds of leaf, so that members often fit each other's slots."""
    kind = draws.choice(["leaf", "leaf", "dict", "tuple"] if depth else ["dict", "dict", "tuple"])
    if kind == "leaf" or depth == 3:
        shape = draws.choice([(2,), (2,), (1, 2), (3,), (0,), None])
        return spaces.Box(-1, 1, shape) if shape else spaces.Discrete(2)
    parts = [draw_space(draws, depth + 1) for _ in range(draws.randint(2, 3))]
    return (
        spaces.Tuple(parts)
        if kind == "tuple"
        else spaces.Dict(OrderedDict(zip(draws.sample("abcd", len(parts)), parts, strict=True)))
    )


def as_returned(observation, seed):
    """Each level becomes a plain dict, or an OrderedDict in the space's order or in another."""
    draws = random.Random(seed)

    def rebuilt(value):
        if not isinstance(value, dict):
            return tuple(map(rebuilt, value)) if isinstance(value, tuple) else value
        kind, keys = draws.choice(
            [(dict, list(value)), (OrderedDict, list(value)), (OrderedDict, list(value)[::-1])]
        )
        return kind((key, rebuilt(value[key])) for key in keys)

    return rebuilt(observation)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Ray's own.
def test_drawn_spaces_are_flattened_as_rllibs_preprocessor_does(tmp_path):
    from ray.rllib.models.preprocessors import get_preprocessor
    from ray.rllib.utils.serialization import space_to_dict

    compared = 0
    for seed in range(300):
        space = draw_space(random.Random(seed))
        space.seed(seed)
        observe = functools.partial(lambda space, seed: as_returned(space.sample(), seed), space, seed)
        preprocessor, observations = get_preprocessor(space)(space), [observe() for _ in range(4)]
        try:
            expected = np.array([preprocessor.transform(observation) for observation in observations])
        except Exception:  # No such environment can have been trained on.
            continue
        kernel = np.random.default_rng(seed).normal(size=(3, preprocessor.size)).astype(np.float32)

        def change(state, space=space, flat=preprocessor.observation_space, kernel=kernel):
            state["policy_spec"]["observation_space"] = space_to_dict(flat)
            state["policy_spec"]["action_space"] = space_to_dict(spaces.Discrete(3))
            zeros = np.zeros(3, np.float32)
            layers = {"_logits": (kernel, zeros), "_value_branch": (kernel[:1], zeros[:1])}
            state["weights"] = {
                f"{name}._model.0.{part}": array
                for name, arrays in layers.items()
                for part, array in zip(("weight", "bias"), arrays, strict=True)
            }

        checkpoint = edited(tmp_path / str(seed), change, "2.61.0", model={"fcnet_hiddens": []})
        try:
            artifact, _ = convert(checkpoint, tmp_path / "model", env=Env(space, observe), strict=True)
        except rlexport.Error:  # Such as a matrix, which makes RLlib choose another model.
            continue
        found = [rlexport.load(artifact).decide(observation).dist_inputs for observation in observations]
        np.testing.assert_allclose(found, expected @ kernel.T, atol=1e-4, err_msg=f"seed {seed}")
        compared += 1
    assert compared >= 25
