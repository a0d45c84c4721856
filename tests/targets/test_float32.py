"""`export --float32`."""

import numpy as np
import onnx
import pytest

from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.ir import PolicyIR
from rlexport.exporter.graph.layers import dense, standardize
from rlexport.exporter.graph.transforms import observation_input
from rlexport.formats.artifact import read_bundle
from rlexport.formats.spaces import Box, Discrete
from rlexport.targets.float32 import _narrowed_graph, as_float32
from rlexport.targets.onnx_file import export_onnx
from tests.built import artifact_of
from tests.cases import Case, assert_same, run_cli
from tests.contract.kinds import CONTINUOUS, refused
from tests.runtime.engines.graphs import on_onnxruntime, on_tensorflow
from tests.runtime.engines.samples import SAMPLES
from tests.targets.episodes import BUILT_IN, assert_play_like_rllib, first_policy

DISTANT = "0.8.7-ppo-torch-distant-1"  # Its float64 observations lie from 100,000 to 100,001.


def types_in(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = *graph.input, *graph.value_info, *graph.output
    return {value.type.tensor_type.elem_type for value in values} | {
        item.data_type for item in graph.initializer
    }


def test_every_policy_with_float64_plays_like_rllib_without_it(converted, tmp_path):
    exports = []
    for case in BUILT_IN:
        bundle, path = first_policy(case, converted), tmp_path / f"{case.name}.onnx"
        if onnx.TensorProto.DOUBLE in types_in(onnx.load_model_from_string(bundle.graphs["act"])):
            if case.name == DISTANT:
                with refused("mismatch", "needs float64"):
                    as_float32(bundle)
                continue
            export_onnx(as_float32(bundle)[0], path)
            assert onnx.TensorProto.DOUBLE not in types_in(onnx.load(path))
            exports.append((path, case, bundle))
    assert len(exports) > 5
    assert_play_like_rllib("onnx", exports)


def test_a_small_deviation_survives_a_large_mean():
    model, inputs = SAMPLES["float64 filter"]
    narrow = onnx.load_model_from_string(_narrowed_graph(model.SerializeToString(), b""))
    assert_same(on_onnxruntime(narrow, inputs)[0], on_onnxruntime(model, inputs)[0])


def test_a_policy_that_needs_float64_is_refused(tmp_path):
    def narrowed(dtype, mean):
        space = Box((2,), dtype, -5, 5)
        features = standardize(observation_input((), space), "filter", np.full(2, mean), np.full(2, 0.01), 10)
        logits = dense(features, "actor.head", np.eye(2, dtype=np.float32), np.float32([0, 1]))
        policy = PolicyIR(space, Discrete(2), logits, None, ActionDistribution())
        folder = artifact_of(tmp_path / f"{dtype} {mean}", {"default_policy": policy})
        return as_float32(read_bundle(folder, None))[0]

    assert narrowed("float64", 1.1).policy.graphs["act"].inputs[0].dtype == "float32"
    narrowed("float32", 1e6 + 0.1)
    with refused("mismatch", "large mean moves by 3.1", "leave --float32 off"):
        narrowed("float64", 1e6 + 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_survives_tensorflow_and_tflite_too():
    from rlexport.runtime.engines.on_tensorflow import tf
    from rlexport.runtime.engines.on_tensorflow.graph import eagerly, trace

    model, inputs = SAMPLES["float64 filter"]
    narrow = onnx.load_model_from_string(_narrowed_graph(model.SerializeToString(), b""))
    expected = on_onnxruntime(model, inputs)[0]
    assert_same(on_tensorflow(narrow, inputs)[0], expected)
    with eagerly():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([trace(narrow, b"", {})], tf.Module())
        run = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    assert_same(run(x=inputs[0])["y"], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_filtered_policy_runs_in_tflite(converted, tmp_path):
    from rlexport.runtime.engines.on_tensorflow import tf

    def to_tflite(name, *words):
        done = run_cli(
            "export", converted(CONTINUOUS).path, "--to", "savedmodel", "-o", tmp_path / name, *words
        )
        assert done.returncode == 0, done.stderr
        assert ("In float32 the probes move by up to" in done.stdout) == bool(words)
        saved = str(tmp_path / name / "1")
        converter = tf.lite.TFLiteConverter.from_saved_model(saved, signature_keys=["serving_default"])
        return tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()

    act = to_tflite("narrow", "--float32")
    for step in Case(CONTINUOUS).episodes()[0]:
        assert_same(act(observation=np.float32([step["obs"]]))["action"][0], step["action"])
    with pytest.raises(Exception, match=r"f64|FLOAT64"):
        to_tflite("wide")(observation=np.float32([step["obs"]]))
