"""Stored spaces, against what Gymnasium pickles and what RLlib serializes."""

import base64
import io
import pickle
import zlib

import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import given, settings
from hypothesis import strategies as st

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load_pickle
from rlexport.exporter.frontends.rllib.checkpoint.spaces import before_preprocessing, read_space
from rlexport.exporter.safe_load import constructors
from rlexport.exporter.safe_load.limits import PastLimit
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.formats.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

sizes = st.integers(1, 4)
shapes = st.lists(sizes, min_size=1, max_size=3).map(tuple)
spaces = st.recursive(
    st.builds(Box, shapes, st.sampled_from(["float32", "float64"]), st.sampled_from(["-inf", -1.5]))
    | st.builds(Box, st.just((2,)), st.sampled_from(["uint8", "int64"]), st.just((0, 1)), st.integers(1, 255))
    | st.builds(Discrete, sizes, st.integers(-3, 3))
    | st.builds(MultiDiscrete, shapes)
    | st.builds(MultiBinary, shapes),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(tuple).map(Tuple)
        | st.dictionaries(st.text(max_size=3), inner, min_size=1, max_size=3).map(Dict)
    ),
    max_leaves=6,
)


def as_gym(space):
    match space:
        case Box():
            return gym.Box(*(bound.astype(space.dtype) for bound in space.bounds()), dtype=space.dtype)
        case Discrete():
            return gym.Discrete(space.n, start=space.start)
        case MultiDiscrete():
            return gym.MultiDiscrete(space.nvec)
        case MultiBinary():
            return gym.MultiBinary(space.shape)
        case Tuple():
            return gym.Tuple(map(as_gym, space.spaces))
    return gym.Dict([(key, as_gym(item)) for key, item in space.spaces.items()])


def stored(space, protocol=5):
    return load_pickle(pickle.dumps(space, protocol))


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(zlib.compress(file.getvalue())).decode()


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(spaces, st.integers(2, 5))
def test_pickled_spaces_keep_everything_and_their_key_order(space, protocol):
    read = read_space(stored(as_gym(space), protocol))
    assert (read, str(read)) == (space, str(space))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(spaces)
def test_spaces_as_rllib_serializes_them(space):
    from ray.rllib.utils.serialization import space_to_dict

    assert read_space(stored(space_to_dict(as_gym(space)))) == space


def test_the_original_space_can_nest():
    outer, inner = gym.Box(-1, 1, (3,)), gym.Box(0, 1, (3,))
    outer.original_space, inner.original_space = inner, gym.Discrete(3)
    assert read_space(before_preprocessing(stored(outer))) == Discrete(3)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (gym.Text(5), "Text"),
        (gym.Sequence(gym.Discrete(2)), "Sequence"),
        (gym.MultiDiscrete([[2, 3], [4, 5]]), "nvec"),
        (gym.MultiDiscrete([2, 3], start=[1, 0]), "start"),
        (gym.Dict({1: gym.Discrete(2)}), "key of type int"),
        (gym.Tuple([]), "empty Tuple"),
        (gym.Box(0, 1, (0,)), "no elements"),
        ({"space": {"space": "simplex", "shape": (3,)}}, "Simplex"),
        ({"space": "tuple", "spaces": [{"space": "repeated"}]}, "Repeated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_spaces_are_refused_by_name(space, words):
    with pytest.raises(Error, match=words) as caught:
        read_space(stored(space))
    assert caught.value.code == "unsupported"


def test_a_users_class_is_known_by_its_fields_and_not_by_its_name():
    with pytest.raises(Error, match=r"mine\.Box"):
        read_space(Stub("mine.Box", state={"low": 0, "high": 1}))
    for space in (
        gym.Box(0, 1),
        gym.Discrete(3, start=1),
        gym.MultiDiscrete([2, 3]),
        gym.Dict(a=gym.Discrete(2)),
    ):
        assert read_space(Stub("mine.Padded", state=stored(space).state)) == read_space(stored(space))


def test_cyclic_and_multiplying_spaces_are_refused():
    cyclic = {"space": "tuple", "spaces": []}
    cyclic["spaces"].append(cyclic)
    wide = {"space": "discrete", "n": 2}
    for _ in range(20):
        wide = {"space": "tuple", "spaces": [wide] * 10}
    for space, words in ((cyclic, "nests"), (wide, "parts")):
        with pytest.raises(PastLimit, match=words):
            read_space(space)


def test_base64_arrays():
    array = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    np.testing.assert_array_equal(constructors.as_array(npy(array)), array, strict=True)
    with pytest.raises(ValueError, match="plain numbers"):
        constructors.as_array(npy(np.array([print], object)))


def test_decompression_is_limited(monkeypatch):
    monkeypatch.setattr(constructors, "MAX_INFLATED_BYTES", 1000)
    with pytest.raises(PastLimit, match="expands"):
        constructors.as_array(npy(np.zeros(1000)))
