"""What is accepted as an observation, and how a bad one is refused."""

import numpy as np
import pytest

from tests.cases import CARTPOLE, assert_same
from tests.contract.kinds import CONTINUOUS, NESTED_OBSERVATIONS, PIXELS, observations, refused


def nested(**changes):
    obs = {"speed": [0.0, 1, 2], "gear": 1, "switches": [1, 2], "nested": (0, np.zeros((2, 3))), **changes}
    return {key: value for key, value in obs.items() if value is not ...}


BAD = {
    "short": (CARTPOLE, [0, 0, 0], "observation", "(3,)", "(4,)"),
    "batch for one": (CARTPOLE, np.zeros((1, 4), np.float32), "observation", "(1, 4)", "batch"),
    "none": (CARTPOLE, None, "observation", "None"),
    "text": (CARTPOLE, ["0", "0", "0", "0"], "observation", "numbers"),
    "complex": (CARTPOLE, np.zeros(4, complex), "observation", "numbers"),
    "reset's pair": (CARTPOLE, (np.zeros(4), {}), "observation"),
    "nan": (CARTPOLE, np.array([0, 0, np.nan, 0], np.float32), "observation", "NaN", "[2]"),
    "infinity": (CARTPOLE, [0, -np.inf, 0, 0], "observation", "infinity", "[1]"),
    "past float32": (CARTPOLE, [0, 0, 0, 1e39], "observation", "too large", "[3]"),
    "no dict": (NESTED_OBSERVATIONS, [0] * 17, "observation", "'gear'"),
    "missing key": (NESTED_OBSERVATIONS, nested(gear=...), "lacks 'gear'"),
    "unknown key": (NESTED_OBSERVATIONS, nested(colour=1), "unknown 'colour'"),
    "above range": (NESTED_OBSERVATIONS, nested(gear=4), "observation['gear']", "Discrete(4)"),
    "below range": (NESTED_OBSERVATIONS, nested(gear=-1), "observation['gear']", "-1"),
    "past int64": (NESTED_OBSERVATIONS, nested(gear=2**64 + 1), "observation['gear']", "out of range"),
    "fraction": (NESTED_OBSERVATIONS, nested(gear=1.5), "observation['gear']", "fraction"),
    "one-hot": (NESTED_OBSERVATIONS, nested(gear=[0, 1, 0, 0]), "observation['gear']", "shape"),
    "multi range": (NESTED_OBSERVATIONS, nested(switches=[2, 2]), "observation['switches']", "[0]"),
    "short tuple": (NESTED_OBSERVATIONS, nested(nested=(0,)), "observation['nested']", "2 items"),
    "transposed": (NESTED_OBSERVATIONS, nested(nested=(0, np.zeros((3, 2)))), "observation['nested'][1]"),
    "ragged": (NESTED_OBSERVATIONS, nested(nested=(0, [[0, 0, 0], [0]])), "observation['nested'][1]"),
    "scaled pixels": (PIXELS, np.full((42, 42, 4), 0.5), "observation", "0 to 255"),
    "past uint8": (PIXELS, np.full((42, 42, 4), 256), "observation", "256"),
    "negative pixels": (PIXELS, np.full((42, 42, 4), -1, np.int8), "observation", "-1"),
    "channels first": (PIXELS, np.zeros((4, 42, 42), np.uint8), "observation", "(42, 42, 4)"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_observation_names_its_field(opened, fault):
    name, bad, *words = BAD[fault]
    policy = opened(name)
    for ask in (policy.act, policy.decide, policy.episode().act):
        with refused("bad-observation", *words):
            ask(bad)
    with refused("bad-observation", "row 1", *words):
        policy.act_batch([observations(name)[0], bad])


@pytest.mark.parametrize("batch", [None, 3, "text", {"obs": [[0] * 4]}, {0, 1}, iter([]), np.zeros(4)])
def test_what_is_no_batch_is_refused(opened, batch):
    with refused("bad-observation", "batch"):
        opened(CARTPOLE).act_batch(batch)


def test_a_box_value_outside_its_bounds_is_used_as_it_is(opened, reference):
    at_bound, outside = (opened(CARTPOLE).decide([x, 0, 0, 0]).dist_inputs for x in (4.8, 50))
    assert not np.allclose(at_bound, outside, atol=1e-3)
    assert_same(outside, reference(CARTPOLE).decide([50, 0, 0, 0]).dist_inputs)


def test_the_type_and_layout_of_the_numbers_do_not_matter(opened):
    policy, obs = opened(CARTPOLE), np.array([1, 0, 0, 1], np.float32)
    forms = [
        [1, 0, 0, 1],
        (1.0, 0, False, np.float16(1)),
        np.repeat(obs, 2)[::2],
        np.frombuffer(obs.tobytes(), np.float32),
        *(obs.astype(dtype) for dtype in ("float64", "float16", ">f4", "int8", "uint64", bool, object)),
    ]
    expected = policy.decide(obs).dist_inputs
    for form in forms:
        assert_same(policy.decide(form).dist_inputs, expected)
        assert_same(policy.decide_batch([form, form])[1].dist_inputs, expected)


def test_whole_floats_and_any_key_order_are_accepted(opened):
    policy = opened(NESTED_OBSERVATIONS)
    loose = dict(reversed(nested(gear=1.0, nested=[np.int8(0), [[0] * 3] * 2]).items()))
    assert_same(policy.decide(loose).dist_inputs, policy.decide(nested()).dist_inputs)
    policy, pixels = opened(PIXELS), observations(PIXELS)[0]
    for form in (pixels.astype(float), np.asfortranarray(pixels)):
        assert_same(policy.decide(form).dist_inputs, policy.decide(pixels).dist_inputs)


def test_the_observation_is_left_as_it_was(opened):
    batch = np.array(observations(CONTINUOUS))
    opened(CONTINUOUS).act(batch[0])
    opened(CONTINUOUS).act_batch(batch)
    assert (batch == observations(CONTINUOUS)).all()
