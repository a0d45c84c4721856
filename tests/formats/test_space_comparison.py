import pytest

from rlexport.formats.spaces import Box, Dict, Discrete, Tuple
from rlexport.formats.spaces.comparison import mismatches

UNIT = Box((2,), low=-1, high=1)


@pytest.mark.parametrize(
    ("found", "options", "differs"),
    [
        (Box((2,), "uint8", 0, 255), {}, False),
        (Box((3,), low=-1, high=1), {}, True),
        (Box((2,), "int64", -1, 1), {"dtypes": True}, True),
        (Box((2,), "float64", -1, 1), {"dtypes": True}, False),
        (Box((2,), low=-1, high=1.001), {"bounds": 1e-6}, True),
        (Box((2,), low=-1, high=1 + 1e-7), {"bounds": 1e-6}, False),
        (Discrete(2), {}, True),
    ],
)
def test_boxes_are_compared_as_far_as_asked(found, options, differs):
    assert bool(mismatches(found, UNIT, **options)) == differs


def test_the_largest_float32_stands_for_no_bound():
    assert mismatches(Box((1,), low=-3.4e38, high=3.4e38), Box((1,)), bounds=1e-6) == []


def test_each_mismatch_names_its_place_and_the_order_of_keys_does_not_count():
    wanted = Dict({"a": UNIT, "b": Tuple((UNIT, Discrete(2)))})
    assert mismatches(Dict({"b": Tuple((UNIT, Discrete(3))), "a": UNIT}), wanted, "action") == [
        "action['b'][1] is Discrete(3), and the policy's is Discrete(2)"
    ]
