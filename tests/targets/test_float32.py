"""`export --float32`."""

import numpy as np
import onnx
import pytest

from rlexport.targets.float32 import _narrowed_graph, as_float32
from rlexport.targets.onnx_file import export_onnx
from tests.cases import Case, assert_same, run_cli
from tests.contract.kinds import CONTINUOUS
from tests.runtime.engines.graphs import on_onnxruntime
from tests.runtime.engines.samples import SAMPLES
from tests.targets.episodes import BUILT_IN, assert_play_like_rllib, first_policy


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
            export_onnx(as_float32(bundle)[0], path)
            assert onnx.TensorProto.DOUBLE not in types_in(onnx.load(path))
            exports.append((path, case, bundle))
    assert len(exports) > 5
    assert_play_like_rllib("onnx", exports)


def test_a_small_deviation_survives_a_large_mean():
    model, inputs = SAMPLES["float64 filter"]
    narrow = onnx.load_model_from_string(_narrowed_graph(model.SerializeToString(), b""))
    assert_same(on_onnxruntime(narrow, inputs)[0], on_onnxruntime(model, inputs)[0])


def test_a_policy_that_needs_float64_is_refused(converted, tmp_path):
    raise NotImplementedError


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
    with pytest.raises(Exception, match="f64|FLOAT64"):
        to_tflite("wide")(observation=np.float32([step["obs"]]))
