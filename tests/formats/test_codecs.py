import json

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlexport import Error
from rlexport.formats.codecs import check_nesting, decode_json, decode_msgpack, encode_json, encode_msgpack
from tests.cases import Case


def test_json_is_strict_even_for_infinite_logits():
    reply = {"dist_inputs": np.array([[0.5, -np.inf]], np.float32), "value": np.float32("nan"), "logp": None}
    assert json.loads(encode_json(reply), parse_constant=pytest.fail) == {
        "dist_inputs": [[0.5, "-inf"]],
        "value": "nan",
        "logp": None,
    }


@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i4", "float16", "float64"])
def test_arrays_are_those_of_msgpack_numpy(dtype):
    array = np.arange(6).reshape(2, 3).T.astype(dtype)
    ours = decode_msgpack(msgpack.packb(array, default=msgpack_numpy.encode))
    theirs = msgpack.unpackb(encode_msgpack(array), object_hook=msgpack_numpy.decode)
    for found in (ours, theirs):
        np.testing.assert_array_equal(found, array, strict=True)
    assert decode_msgpack(msgpack.packb(np.float32(2), default=msgpack_numpy.encode)) == 2


def test_the_limit_on_nesting():
    check_nesting(json.loads("[" * 64 + "1" + "]" * 64))
    with pytest.raises(Error, match="64 levels"):
        check_nesting(json.loads('{"a":' * 65 + "1" + "}" * 65))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.integers(0, 60), st.binary(max_size=4))
def test_damage_gives_a_value_or_an_error(at, damage):
    for encode, decode in ((encode_json, decode_json), (encode_msgpack, decode_msgpack)):
        data = encode({"obs": np.ones(2, np.float32), "seed": 1})
        try:
            decode(data[:at] + damage + data[at + 1 :])
        except Error as error:
            assert error.code == "bad-request"


def test_msgpack_is_read_alike_after_rllib_has_patched_the_library(monkeypatch, tmp_path):
    monkeypatch.setattr(msgpack, "unpackb", msgpack_numpy.unpackb)
    with pytest.raises(Error, match="plain numbers"):
        decode_msgpack(msgpack_numpy.packb(np.array([{}], object)))
    assert Case("2.61.0-ppo-torch-msgpack").convert(tmp_path / "out").id
