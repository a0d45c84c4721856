import json
import re

import msgspec
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlexport.exporter.frontends.given_spaces import read_spaces
from rlexport.formats import spaces
from rlexport.formats.names import folder_name, tensor_name
from rlexport.formats.spaces.gym import from_gym, to_gym
from rlexport.formats.spaces.sampling import sample

seeded = settings(derandomize=True, max_examples=60, deadline=None)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    shape, dtype = draw(shapes), draw(st.sampled_from(["float32", "float64", "uint8", "int16", "int64"]))
    low = np.arange(np.prod(shape, dtype=int)).reshape(shape) * draw(st.integers(0, 1))
    high = np.inf if dtype.startswith("float") and draw(st.booleans()) else 100
    return spaces.box(low, high, shape, dtype)


any_space = st.recursive(
    boxes()
    | st.builds(spaces.Discrete, st.integers(1, 9), st.integers(-3, 3))
    | st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple))
    | st.builds(spaces.MultiBinary, shapes.filter(bool)),
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3).map(tuple))
        | st.builds(spaces.Dict, st.dictionaries(st.text(max_size=4), inner, min_size=1, max_size=3))
    ),
    max_leaves=5,
)


@seeded
@given(any_space)
def test_a_space_survives_json_and_gymnasium_with_its_key_order(space):
    written = json.loads(msgspec.json.encode(space))
    for read in (read_spaces({"observation": written, "action": written})[None][0], from_gym(to_gym(space))):
        assert list(spaces.leaves(read)) == list(spaces.leaves(space))


@seeded
@given(any_space)
def test_a_sample_lies_in_its_space(space):
    drawn = sample(space, np.random.default_rng(0))
    for path, leaf in spaces.leaves(space):
        value = drawn
        for key in path:
            value = value[key]
        assert np.asarray(value, to_gym(leaf).dtype) in to_gym(leaf)


@seeded
@given(
    st.sets(
        st.text(max_size=70) | st.sampled_from(["A", "a", "a/b", "a_b", "con", "..", "spec.json"]), max_size=6
    )
)
def test_names_are_safe_and_stay_apart(texts):
    texts |= {folder_name(text) for text in texts}
    folders = {folder_name(text) for text in texts}
    assert len(folders) == len({tensor_name("observation", (text,)) for text in texts}) == len(texts)
    assert all(re.fullmatch("[a-z0-9_][a-z0-9_-]{0,63}", name) and name != "con" for name in folders)


def test_plain_names_stay_readable():
    assert folder_name("default_policy") == "default_policy"
    assert tensor_name("observation", ("Board", 0)) == "observation.Board.0"
