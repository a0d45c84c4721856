"""Small ONNX graphs, and the means to run one on each engine."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from rlexport.formats.graph_check import IR_VERSION, OPSET
from rlexport.formats.spec import Graph, Tensor
from rlexport.runtime.engines.onnx_runtime import Session
from rlexport.runtime.engines.program import read_program
from tests.compilers import assert_compiles_cleanly

HEADER = f'<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>'


def model_of(body, inputs, constants=None, outputs=("y",)):
    """`body` is in ONNX's text syntax. The inputs' first axis is free."""
    model = parser.parse_model(f"{HEADER} test () => () {{ {body} }}")
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, ["batch", *array.shape[1:]]))
    for name, value in (constants or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def on_onnxruntime(model, inputs):
    sides = model.graph.input, model.graph.output
    graph = Graph(*(tuple(Tensor(value.name, "float32", ()) for value in side) for side in sides))
    return Session(model.SerializeToString(), b" ", graph, threads=1, tuned=False).run(inputs)


def torch_graph(model, device):
    from rlexport.runtime.engines.on_torch.graph import TorchGraph
    from rlexport.runtime.engines.on_torch.operators import OPERATORS

    return TorchGraph(read_program(model, b"", "torch", OPERATORS), device, {})


def on_torch(model, inputs, device="cpu"):
    from rlexport.runtime.engines.on_torch.staging import run_once

    graph = torch_graph(model, device)
    return graph.finish(run_once(graph, inputs, device))


def on_tensorflow(model, inputs):
    from rlexport.runtime.engines.on_tensorflow.graph import eagerly, run_traced, trace

    with eagerly():
        return run_traced(trace(model, b"", {}), inputs, [value.name for value in model.graph.output])


def on_c(model, inputs):
    return each_on_c([(model, inputs)])[0]


def each_on_c(graphs):
    """Run each (model, inputs) from one source, which must also compile as C and as C++ without a warning."""
    from rlexport.runtime.engines.in_c.engine import Library
    from rlexport.runtime.engines.in_c.source import Source

    source = Source()
    for at, (model, inputs) in enumerate(graphs):
        source.add(f"test{at}", model, b"", inputs)
    assert_compiles_cleanly("-Wno-unused-function", "-fsyntax-only", "-", text=source.text())
    library = Library(source)
    return [library.row_call(f"test{at}")(inputs) for at, (_, inputs) in enumerate(graphs)]


def assert_same_arrays(found, expected, label=""):
    assert len(found) == len(expected), label
    for one, other in zip(found, map(np.asarray, expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape), label
        if other.dtype.kind == "f":
            tolerance = 1e-9 if other.dtype == np.float64 else 1e-4
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=label)
        else:
            np.testing.assert_array_equal(one, other, err_msg=label)


def assert_capturable(model, inputs):
    """After one run, the torch engine neither reads a value from the device nor sends it anything.

    The `meta` device has no values, so a read fails; a tensor from the host shows in an operator's arguments.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class OnlyOnDevice(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            given = torch.utils._pytree.tree_leaves((args, kwargs))
            assert all(item.is_meta for item in given if isinstance(item, torch.Tensor)), operator
            return operator(*args, **(kwargs or {}))

    graph, memo = torch_graph(model, "meta"), {}
    tensors = [torch.tensor(array).to("meta") for array in inputs]
    graph(tensors, memo)
    with OnlyOnDevice():
        assert all(output.is_meta for output in graph(tensors, memo))
