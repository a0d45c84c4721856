"""TensorFlow's operators keep their meaning on the values that a conversion's samples rarely hold."""

import numpy as np
import onnx_ir as ir
import pytest

from rlexport.exporter.graph.passes import simplify
from rlexport.formats.graph_check import IR_VERSION
from rlexport.isolation.guest.tracing import tf_to_onnx
from rlexport.isolation.guest.tracing.messages import ExportedGraph
from rlexport.runtime.engines.onnx_runtime import onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS = np.float32([[0, 0, 0, 0], [-1, 1, -7, 7], [0.5, -0.5, 1.5, 2.5], [1, -40, 3, 0], [2, 2, -0.0, -2]])


def operators(tf, x):
    whole, first, second = tf.cast(x, tf.int32), x[:, :2], x[:, 2:]
    return {
        "% of integers": whole % 3 + 10 * (whole % -3),
        "% of floats": x % 0.1 + x % -2,
        "// of integers": whole // 3 + 100 * (whole // -3),
        "// of floats": x // 0.1,
        "one_hot": tf.one_hot(whole, 3),
        "one_hot of integers": tf.one_hot(tf.cast(x, tf.int64), 3, 5, -1, axis=1),
        "where": tf.where(x > 0, tf.math.log(x), 1 / (x - 1)),
        "where of version 1": tf.compat.v1.where(x[:, 0] > 0, x / x[:, :1], x),
        "where of integers": tf.where(x > 0, whole, -1),
        "divide_no_nan": tf.math.divide_no_nan(first, second),
        "atan2": tf.atan2(first, second),
        "round": tf.round(x),
        "argmax": tf.stack([tf.argmax(x, 1), tf.argmin(x, 1)], 1),
        "mean of integers": tf.reduce_mean(whole, 1),
        "log1p": tf.math.log1p(tf.abs(x)) + tf.math.softplus(x * 100),
        "expm1": tf.math.expm1(x),
        "logsumexp": tf.reduce_logsumexp(x * 100, 1),
        "l2_normalize": tf.math.l2_normalize(x, 1),
        "pow": tf.pow(x, 2) + tf.pow(tf.abs(x), tf.abs(x)),
        "clip": tf.clip_by_value(first, second, 1),
        "sequence_mask": tf.sequence_mask(whole[:, 0], 3),
        "argsort": tf.argsort(x, stable=True),
    }


def test_each_operator_gives_tensorflows_answer():
    import tensorflow as tf

    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, (None, 4))
        results = {name: tf.identity(tf.cast(item, tf.float32)) for name, item in operators(tf, x).items()}
        expected = session.run(results, {x: ROWS})
    outputs = {item.name: (name,) for name, item in results.items()}
    exported = ExportedGraph({x.name: ("x",)}, outputs, graph_def=graph.as_graph_def().SerializeToString())
    simple = simplify(tf_to_onnx.main(exported), [{x.name: ROWS[:size]} for size in (1, 2)])
    model = ir.to_proto(ir.Model(simple, ir_version=IR_VERSION)).SerializeToString()
    found = dict(
        zip(results, onnxruntime.InferenceSession(model).run(list(outputs), {x.name: ROWS}), strict=True)
    )
    assert [name for name in results if not np.allclose(found[name], expected[name], 1e-5, 1e-5, True)] == []
