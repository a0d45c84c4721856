"""The one launcher and its wire format."""

import sys

import numpy as np
import pytest

import rlexport
from rlexport.isolation.guest.tracing.messages import RecordedStep
from rlexport.isolation.launcher import call_guest


def echo(value, python=None):
    return call_guest("copy:copy", value, python=python, purpose="Copying")


def test_values_cross_unchanged():
    value = {("a", 1): [None, -np.inf, b"\0x", ("é", {2: True})], "dict": {"array": "arr_0"}}
    plain, array, step = echo([value, np.arange(3, dtype=np.uint8), RecordedStep([1], {})])
    assert (plain, step) == (value, RecordedStep([1], {}))
    assert (array.dtype, array.tolist()) == (np.uint8, [0, 1, 2])


@pytest.mark.skipif(sys.platform == "win32", reason="The wrapper is a shell script.")
def test_a_wrapper_may_print_before_python_starts(tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nprintf "Activated.\\nNo newline"\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    assert echo(7, wrapper) == 7
    wrapper.write_text("#!/bin/sh\necho 'No such environment' >&2\nexit 3\n")
    with pytest.raises(rlexport.Error, match=r"(?s)status 3.*No such environment"):
        echo(np.zeros(10**6), wrapper)
