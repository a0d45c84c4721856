"""A connector that is built from RLlib's record is the one that training had, or says what is missing."""

import copy
import inspect

import numpy as np
import pytest

from rlexport.isolation.guest.errors import Refusal
from rlexport.isolation.guest.numpy_tracing.building import build


class ConnectorV2:
    """Records as RLlib's does. Importing that here would turn TensorFlow 2 off for the other tests."""

    def __init__(self, input_observation_space=None, input_action_space=None, **_):
        self.record = {"input_observation_space": None, "input_action_space": None}
        if "__init__" in vars(type(self)):
            caller = inspect.getargvalues(inspect.currentframe().f_back)
            self.record = {name: caller.locals[name] for name in caller.args if name != "self"}

    def get_ctor_args_and_kwargs(self):
        return (), self.record


class Base(ConnectorV2):
    def __init__(self, input_observation_space=None, input_action_space=None, scale=1.0, **options):
        super().__init__(input_observation_space, input_action_space, **options)
        self.value = scale


class Spaceless(ConnectorV2):
    def __init__(self, scale=1.0):
        super().__init__()
        self.value = scale


class Inherits(Spaceless):
    pass


class HandsOn(Base):
    def __init__(self, scale=1.0):
        super().__init__(scale=scale)


class HandsAllOn(Base):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)


class Fixed(Base):
    def __init__(self, **options):
        super().__init__(None, None, 0.3, **options)


class Percent(Base):
    def __init__(self, percent=100, **options):
        super().__init__(scale=percent / 100, **options)


class Inverse(Base):
    def __init__(self, scale=1.0):
        super().__init__(scale=1 / scale)


class Namesake(Base):
    def __init__(self, scale=2.0):
        super().__init__()
        self.value = float(scale)


class Middle(Base):
    def __init__(self, offset=0, **options):
        super().__init__(**options)
        self.value += offset


class Third(Middle):
    def __init__(self, **options):
        super().__init__(**options)


class Degrees(ConnectorV2):
    def __init__(self, angle=0.0):
        angle = np.deg2rad(angle)
        super().__init__()
        self.value = angle


class Appends(ConnectorV2):
    def __init__(self, columns):
        super().__init__()
        columns.append(0)
        self.value = columns


class Shares(ConnectorV2):
    def __init__(self, weights, limit=np.nan):
        weights = np.float32(weights) / np.sum(weights)
        super().__init__()
        self.value = weights


class Star(ConnectorV2):
    def __init__(self, first=0, *drop):
        super().__init__()
        self.value = [first, *drop]


class Keywords(ConnectorV2):
    def __init__(self, **options):
        super().__init__()
        self.value = options.get("scale", 1)


class OwnRecord(Base):
    def __init__(self, *drop, percent=100):
        super().__init__(scale=percent / 100)
        self.made = drop, {"percent": percent}

    def get_ctor_args_and_kwargs(self):
        return self.made


def rebuilt(trained, **given):
    return build(type(trained), *copy.deepcopy(trained.get_ctor_args_and_kwargs()), given)


@pytest.mark.parametrize(
    ("kind", "passed"),
    [
        (Base, {"scale": 0.3}),
        (HandsOn, {"scale": 0.3}),
        (HandsAllOn, {"scale": 0.3}),
        (Fixed, {}),
        (OwnRecord, {"percent": 30}),
        (Shares, {"weights": [1, 7, 3]}),
    ],
)
def test_the_record_is_enough(kind, passed):
    trained = kind(**passed)
    live, unrecorded = rebuilt(trained)
    assert (live.value, unrecorded) == (pytest.approx(trained.value), [])


@pytest.mark.parametrize(
    ("kind", "key", "value", "wrong"),
    [
        (Percent, "percent", 30, 40),
        (Inverse, "scale", 4, 5),
        (Degrees, "angle", 90, 45),
        (Appends, "columns", [1], [2]),
    ],
)
def test_a_record_of_other_values_is_refused_until_they_are_given(kind, key, value, wrong):
    trained = kind(copy.copy(value))
    for given in ({}, {key: wrong}):
        with pytest.raises(Refusal, match=rf"--set connectors\.{kind.__name__}\.{key}=VALUE$"):
            rebuilt(trained, **given)
    live, unrecorded = rebuilt(trained, **{key: value})
    assert (live.value, unrecorded) == (trained.value, [])


@pytest.mark.parametrize(
    ("kind", "positional", "keywords", "missing", "given"),
    [
        (Inherits, [0.3], {}, "scale", {"scale": 0.3}),
        (Namesake, [0.3], {}, "scale", {"scale": 0.3}),
        (Third, [], {"offset": 2, "scale": 3}, "offset", {"offset": 2}),
        (Star, [1, 2, 3], {}, "*drop", {"drop": [2, 3]}),
        (Keywords, [], {"scale": 3}, "**options", {"scale": 3}),
    ],
)
def test_an_argument_with_no_record_is_named_and_can_be_given(kind, positional, keywords, missing, given):
    trained = kind(*positional, **keywords)
    assert rebuilt(trained)[1] == [missing]
    assert rebuilt(trained, **given)[0].value == trained.value


def test_a_recorded_value_can_be_replaced():
    assert rebuilt(HandsOn(0.3), scale=2)[0].value == 2
