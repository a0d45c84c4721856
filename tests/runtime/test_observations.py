"""Properties of reading observations, over any space."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlexport
from rlexport.formats.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Tuple,
    leaves,
    nest,
    tensor_dtype,
)
from rlexport.formats.spaces.gym import to_gym
from rlexport.runtime.inputs import ObservationReader

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)
dtypes = st.sampled_from(["float16", "float32", "float64", "int8", "int32", "int64", "uint8", "uint16"])
spaces = st.recursive(
    st.builds(Box, shapes, dtypes, st.just(0), st.just(100))
    | st.builds(Discrete, st.integers(1, 9), st.integers(-3, 3))
    | st.builds(MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple))
    | st.builds(MultiBinary, shapes.filter(len)),
    lambda inner: (
        st.builds(Tuple, st.lists(inner, min_size=1, max_size=3).map(tuple))
        | st.builds(Dict, st.dictionaries(st.text("aB./é", max_size=2), inner, min_size=1, max_size=3))
    ),
    max_leaves=5,
)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("a1", max_size=2)
    | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("aB", max_size=1), inner, max_size=2),
    max_leaves=8,
)


def drawn(space, count):
    """Observations from Gymnasium itself."""
    gym_space = to_gym(space)
    gym_space.seed(0)
    return [gym_space.sample() for _ in range(count)]


def parts(space, obs):
    for path, _ in leaves(space):
        part = obs
        for key in path:
            part = part[key]
        yield part


def as_json(obs):
    return json.loads(json.dumps(obs, default=lambda array: array.tolist()))


@seeded
@given(spaces)
def test_a_sample_keeps_its_numbers_as_it_is_and_as_json(space):
    (obs,) = drawn(space, 1)
    for form in (obs, as_json(obs)):
        arrays = ObservationReader(space).read(form)
        for array, part, (_, leaf) in zip(arrays, parts(space, obs), leaves(space), strict=True):
            assert (array.shape, array.dtype) == (leaf.shape, tensor_dtype(leaf))
            assert (array == part).all()


@seeded
@given(spaces, st.integers(1, 4))
def test_a_batch_in_any_form_is_its_rows(space, count):
    from gymnasium.vector.utils import concatenate, create_empty_array

    reader, rows, gym_space = ObservationReader(space), drawn(space, count), to_gym(space)
    expected = [np.stack(column) for column in zip(*map(reader.read, rows), strict=True)]
    vectorized = concatenate(gym_space, rows, create_empty_array(gym_space, count))
    for batch in (rows, tuple(as_json(rows)), vectorized):
        for found, column in zip(reader.read_batch(batch), expected, strict=True):
            np.testing.assert_array_equal(found, column, strict=True)


@seeded
@given(spaces, st.data())
def test_one_spoiled_number_is_found_and_named(space, data):
    values = [np.array(part, float) for part in parts(space, drawn(space, 1)[0])]
    at = data.draw(st.integers(0, len(values) - 1))
    path, leaf = list(leaves(space))[at]
    faults = [np.nan, np.inf, -np.inf]
    faults += [0.5, 2.0**63, -1e30] * ("int" in tensor_dtype(leaf)) + [1e39] * (
        tensor_dtype(leaf) != "float64"
    )
    faults += [-4, 12] * (not isinstance(leaf, Box))
    values[at].flat[data.draw(st.integers(0, values[at].size - 1))] = data.draw(st.sampled_from(faults))
    with pytest.raises(rlexport.Error) as caught:
        ObservationReader(space).read(nest(space, iter(values)))
    assert caught.value.code == "bad-observation"
    assert str(caught.value).startswith("observation" + "".join(f"[{key!r}]" for key in path) + " holds")


@settings(seeded, max_examples=200)
@given(spaces, anything)
def test_anything_is_read_as_its_space_or_refused(space, value):
    reader = ObservationReader(space)
    for read, axes in ((reader.read, 0), (reader.read_batch, 1)):
        try:
            arrays = read(value)
        except rlexport.Error as error:
            assert error.code == "bad-observation"
            continue
        for array, (_, leaf) in zip(arrays, leaves(space), strict=bool(arrays)):
            assert (array.shape[axes:], array.dtype) == (leaf.shape, tensor_dtype(leaf))
            assert np.isfinite(array).all()
