import numpy as np
import pytest

import rlexport
from rlexport.runtime.engines.memory import run_splitting
from rlexport.runtime.options import read_cap

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2 << 30), (" 1.5 gb ", 15 * 10**8), ("512m", 512 << 20), ("25%", 2 << 30), ("99G", 8 << 30)],
)
def test_caps(text, size):
    assert read_cap(text, 8 << 30) == size


@pytest.mark.parametrize("text", ["", "2", "0.5", "0GB", "-1GB", "101%", "1,5GB", "infGB", 2048])
def test_a_cap_needs_a_unit_and_a_size(text):
    with pytest.raises(rlexport.Error, match="such as 2GiB"):
        read_cap(text, 8 << 30)


def holding(rows, error):
    def run(inputs):
        if len(inputs[0]) > rows:
            raise error
        return [inputs[0] * 2, inputs[1] + 1]

    return run


@pytest.mark.parametrize("rows", [1, 3, 50, 101])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError("std::bad_alloc"),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
        Exception("CUBLAS failure 3: the resource allocation failed ; GPU=0 ; expr=cublasCreate(&handle)"),
        Exception("Available memory of 0 is smaller than requested bytes of 256"),
    ],
)
def test_a_batch_is_split_until_it_fits(rows, error):
    x, y = np.arange(202).reshape(101, 2), np.arange(101.0)
    doubled, raised = run_splitting(holding(rows, error), [x, y], "cuda:0")
    np.testing.assert_array_equal(doubled, x * 2)
    np.testing.assert_array_equal(raised, y + 1)


def test_one_row_that_does_not_fit_fails_with_the_cure():
    with pytest.raises(rlexport.Error, match=r"cuda:1 has too little.*--gpu-memory") as caught:
        run_splitting(holding(0, MemoryError()), [np.zeros(9)], "cuda:1")
    assert caught.value.__context__ is None


def test_other_failures_are_not_retried():
    with pytest.raises(ValueError, match="shape"):
        run_splitting(holding(4, ValueError("shape")), [np.zeros(9)] * 2, "cuda:0")
