"""Writing a planned graph as ONNX. The bytes depend on nothing but the plan, since the id hashes them."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlexport.exporter.building.graphs import Plan
from rlexport.exporter.building.nodes import Node
from rlexport.formats.graph_check import IR_VERSION, OPSET
from rlexport.formats.spec import WEIGHTS_FILE, Tensor


def encode_graph(name: str, plan: Plan, offsets: Mapping[str, int]) -> bytes:
    """`offsets` says where each weight begins in the weights file."""
    output_names = {node: output for output, node in plan.outputs.items()}
    names: dict[Node | None, str] = {None: ""}
    nodes: list[onnx.NodeProto] = []
    emitted: dict[Node | None, onnx.NodeProto] = {}
    initializers: dict[str, onnx.TensorProto] = {}
    for index, node in enumerate(plan.nodes):
        names[node] = f"t{index}"
        if node.op == "input":
            names[node] = node.name
        elif node.op == "chosen":
            names[node] = names[plan.chosen[node.name]]
        elif node.op == "weight":
            names[node] = f"weights/{node.name}"
            initializers[names[node]] = _external(names[node], node, offsets[node.name])
        elif node.op == "literal":
            value = numpy_helper.from_array(np.asarray(node.value))
            nodes.append(helper.make_node("Constant", [], [names[node]], value=value))
        elif node.op == "output":
            results = emitted[node.inputs[0]].output
            results.extend(f"{results[0]}_{at}" for at in range(len(results), node.attributes["count"]))
            names[node] = results[node.attributes["index"]]
        else:
            names[node] = output_names.get(node, names[node])
            inputs = [names[item] for item in node.inputs]
            while inputs and not inputs[-1]:
                inputs.pop()
            emitted[node] = helper.make_node(node.op, inputs, [names[node]], **node.attributes)
            nodes.append(emitted[node])
    for output, node in plan.outputs.items():
        if names[node] != output:
            nodes.append(helper.make_node("Identity", [names[node]], [output]))
    inputs_info, outputs_info = (
        [_info(item) for item in side] for side in (plan.interface.inputs, plan.interface.outputs)
    )
    graph = helper.make_graph(nodes, name, inputs_info, outputs_info, list(initializers.values()))
    model = helper.make_model(
        graph, producer_name="rlexport", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    return bytes(model.SerializeToString(deterministic=True))


def _info(tensor: Tensor) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_value_info(tensor.name, dtype, ["batch", *tensor.shape])


def _external(name: str, node: Node, offset: int) -> onnx.TensorProto:
    assert node.value is not None
    tensor = onnx.TensorProto(
        name=name,
        dims=node.value.shape,
        data_type=helper.np_dtype_to_tensor_dtype(node.value.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", node.value.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
