import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from rlexport.formats.graph_check import IR_VERSION, OPSET
from rlexport.runtime.engines.program import SETTINGS
from tests.runtime.engines import samples

_TYPES = {"bool", "uint8", "int32", "int64", "float32", "float64"}
# Training, and what only other opsets allow but ONNX's checker lets through.
_NOT_OURS = re.compile(
    "training_mode|pad_wrap|wrap_pad|gemm_(linear|high_rank)|scatter.*mean|split_equal.*opset13"
)


@pytest.fixture(autouse=True)
def own_random_numbers(monkeypatch):
    """A test's numbers do not depend on which tests ran before it."""
    monkeypatch.setattr(samples, "_random", np.random.default_rng(0))


@pytest.fixture(scope="session")
def standard_cases():
    """ONNX's own test cases that are valid in our opset, as (name, model, inputs, outputs) by operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        collected = collect_testcases()
    cases = defaultdict(list)
    for case in collected:
        model, ((inputs, outputs),) = onnx.ModelProto(), case.data_sets
        model.CopyFrom(case.model)
        inputs, outputs = ([_array(item) for item in side] for side in (inputs, outputs))
        node = model.graph.node[0]
        if (
            len(model.graph.node) == 1
            and not _NOT_OURS.search(case.name)
            and _is_ours(model, inputs, outputs)
        ):
            _drop_training_outputs(model, outputs)
            inputs = _fix_settings(model, inputs)
            cases[node.op_type].append((case.name, model, inputs, outputs))
    return cases


def _array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def _is_ours(model, inputs, outputs):
    arrays = [*inputs, *outputs]
    if not all(isinstance(item, np.ndarray | np.generic) and item.dtype.name in _TYPES for item in arrays):
        return False
    if model.graph.node[0].op_type.startswith("Reduce") and not inputs[0].size:
        return False  # No axis of an artifact is empty.
    model.ir_version, model.opset_import[0].version = IR_VERSION, OPSET
    try:
        onnx.checker.check_model(model)
        onnx.shape_inference.infer_shapes(model, check_type=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def _drop_training_outputs(model, outputs):
    if model.graph.node[0].op_type in ("LayerNormalization", "MaxPool"):
        del outputs[1:], model.graph.output[1:]


def _fix_settings(model, inputs):
    """The cases pass shapes and axes as inputs, where a real graph has constants."""
    node, graph = model.graph.node[0], model.graph
    settings = {name for at, name in enumerate(node.input) if at in SETTINGS.get(node.op_type, ())}
    kept = []
    for value, array in list(zip(graph.input, inputs, strict=True)):
        if value.name in settings:
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
            graph.input.remove(value)
        else:
            kept.append(np.asarray(array))
    return kept
