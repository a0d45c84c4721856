"""What the ONNX Runtime engine does to a graph while loading: large convolutions, int8, and batches in parts."""

import numpy as np
import onnx
import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from rlexport.runtime.engines import fourier
from rlexport.runtime.engines.editing import Editor
from rlexport.runtime.engines.int8 import quantize_dense_layers
from rlexport.runtime.probes import row_differences
from tests.cases import Case, all_cases, assert_same
from tests.contract.kinds import LSTM, PIXELS, refused
from tests.runtime.engines.graphs import model_of, on_onnxruntime
from tests.runtime.engines.samples import real


def edited(model, edit):
    edit(editor := Editor.decoded(model.SerializeToString(), b""))
    return onnx.load_model_from_string(editor.encoded()), editor.replaced


def network(image, kernel, settings, rest="f = Flatten(c) y = Gemm(f, d)"):
    x, w = {"x": real(3, *image)}, {"w": real(*kernel), "b": real(kernel[0])}
    body = f"c = Conv<{settings}>(x, w, b)"
    (convolved,) = on_onnxruntime(model_of(body, x, w, ["c"]), [x["x"]])
    return model_of(f"{body} {rest}", x, {**w, "d": real(convolved[0].size, 20)}), [x["x"]]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(fourier, "_pays", lambda *_: True)


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((3, 11, 11), (5, 3, 11, 11), "pads=[5,5,5,5]"),
        ((3, 9, 6), (5, 3, 4, 7), "pads=[0,4,2,1]"),
        ((2, 8, 7), (3, 2, 5, 2), "kernel_shape=[5,2]"),
        ((2, 4, 4), (3, 2, 10, 9), 'auto_pad="SAME_LOWER"'),
        ((2, 4, 5), (3, 2, 2, 2), "pads=[6,0,5,3]"),
        ((1, 30), (1, 1, 12), 'auto_pad="SAME_UPPER"'),
        ((2, 4, 5, 3), (3, 2, 3, 4, 3), "pads=[1,2,0,1,1,2]"),
    ],
)
def test_a_transformed_convolution_gives_the_same(image, kernel, settings, always):
    model, inputs = network(image, kernel, settings)
    transformed, count = edited(model, fourier.transform_convolutions)
    assert count == 1
    for batch in (inputs, [inputs[0][:1]]):
        assert (
            row_differences(*on_onnxruntime(transformed, batch), *on_onnxruntime(model, batch)).max() < 1e-5
        )


@pytest.mark.parametrize(
    ("kernel", "settings", "rest", "count"),
    [
        ((256, 32, 11, 11), "pads=[5,5,5,5]", "r = Relu(c) f = Flatten(r) y = Gemm(f, d)", 1),
        ((256, 32, 11, 11), "pads=[5,5,5,5]", "y = Flatten(c)", 0),
        ((256, 32, 11, 11), "pads=[5,5,5,5]", "r = Sign(c) f = Flatten(r) y = Gemm(f, d)", 0),
        ((256, 32, 11, 11), "pads=[5,5,5,5], strides=[1,2]", "f = Flatten(c) y = Gemm(f, d)", 0),
        ((256, 32, 6, 6), "pads=[5,5,5,5], dilations=[2,2]", "f = Flatten(c) y = Gemm(f, d)", 0),
        ((256, 16, 11, 11), "pads=[5,5,5,5], group=2", "f = Flatten(c) y = Gemm(f, d)", 0),
        ((256, 32, 3, 3), "pads=[1,1,1,1]", "f = Flatten(c) y = Gemm(f, d)", 0),
    ],
)
def test_only_what_pays_and_cannot_tie_is_transformed(kernel, settings, rest, count):
    assert (
        edited(network((32, 11, 11), kernel, settings, rest)[0], fourier.transform_convolutions)[1] == count
    )


def test_real_networks_match_rllib_with_every_convolution_transformed(converted, always):
    transformed = 0
    for case in all_cases():
        if case.converts_plainly and "default_policy" in case.facts["spaces"]:
            bundle = read_bundle(converted(case.name).path, "default_policy")
            fourier.transform_convolutions(editor := Editor.decoded(bundle.graphs["act"], bundle.weights))
            if editor.replaced:
                case.assert_matches(rlexport.load(converted(case.name)))
                transformed += 1
    assert transformed >= 3


