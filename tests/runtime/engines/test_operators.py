"""Every operator that an artifact may hold, on the torch, TensorFlow and C engines."""

from functools import partial

import numpy as np
import pytest

import rlexport
from rlexport.formats.graph_check import OPERATORS
from tests.runtime.engines.graphs import (
    assert_capturable,
    assert_same_arrays,
    each_on_c,
    model_of,
    on_c,
    on_onnxruntime,
    on_tensorflow,
    on_torch,
)
from tests.runtime.engines.samples import SAMPLES, real

pytestmark = pytest.mark.slow


@pytest.fixture(params=["torch", "tensorflow", "c", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def run(request):
    if request.param != "torch-cuda":
        yield {"torch": on_torch, "tensorflow": on_tensorflow, "c": on_c}[request.param]
        return
    device = request.getfixturevalue("gpu")
    from rlexport.runtime.engines.on_torch.cuda import tf32

    with tf32(False):
        yield partial(on_torch, device=device)


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_the_standards_own_cases(run, operator, standard_cases):
    cases = standard_cases[operator]
    assert cases
    graphs = [(model, inputs) for _, model, inputs, _ in cases]
    answers = each_on_c(graphs) if run is on_c else [run(*graph) for graph in graphs]
    for (name, _, _, outputs), found in zip(cases, answers, strict=True):
        assert_same_arrays(found, outputs, name)


@pytest.mark.parametrize("name", SAMPLES)
def test_agrees_with_onnxruntime(run, name):
    model, inputs = SAMPLES[name]
    for batch in (inputs, [array[:1] for array in inputs]):
        assert_same_arrays(run(model, batch), on_onnxruntime(model, batch))


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_each_torch_operator_fits_a_cuda_graph(operator, standard_cases):
    for _, model, inputs, _ in standard_cases[operator]:
        assert_capturable(model, inputs)


@pytest.mark.parametrize("name", SAMPLES)
def test_shape_arithmetic_stays_out_of_a_cuda_graph(name):
    assert_capturable(*SAMPLES[name])


@pytest.mark.parametrize("index", [6, -7])
@pytest.mark.parametrize("name", ["gather by input", "scatter by input"])
def test_an_index_out_of_range_is_an_error(run, name, index):
    model, (x, picks) = SAMPLES[name]
    with pytest.raises(rlexport.Error, match="out of range"):
        run(model, [x, np.where(picks == 2, index, picks)])
    assert_same_arrays(run(model, [x, picks]), on_onnxruntime(model, [x, picks]))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("a = Tan(x) y = Hardmax(a)", "'Hardmax', 'Tan'"),
        ("y = Softmax<temperature=2.0>(x)", "Softmax with temperature"),
        ("a, y = MaxPool<kernel_shape=[2]>(x)", "MaxPool with its training outputs"),
        (
            "a = ArgMax<keepdims=0>(x) k = ReduceMax<keepdims=0>(a) y = Trilu(x, k)",
            "'Trilu' with a shape or an axis",
        ),
    ],
)
def test_what_an_engine_lacks_is_refused_by_name(run, body, named):
    inputs = {"x": real(2, 3, 4)}
    with pytest.raises(rlexport.Error, match=named) as caught:
        run(model_of(body, inputs), list(inputs.values()))
    assert caught.value.code == "unsupported"
