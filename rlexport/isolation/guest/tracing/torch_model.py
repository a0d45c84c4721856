"""Running a torch model, and exporting it as ONNX."""

from __future__ import annotations

import inspect
import io
import re
import sys
from functools import partial, reduce
from typing import Any, Callable

import numpy as np
import torch
import torch.onnx.utils

from ..errors import Refusal
from . import nests
from .messages import ExportedGraph, TraceRequest
from .torch_branches import refuse_branches
from .traceable import TraceableModel, as_array, weights_mismatch

_OPSETS = range(18, 8, -1)


class TorchModel:
    def __init__(self, build: Callable[[], TraceableModel], request: TraceRequest, seed: int) -> None:
        torch.manual_seed(seed)
        torch.set_num_threads(1)
        self.traceable, self._request = build(), request
        _load(self.traceable.model, request.weights, request.spare)
        self.traceable.model.eval()

    def prepare(self, inputs: nests.Flat) -> None:
        """Do nothing: a torch model has its weights already."""

    def run(self, inputs: nests.Flat) -> nests.Flat:
        with torch.no_grad():
            return {path: as_array(item) for path, item in self._call(_tensors(inputs)).items()}

    def export(self, inputs: nests.Flat) -> ExportedGraph:
        with torch.no_grad():
            refuse_branches(self._call, lambda: _tensors(inputs))
        paths = list(self.run(inputs))
        call = self._call

        class Step(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                outputs = call(dict(zip(inputs, tensors)))
                return tuple(outputs[path].clone() for path in paths)

        step = Step().eval()
        step.model = self.traceable.model
        graph = ExportedGraph(
            {f"rlexport_in{at}": path for at, path in enumerate(inputs)},
            {f"rlexport_out{at}": path for at, path in enumerate(paths)},
        )
        graph.onnx = _export(step, tuple(_tensors(inputs).values()), graph.inputs, graph.outputs)
        return graph

    def depends_on_mode(self, inputs: nests.Flat) -> bool:
        """Return whether dropout or batch statistics change the answer. This spoils the model, so it comes last."""
        before = self.run(inputs)[("dist_inputs",)]
        self.traceable.model.train()
        return not np.allclose(self.run(inputs)[("dist_inputs",)], before, 1e-4, 1e-6, equal_nan=True)

    def _call(self, tensors: nests.Flat) -> nests.Flat:
        types = self._request.dtypes
        typed = {
            path: item.to(getattr(torch, types[path])) if path in types else item
            for path, item in tensors.items()
        }
        return self.traceable.call(self._request.samples, typed)


def _tensors(inputs: nests.Flat) -> nests.Flat:
    return {path: torch.from_numpy(array.copy()) for path, array in inputs.items()}


def _load(model: Any, stored: dict[str, Any], spare: str) -> None:
    own = model.state_dict()
    weights = {name: array for name, array in stored.items() if name in own or not re.fullmatch(spare, name)}
    problems = [f"the checkpoint lacks {name!r}" for name in own if name not in weights]
    problems += [f"the model lacks {name!r}" for name in weights if name not in own]
    for name, array in weights.items():
        is_lazy = type(own.get(name)).__name__.startswith("Uninitialized")
        if name in own and not is_lazy and tuple(own[name].shape) != array.shape:
            problems.append(
                f"{name!r} is {array.shape} in the checkpoint and {tuple(own[name].shape)} in the model"
            )
    if problems:
        raise weights_mismatch(problems)
    model.load_state_dict({name: torch.from_numpy(np.array(array)) for name, array in weights.items()})


def _export(step: Any, tensors: tuple[Any, ...], inputs: dict[str, Any], outputs: dict[str, Any]) -> bytes:
    """Export with the tracing exporter: every torch has it, and it puts no paths in the graph."""
    fill_exporter_gaps()
    options = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    for opset in _OPSETS:
        file = io.BytesIO()
        try:
            torch.onnx.export(
                step,
                tensors,
                file,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in inputs},
                opset_version=opset,
                **options,
            )
        except (ValueError, RuntimeError) as error:
            if "Unsupported ONNX opset version" in str(error):
                continue
            reason = str(error).strip().splitlines()[0][:300]
            raise Refusal(
                "unsupported", f"torch {torch.__version__} can't export the model: {reason}"
            ) from error
        return file.getvalue()
    raise Refusal("unsupported", f"torch {torch.__version__} is too old to export the model.")


def fill_exporter_gaps() -> None:
    # It imports the onnx package only to look for custom functions, and an old environment may lack that.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.onnx") and "_add_onnxscript_fn" in vars(module):
            vars(module)["_add_onnxscript_fn"] = lambda proto, *_: proto
    torch.nanmean = torch.Tensor.nanmean = _nanmean
    if int(torch.__version__.partition(".")[0]) < 2:
        torch.broadcast_tensors, torch.cat = _broadcast, partial(_concatenate, torch.cat)


def _nanmean(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """Return a mean that old exporters can trace. A dueling head centres its advantages with `nanmean`."""
    counts = ~torch.isnan(tensor)
    total = torch.where(counts, tensor, torch.zeros_like(tensor)).sum(*arguments, **options)
    return total / counts.to(tensor.dtype).sum(*arguments, **options)


def _broadcast(*tensors: Any) -> tuple[Any, ...]:
    """Broadcast tensors by arithmetic.

    Every distribution broadcasts its parameters, with an operator that old exporters lack.
    """
    whole = sum(torch.zeros_like(item, dtype=torch.float32) for item in tensors)
    return tuple(item.expand_as(whole) for item in tensors)


def _concatenate(plain: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
    """Concatenate tensors after casting them to one type.

    Old exporters forget that torch promotes the parts to one type, as it does a one-hot action.
    """
    common = reduce(torch.promote_types, (item.dtype for item in tensors))
    return plain([item.to(common) for item in tensors], *arguments, **options)
