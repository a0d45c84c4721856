"""The bounded decoders give what the libraries give, and refuse what would cost too much."""

import json
import random
import tracemalloc

import msgpack
import msgpack_numpy
import numpy as np
import pytest

from rlexport import Error
from rlexport.errors import brief
from rlexport.formats import bounded
from rlexport.formats.bounded import decode_bounded_json, decode_bounded_msgpack, is_light
from rlexport.formats.codecs import decode_json, decode_msgpack, encode_json, encode_msgpack

FORMATS = {
    "json": (lambda value: json.dumps(value).encode(), decode_bounded_json, decode_json),
    "indented": (lambda value: json.dumps(value, indent=1).encode(), decode_bounded_json, decode_json),
    "msgpack": (msgpack.packb, decode_bounded_msgpack, decode_msgpack),
}
LEAVES = [0, 1, 255, 256, -3, 0.5, -1e-7, True, False, 2**40]
OTHERS = [None, "a[", "]", '"', "é", [], {}, [[]], float("inf")]


def draw(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 2)
    if kind == 0:
        return rng.choice(LEAVES + OTHERS)
    if kind == 1:
        shape, leaves = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))], rng.sample(LEAVES, 2)
        return np.array(rng.choices(leaves, k=np.prod(shape)), object).reshape(shape).tolist()
    members = [draw(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {f"k{at}": item for at, item in enumerate(members)} if kind == 2 else members


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_lists(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def outcome(decode, data):
    try:
        return as_lists(decode(data))
    except Error as error:
        return error.code


@pytest.mark.parametrize("name", FORMATS)
def test_drawn_and_damaged_bodies_are_read_as_the_library_reads_them(name, monkeypatch):
    monkeypatch.setattr(bounded, "PIECE_BYTES", 24)
    monkeypatch.setattr(bounded, "is_light", lambda *_, **__: False)
    (encode, ours, theirs), rng = FORMATS[name], random.Random(0)
    for _ in range(400):
        data = encode({"observation": draw(rng), "model": "one of several"})
        assert as_lists(ours(data)) == theirs(data)
        for _ in range(5):
            at, damage = (
                rng.randrange(len(data)),
                rng.choice([b"", b"[", b"]", b",", b" ", b"7", b"e", b"\x91"]),
            )
            damaged = data[:at] + damage + data[at + rng.randrange(2) :]
            found, expected = outcome(ours, damaged), outcome(theirs, damaged)
            assert found == expected or "nan" in repr(expected), damaged


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_never_becomes_lists(name):
    encode, decode, _ = FORMATS[name]
    images = np.random.default_rng(0).integers(0, 256, (2, 84, 84, 1), np.uint8)
    found = decode(encode({"observations": [{"eye": image.tolist(), "at": [1, 2]} for image in images]}))
    for observation, image in zip(found["observations"], images, strict=True):
        np.testing.assert_array_equal(observation["eye"], image, strict=True)
        assert observation["at"] == [1, 2]


COSTLY = {
    "empty lists": lambda count: [[]] * count,
    "objects": lambda count: [{}] * count,
    "texts": lambda count: ["ab"] * count,
    "keys": lambda count: dict.fromkeys(map(str, range(count)), 0),
    "deep lists": lambda count: [np.zeros((1,) * 20, int).tolist()] * (count // 200) + [0],
    "ragged": lambda count: [[0]] * count + [[0, 0]],
}


@pytest.mark.parametrize("name", ["json", "msgpack"])
@pytest.mark.parametrize("kind", COSTLY)
def test_too_many_values_are_refused_before_they_are_built(name, kind, monkeypatch):
    monkeypatch.setattr(bounded, "MAX_VALUES", 1000)
    encode, decode, _ = FORMATS[name]
    data = encode({"observation": COSTLY[kind](200_000)})
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=r"past the limit of [0-9]+ values"):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 6 * len(data) + 3 * 2**20  # Copies of it, and one piece.
    finally:
        tracemalloc.stop()


def test_binary_arrays_are_light_and_lists_are_not():
    image = np.zeros((84, 84, 4), np.float32)
    assert is_light(encode_msgpack({"observation": image}), binary=True)
    for value in (image.tolist(), np.zeros((2,) * 15).tolist(), "x" * 10**5):
        assert not is_light(msgpack.packb({"observation": value}), binary=True)
    many = decode_bounded_msgpack(msgpack.packb([image] * 40, default=msgpack_numpy.encode))
    np.testing.assert_array_equal(many, [image] * 40, strict=True)


@pytest.mark.parametrize("shape", [(5_000_000, 0), (0, 2**40), (2,) * 30 + (0,)])
def test_an_empty_array_may_not_have_a_huge_shape(shape):
    with pytest.raises(Error, match="An empty array"):
        decode_msgpack(encode_msgpack(np.zeros(shape, np.uint8)))
    assert decode_msgpack(encode_msgpack(np.zeros((1024, 0)))).shape == (1024, 0)


@pytest.mark.parametrize("shape", [(20_000,), (3, 9_000), (3_000, 7)])
def test_a_large_array_is_encoded_in_pieces_to_the_same_text(shape):
    array = np.random.default_rng(0).normal(size=shape)
    assert decode_msgpack(encode_msgpack(array, plain=True)) == array.tolist()
    array.flat[-1] = -np.inf
    assert encode_json({"a": array, "b": None}) == encode_json({"a": array.tolist(), "b": None})


def test_a_quote_is_the_start_of_the_repr_whatever_the_size():
    rng = random.Random(0)
    for value in [(1,), (), *(draw(rng) for _ in range(100))]:
        assert brief(value) == (repr(value) if len(repr(value)) <= 80 else repr(value)[:77] + "...")
    assert brief([np.zeros((2,) * 24, bool)]).startswith("[an array of the shape (2, 2,")
