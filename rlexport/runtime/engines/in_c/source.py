"""A policy's graphs as static C functions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from rlexport.errors import Error, brief
from rlexport.formats import spec
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.spaces import Array
from rlexport.runtime.engines.in_c.functions import Constants, Function, Lacking, Tensor
from rlexport.runtime.engines.in_c.helpers import helpers_for
from rlexport.runtime.engines.in_c.operators import OPERATORS
from rlexport.runtime.engines.onnx_runtime import Session
from rlexport.runtime.engines.program import (
    SETTINGS,
    Program,
    Step,
    lacks,
    read_program,
    results,
    varying_setting,
)

_PREAMBLE = """\
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) || defined(_MSC_VER)
#define RESTRICT __restrict
#else
#define RESTRICT
#endif
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "Compile this file without -ffast-math: it would hide NaN, and change the actions."
#endif
"""


class Signature(NamedTuple):
    """A function's name and parameters: pointers to its inputs, its outputs, and each part of its workspace."""

    name: str
    inputs: Sequence[spec.Tensor]
    outputs: Sequence[spec.Tensor]
    workspace: dict[str, int]  # How many numbers of each C type.


class Source:
    def __init__(self) -> None:
        self.constants = Constants()
        self.signatures: dict[str, Signature] = {}
        self._definitions: list[str] = []

    def add(self, name: str, model: onnx.ModelProto, weights: bytes, inputs: Sequence[Array]) -> None:
        """Add a graph, for inputs of these shapes. Their values only have to be valid."""
        program, function = read_program(model, weights, "c", OPERATORS), Function()
        known = program.constants | _computed(program, model, weights, inputs)
        values = {
            key: function.input(array.shape, array.dtype)
            for key, array in zip(program.inputs, inputs, strict=True)
        }
        for step in program.steps:
            if not all(key in known for key in step.outputs if key):
                named = [
                    key.removeprefix("weights_")[:100] for key in step.inputs if key in program.weight_keys
                ]
                function.label = ", ".join([step.op, *named[:1]])
                values.update(zip(step.outputs, _write(step, function, values, known), strict=False))
        function.label = "The outputs"
        values |= {key: function.constant(known[key]) for key in program.outputs if key in known}
        for key in program.outputs:
            function.output(values[key])
        definition, workspace = function.finish(f"{name}_graph", self.constants)
        self._definitions.append(definition)
        sides = (
            [spec.Tensor(key, values[key].dtype.name, values[key].shape) for key in side]  # type: ignore[arg-type]
            for side in (program.inputs, program.outputs)
        )
        self.signatures[name] = Signature(f"{name}_graph", next(sides), next(sides), workspace)

    def text(self) -> str:
        helpers = helpers_for("".join(self._definitions))
        return "\n".join([_PREAMBLE, *self.constants.definitions, *helpers, *self._definitions])


def policy_source(bundle: Bundle) -> Source:
    """Return the bundle's graphs, for one row. Callers size their buffers by the spec, so it must fit exactly."""
    source, probes = Source(), decode_tensors(bundle.probes, spec.PROBES_FILE)
    for name, data in bundle.graphs.items():
        graph = bundle.policy.graphs[name]
        inputs = [probes[f"input/{tensor.name}"][:1] for tensor in graph.inputs]
        source.add(name, onnx.load_model_from_string(data), bundle.weights, inputs)
        found = source.signatures[name]
        stated = [(item.name, item.dtype, (1, *item.shape)) for item in (*graph.inputs, *graph.outputs)]
        if stated != [(item.name, item.dtype, item.shape) for item in (*found.inputs, *found.outputs)]:
            raise Error("corrupt", f"The artifact's spec does not fit the inputs and outputs of {name}.onnx.")
    return source


def _computed(
    program: Program, model: onnx.ModelProto, weights: bytes, inputs: Sequence[Array]
) -> dict[str, Array]:
    """Return the values that follow from constants and shapes alone, as ONNX Runtime computes them."""
    fixed, names = {"", *program.constants}, list[str]()
    for step in program.steps:
        if step.op in ("Shape", "Size") or fixed.issuperset(
            step.inputs[:1] if step.op == "CastLike" else step.inputs
        ):
            fixed.update(step.outputs)
            names += filter(None, step.outputs)
    if not names:
        return {}
    asking = onnx.ModelProto()
    asking.CopyFrom(model)
    del asking.graph.output[:]
    asking.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    graph = spec.Graph(
        *(tuple(spec.Tensor(name, "float32", ()) for name in side) for side in (program.inputs, names))
    )
    session = Session(asking.SerializeToString(), weights or b" ", graph, threads=1, tuned=False)
    return dict(zip(names, session.run(inputs), strict=True))


def _write(
    step: Step, function: Function, values: Mapping[str, Tensor], known: Mapping[str, Array]
) -> Sequence[Tensor]:
    def argument(at: int, key: str) -> Any:
        if not key:
            return None
        if at not in SETTINGS.get(step.op, ()):
            return function.constant(known[key]) if key in known else values[key]
        if key not in known:
            raise varying_setting("c", step)
        return known[key].tolist()

    try:
        return results(
            OPERATORS[step.op](*(argument(*item) for item in enumerate(step.inputs)), **step.attributes)
        )
    except Lacking as error:
        raise lacks("c", f"{step.op} {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise lacks("c", f"this use of {step.op} ({brief(str(error), 200)})") from error