def test_a_transform_that_misses_the_probes_is_dropped(converted, always, monkeypatch):
    convolved = fourier._convolved
    monkeypatch.setattr(
        fourier, "_convolved", lambda editor, x, kernel, *rest: convolved(editor, x, -kernel, *rest)
    )
    Case(PIXELS).assert_matches(rlexport.load(converted(PIXELS)))


def test_a_large_batch_keeps_its_rows_in_order(cartpole):
    policy, observations = rlexport.load(cartpole, threads=1), real(600, 4)
    found = [decision.dist_inputs for decision in policy.decide_batch(observations)]
    assert_same(found, [policy.decide(row).dist_inputs for row in observations])


def test_int8_keeps_rows_apart_and_passes_nan_on():
    x = real(4, 64) * np.float32([[1], [1e3], [0], [1]])
    x[3, 5] = np.nan
    model = model_of("y = Gemm<transB=1>(x, w, b)", {"x": x}, {"w": real(80, 64), "b": real(80)})
    quantized, count = edited(model, quantize_dense_layers)
    (found,), (exact,) = on_onnxruntime(quantized, [x]), on_onnxruntime(model, [x])
    assert count == 1 and 0 < row_differences(found[:3], exact[:3]).max() < 0.03 and np.isnan(found[3]).all()
    assert_same(on_onnxruntime(quantized, [x[:1]])[0], found[:1])


@pytest.mark.parametrize(
    ("rest", "scale", "rows", "products"),
    [
        ("y = Add(p, q)", 1, 4, 1),
        ("s = Add(p, q) r = Gemm(p, w) y = Add(s, r)", 1, 4, 3),
        ("s = Add(p, q) y = Gemm(s, w)", 1, 4, 2),
        ("y = Add(p, q)", 100, 4, 2),
        ("y = Add(p, q)", 1, 1, 2),
    ],
)
def test_int8_joins_added_layers_only_where_they_are_alike(rest, scale, rows, products):
    inputs = {"x": real(4, 64)}
    weights = {"w": real(64, 64), "r_": real(80, 64) / scale, "b": real(64), "c": real(64)}
    (weights if rows == 1 else inputs)["h"] = real(rows, 80) * scale  # A constant row is added to every row.
    model = model_of(f"p = Gemm(x, w, b) q = Gemm(h, r_, c) {rest}", inputs, weights)
    quantized, count = edited(model, quantize_dense_layers)
    (found,), (exact,) = (on_onnxruntime(item, list(inputs.values())) for item in (quantized, model))
    assert count == products and 0 < row_differences(found, exact).max() < 0.03


def test_int8_leaves_a_transformed_convolution_exact():
    model, _ = network((32, 11, 11), (256, 32, 11, 11), "pads=[5,5,5,5]")
    transformed, count = edited(model, fourier.transform_convolutions)
    assert (count, edited(transformed, quantize_dense_layers)[1]) == (1, 0)


def test_int8_is_only_by_request_and_reports_what_it_changes(cartpole, converted, caplog):
    assert rlexport.load(cartpole)._runner.engine.precision == "float32" and not caplog.text
    policy = rlexport.load(cartpole, precision="int8", device="auto")
    assert "int8 moves the probes' dist_inputs" in caplog.text
    assert "For 256 random observations, int8 changes" in caplog.text
    assert rlexport.evaluate(policy, "CartPole-v1", episodes=2).mean_return == 500
    rlexport.load(converted(LSTM), precision="int8")  # Its layers are too narrow.
    assert "has no int8 for this policy" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int8", "device": "cuda"}, "int8 runs only on the CPU"),
        ({"engine": "c", "device": "cuda:0"}, "The c engine runs only on the CPU"),
        ({"engine": "c", "precision": "int8"}, "Only the onnxruntime engine offers int8"),
    ],
)
def test_what_does_not_go_together_is_refused(cartpole, options, words):
    with refused("bad-argument", words):
        rlexport.load(cartpole, **options)
