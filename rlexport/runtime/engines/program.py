"""An ONNX graph as plain data, for the engines that run it operator by operator."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import Array

# An operator takes its inputs by position, with None for an absent one, and its attributes by name.
Operators = Mapping[str, Callable[..., Any]]

# The inputs that say how an operator works rather than what it works on. It gets them as Python values.
SETTINGS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "Trilu", "Unsqueeze"), (1,)),
    **{
        f"Reduce{kind}": (1,)
        for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    },
    "ConstantOfShape": (0,),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
STRAY_INDEX = "The network looks up an index that is out of range for this input."
# These have further outputs that only training uses.
_ONE_OUTPUT = ("BatchNormalization", "LayerNormalization", "MaxPool")


class Step(NamedTuple):
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    constants: dict[str, Array]
    # For the constants in the weights file: a key that is the same in each graph that shares them.
    weight_keys: dict[str, str]
    inputs: Sequence[str]
    outputs: Sequence[str]


def read_program(model: onnx.ModelProto, weights: bytes, engine: str, operators: Operators) -> Program:
    """Read a graph's steps and constants. Refuse, by name, whatever the engine's table lacks."""
    graph = model.graph
    constants = {tensor.name: read_tensor(tensor, weights) for tensor in graph.initializer}
    weight_keys = {
        tensor.name: f"{_offset(tensor)}_{tensor.data_type}_{'x'.join(map(str, tensor.dims))}"
        for tensor in graph.initializer
        if tensor.external_data
    }
    outputs = [value.name for value in graph.output]
    used = {name for node in graph.node for name in node.input if name} | set(outputs)
    steps, lacking = [], set()
    for node in graph.node:
        attributes = {item.name: _attribute(item, weights) for item in node.attribute}
        if node.op_type == "Constant":
            constants[node.output[0]] = constant_value(attributes)
            continue
        steps.append(Step(node.op_type, list(node.input), list(node.output), attributes))
        if node.op_type not in operators:
            lacking.add(node.op_type)
        elif unknown := _unknown_attributes(operators[node.op_type], attributes):
            lacking.add(f"{node.op_type} with {', '.join(unknown)}")
        elif attributes.get("training_mode") or (node.op_type in _ONE_OUTPUT and used & {*node.output[1:]}):
            lacking.add(f"{node.op_type} with its training outputs")
    if lacking:
        raise lacks(engine, listing(sorted(lacking), 20))
    inputs = [value.name for value in graph.input if value.name not in constants]
    return Program(steps, constants, weight_keys, inputs, outputs)


def lacks(engine: str, what: str) -> Error:
    return Error(
        "unsupported", f"The {engine} engine lacks {what}, which this policy uses. Use another engine."
    )


def varying_setting(engine: str, step: Step) -> Error:
    return lacks(engine, f"{brief(step.op)} with a shape or an axis that depends on the observation")


def read_tensor(tensor: onnx.TensorProto, weights: bytes) -> Array:
    """Return a tensor as an array.

    External data comes from `weights`, never from a file.
    """
    if not tensor.external_data and tensor.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.frombuffer(weights, dtype, math.prod(tensor.dims), _offset(tensor)).reshape(tuple(tensor.dims))


def constant_value(attributes: Mapping[str, Any]) -> Array:
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def results(value: Any) -> Sequence[Any]:
    """Return an operator's outputs, whether it has one or several."""
    return value if isinstance(value, tuple | list) else (value,)


def inferred_shapes(model: onnx.ModelProto) -> dict[str, list[int | None]]:
    """Return what ONNX can tell of each value's shape. A size that it can't tell, such as the batch's, is None."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes: dict[str, list[int | None]] = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            sizes = value.type.tensor_type.shape.dim
            shapes[value.name] = [size.dim_value if size.HasField("dim_value") else None for size in sizes]
    return shapes


def _offset(tensor: onnx.TensorProto) -> int:
    return int({entry.key: entry.value for entry in tensor.external_data}["offset"])


def _attribute(attribute: onnx.AttributeProto, weights: bytes) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        return read_tensor(value, weights)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    if attribute.name == "to":
        return helper.tensor_dtype_to_np_dtype(value).name
    return value.decode() if isinstance(value, bytes) else value


def _unknown_attributes(function: Callable[..., Any], attributes: Mapping[str, Any]) -> list[str]:
    known = inspect.signature(function).parameters if attributes else {}
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values()):
        return []
    return sorted(attributes.keys() - known.keys())
