"""The inert pickle reader, against what the real pickler writes and against what an attacker would."""

import collections
import dataclasses
import importlib
import os
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load, load_pickle
from rlexport.exporter.safe_load import unpickler
from rlexport.exporter.safe_load.stubs import Stub

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20)
every_protocol = pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))

atoms = st.none() | st.booleans() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=400)
keys = st.text() | st.integers(-(2**63), 2**63) | st.tuples(st.integers(0, 9), st.text()) | st.none()
plain_data = st.recursive(
    atoms | st.integers() | st.sets(keys) | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)
dtypes = st.sampled_from(["?", "i1", "u1", "<i2", ">u2", "<i4", ">i8", "<u8", "<f2", "<f4", ">f4", "<f8"])


@dataclasses.dataclass
class Settings:
    width: int
    parent: object = None


class Table(dict):
    pass


class Row(list):
    pass


Pair = collections.namedtuple("Pair", "left right")


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.fixture
def refusal(tmp_path):
    def refusal(data):
        (tmp_path / "state.pkl").write_bytes(data)
        with pytest.raises(Error) as caught:
            load(tmp_path / "state.pkl")
        assert "state.pkl" in caught.value.message
        return caught.value

    return refusal


@every_protocol
@seeded
@given(plain_data)
def test_plain_data_comes_back_equal(protocol, value):
    assert load_pickle(pickle.dumps(value, protocol)) == value


@every_protocol
@seeded
@given(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)), st.randoms())
def test_arrays_come_back_equal_in_any_memory_order(protocol, array, random):
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    first, again, scalars = load_pickle(pickle.dumps([array, array, list(array.flat)], protocol))
    assert first is again
    assert first.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(first, array, strict=array.dtype.isnative)
    np.testing.assert_array_equal(scalars, array.ravel())


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_either_numpy_generation(module):
    data = (
        pickle.dumps(np.arange(3.0), 3).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", module)
    )
    assert load_pickle(data).tolist() == [0, 1, 2]


def test_python_2_wrote_an_array_as_text():
    data = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01\x85"
        b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x04\x00\x00\xc0\xbftb."
    )
    assert load_pickle(data).tolist() == [-1.5]
    assert load_pickle(rb"S'\x00\xff\n\\n\''" + b"\n.") == "\x00\xff\n\\n'"


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_an_array_in_a_nested_pickle_is_a_view_of_the_file(protocol):
    data = pickle.dumps({"worker": pickle.dumps(np.ones(1000), protocol)}, protocol)
    array = load_pickle(load_pickle(data)["worker"])
    assert np.shares_memory(array, np.frombuffer(data, np.uint8))


@every_protocol
def test_objects_become_records(protocol):
    settings = Settings(3)
    settings.parent = settings
    stored = [settings, Table(a=1), Row([2]), Pair(4, 5), Settings, collections.OrderedDict(b=1, a=2)]
    record, table, row, pair, cls, ordered = load_pickle(pickle.dumps(stored, protocol))
    assert (record.name, record.attributes) == (f"{__name__}.Settings", {"width": 3, "parent": record})
    assert (table.entries, row.elements, pair.args) == ({"a": 1}, [2], (4, 5))
    assert (cls.name, cls.origin) == (record.name, None)
    assert list(ordered.items()) == [("b", 1), ("a", 2)]


@every_protocol
def test_arrays_of_objects_stay_inert(protocol):
    stored = [np.array([{"a": 1}], object), np.array(["text"]), np.zeros(2, [("x", "f4")])]
    assert all(isinstance(item, Stub) for item in load_pickle(pickle.dumps(stored, protocol)))


@every_protocol
def test_nothing_is_run_or_imported(protocol, tmp_path):
    target = tmp_path / "made"
    payloads = [
        Call(open, str(target), "w"),
        Call(os.system, f'echo > "{target}"'),
        Call(eval, f"open({str(target)!r}, 'w')"),
        Call(pickle.loads, pickle.dumps(Call(os.mkdir, str(target)))),
        Call(__import__, "colorsys_that_is_not_there"),
    ]
    assert all(isinstance(item, Stub) for item in load_pickle(pickle.dumps(payloads, protocol)))
    assert not target.exists()
    pickle.loads(pickle.dumps(payloads[3], protocol))
    assert target.exists()


@pytest.mark.slow
@pytest.mark.parametrize("pickler", ["cloudpickle", "dill"])
def test_a_class_by_value_keeps_its_name_and_bases(pickler):
    class Mine(collections.Counter):
        def total(self):
            return super().total() + 1

    cls, function = load_pickle(importlib.import_module(pickler).dumps([Mine, lambda: Mine]))
    assert cls.lineage() == [f"{__name__}.Mine", "collections.Counter"]
    assert cls.by_value and function.by_value


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_every_truncation_is_named(protocol, refusal):
    data = pickle.dumps({"weights": np.ones(3), "name": "x"}, protocol)
    for size in range(2, len(data), 3):
        assert "truncated" in refusal(data[:size]).message


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60) + b".", "corrupt", "truncated"),
        (b"\x80\x04" + b"(" * 10_000 + b".", "too-large", "nests"),
        (b"\x80\x04h\x07.", "corrupt", "damaged"),
        (b"\x80\x04K\x01)R.", "corrupt", "int is called"),
        (b"\x80\x04\xff.", "corrupt", "no pickle instruction"),
        (b"\x80\x09N.", "corrupt", "protocol 9"),
        (pickle.dumps(np.ones(3), 3).replace(b"K\x03\x85", b"K\x04\x85"), "corrupt", "stored in 24 bytes"),
        (
            b"\x80\x04cbuiltins\nset\nq\x00]("
            + b"K\x01" * 5000
            + b"e\x85q\x01"
            + b"h\x00h\x01R" * 5000
            + b".",
            "too-large",
            "times its own size",
        ),
    ],
    ids=["length", "depth", "memo", "callee", "opcode", "protocol", "shape", "copies"],
)
def test_malformed_pickles_are_refused(refusal, data, code, words):
    error = refusal(data)
    assert (error.code, words in error.message) == (code, True), error


def test_the_number_of_steps_is_limited(refusal, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_PICKLE_STEPS", 100)
    assert refusal(pickle.dumps(list(range(200)))).code == "too-large"


@pytest.mark.parametrize("protocol", [3, 5])
def test_a_replay_buffer_is_not_decoded(protocol, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_PICKLE_STEPS", 100)
    needed = {"config": {"local_replay_buffer": 1, "b": 2}, "name": "local_replay_buffer", "worker": b"w"}
    assert load_pickle(pickle.dumps(needed | {"local_replay_buffer": list(range(200))}, protocol)) == needed


def test_a_huge_memo_index_allocates_nothing():
    assert load_pickle(b"\x80\x04K\x05r\xff\xff\xff\x7f0j\xff\xff\xff\x7f.") == 5


@pytest.mark.parametrize("key", [b")" + b"\x85" * 100_000, b")" + b"2\x86" * 200], ids=["deep", "doubling"])
def test_a_key_that_would_hang_or_crash_hashing_is_not_hashed(key):
    ((stored, value),) = load_pickle(b"\x80\x04}" + key + b"K\x01s.").items()
    assert (type(stored), value) == (Stub, 1)
