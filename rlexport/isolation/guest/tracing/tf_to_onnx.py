"""A frozen TensorFlow graph as ONNX. This needs tf2onnx, and none of the user's code."""

from __future__ import annotations

from ..errors import Refusal
from .messages import ExportedGraph
from .tf_gaps import fill_gaps

_OPSET = 18


def main(exported: ExportedGraph) -> bytes:
    import tensorflow as tf
    import tf2onnx

    graph = tf.compat.v1.GraphDef.FromString(exported.graph_def)
    for node in graph.node:
        node.device = ""
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph,
            input_names=list(exported.inputs),
            output_names=list(exported.outputs),
            opset=_OPSET,
            custom_rewriter=[fill_gaps],
        )
    except (ValueError, KeyError) as error:
        raise Refusal(
            "unsupported", f"tf2onnx can't convert the model's graph: {str(error)[:300]}"
        ) from error
    return bytes(model.SerializeToString())
