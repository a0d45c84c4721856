"""An ONNX graph as one tf.function with a free batch size."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tensorflow import Tensor

from rlexport.errors import Error
from rlexport.formats.spaces import Array
from rlexport.runtime.engines.on_tensorflow.operators import OPERATORS
from rlexport.runtime.engines.program import (
    SETTINGS,
    STRAY_INDEX,
    Program,
    Step,
    inferred_shapes,
    read_program,
    results,
    varying_setting,
)

# These settings may follow the batch size, so the operators take them as tensors.
_SETTINGS = {
    **SETTINGS,
    **dict.fromkeys(("ConstantOfShape", "Expand", "Range", "Reshape", "Tile"), ()),
    "Slice": (3, 4),
}


def eagerly() -> AbstractContextManager[None]:
    """Run a block in eager mode.

    Importing RLlib turns eager mode off for the whole process.
    """
    context: AbstractContextManager[None] = tf.__internal__.eager_context.eager_mode()
    return context


def trace(model: onnx.ModelProto, weights: bytes, variables: dict[str, Any]) -> Any:
    """Return a concrete function from the inputs, by position, to the outputs, by name.

    The weights go into `variables`, which a policy's graphs share and the caller must keep.
    """
    program = read_program(model, weights, "tensorflow", OPERATORS)
    shapes = inferred_shapes(model)
    for name, key in program.weight_keys.items():
        if key not in variables:
            variables[key] = tf.Variable(program.constants[name], trainable=False)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    signature = [
        tf.TensorSpec(shapes[name], onnx.helper.tensor_dtype_to_np_dtype(types[name]), name)
        for name in program.inputs
    ]

    def run(*inputs: Tensor) -> dict[str, Tensor]:
        values = _Values(program, variables, inputs)
        for step in program.steps:
            values.run(step, shapes)
        return {name: values.tensor(name) for name in program.outputs}

    return tf.function(run, autograph=False).get_concrete_function(*signature)


def run_traced(function: Any, inputs: Sequence[Array], outputs: Sequence[str]) -> list[Array]:
    try:
        found = function(*map(tf.constant, inputs))
    except tf.errors.InvalidArgumentError as error:
        if STRAY_INDEX in error.message:
            raise Error("bad-observation", STRAY_INDEX) from None
        raise
    return [np.array(found[name].numpy()) for name in outputs]


class _Values:
    """What is known while tracing is an array; the rest is a tensor."""

    def __init__(self, program: Program, variables: dict[str, Any], inputs: Sequence[Tensor]) -> None:
        self._arrays: dict[str, Any] = {"": None, **program.constants}
        self._tensors: dict[str, Tensor] = {"": None, **dict(zip(program.inputs, inputs, strict=True))}
        self._variables = {name: variables[key] for name, key in program.weight_keys.items()}
        self._partial: dict[str, Any] = {}  # Shapes, with -1 for the batch size.

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = tf.convert_to_tensor(self._variables.get(name, self._arrays[name]))
        return self._tensors[name]

    def run(self, step: Step, shapes: dict[str, list[int | None]]) -> None:
        if all(name in self._arrays for name in step.inputs):
            self._arrays.update(self._computed(step, self._arrays))
            return
        for name, y in zip(step.outputs, self._apply(step, self.tensor), strict=False):
            if not name:
                continue
            y.set_shape(shapes.get(name))
            if step.op in ("Add", "Sub") and y.dtype.is_floating and self._arrays.keys() & step.inputs:
                y = tf.ensure_shape(
                    y, y.shape
                )  # Or Grappler makes x + (a - b) of (x + a) - b, which rounds otherwise.
            self._tensors[name] = y
            if step.op == "Shape":
                sizes = self.tensor(step.inputs[0]).shape.as_list()
                part = slice(step.attributes.get("start"), step.attributes.get("end"))
                self._learn(name, np.array([-1 if size is None else size for size in sizes[part]], np.int64))
        picks_sizes = step.op in ("Gather", "Slice") and step.inputs[0] in self._partial
        if picks_sizes and all(name in self._arrays for name in step.inputs[1:]):
            known = {**self._arrays, **self._partial}
            self._learn(step.outputs[0], self._computed(step, known)[step.outputs[0]])

    def _learn(self, name: str, sizes: Any) -> None:
        """Record a value's sizes.

        Sizes that don't involve the batch are constants, and can serve as settings.
        """
        if (sizes < 0).any():
            self._partial[name] = sizes
        else:
            self._arrays[name] = sizes
            del self._tensors[name]

    def _computed(self, step: Step, arrays: dict[str, Any]) -> dict[str, Any]:
        with tf.init_scope(), tf.device("/CPU:0"):
            found = self._apply(step, lambda name: tf.constant(arrays[name]) if name else None)
            return {name: np.asarray(y) for name, y in zip(step.outputs, found, strict=False) if name}

    def _apply(self, step: Step, tensor: Any) -> Sequence[Tensor]:
        inputs = []
        for at, name in enumerate(step.inputs):
            if not name or at not in _SETTINGS.get(step.op, ()):
                inputs.append(tensor(name))
            elif name in self._arrays:
                inputs.append(self._arrays[name].tolist())
            else:
                raise varying_setting("tensorflow", step)
        return results(OPERATORS[step.op](*inputs, **step.attributes))
