"""Running a torch model, and exporting it as ONNX."""

from __future__ import annotations

import inspect
import io
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Callable
from unittest import mock

import numpy as np
import torch
import torch.onnx.utils

from ..errors import Refusal
from . import nests
from .messages import ExportedGraph, TraceRequest
from .stacks import user_line
from .torch_aliases import aliases_in_step, line_that_writes_to_a_view, views_of_one_row
from .torch_branches import refuse_branches
from .torch_gaps import IS_OLD, RELEASE, Ranked, exporter_gaps_filled
from .traceable import TraceableModel, as_array, weights_mismatch

# From torch 2.0 the exporter accepts opset 18, but at first it wrote that set's reductions wrongly.
_OPSETS = range(18 if RELEASE >= (2, 5) else 17, 8, -1)


class TorchModel:
    def __init__(self, build: Callable[[], TraceableModel], request: TraceRequest, seed: int) -> None:
        torch.manual_seed(seed)
        torch.set_num_threads(1)
        self.traceable, self._request = build(), request
        _load(self.traceable, request.weights, request.spare)
        self.traceable.model.eval()

    def prepare(self, inputs: nests.Flat) -> None:
        """Do nothing: a torch model has its weights already."""

    def run(self, inputs: nests.Flat) -> nests.Flat:
        with torch.no_grad():
            return {path: as_array(item) for path, item in self._call(_tensors(inputs)).items()}

    def export(self, inputs: nests.Flat) -> ExportedGraph:
        with torch.no_grad():
            has_no_branches = refuse_branches(self._call, lambda: _tensors(inputs))
        paths = list(self.run(inputs))
        call = self._call

        class Step(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                with torch.no_grad(), nullcontext() if IS_OLD else aliases_in_step(views):
                    outputs = call(dict(zip(inputs, tensors)))
                    return tuple(outputs[path].clone() for path in paths)

        step = Step().eval()
        step.model = self.traceable.model
        graph = ExportedGraph(
            {f"rlexport_in{at}": path for at, path in enumerate(inputs)},
            {f"rlexport_out{at}": path for at, path in enumerate(paths)},
            has_no_branches=has_no_branches,
        )
        if IS_OLD:
            graph.unfollowed_write = line_that_writes_to_a_view(lambda: self.run(inputs))
        one_row = {path: array[:1] for path, array in inputs.items()}
        with exporter_gaps_filled(lambda: self.run(inputs)):
            views = {} if IS_OLD else views_of_one_row(lambda: self.run(one_row))
            graph.onnx = _export(step, tuple(_tensors(inputs).values()), graph.inputs, graph.outputs)
        return graph

    @contextmanager
    def ordering_ties(self) -> Iterator[None]:
        """Have `topk` take the first among equals, as ONNX does."""
        with mock.patch.object(torch, "topk", _first_topk), mock.patch.object(
            torch.Tensor, "topk", _first_topk
        ):
            yield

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


def _first_topk(
    input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **names: Any
) -> Any:
    dim = names.get("axis", dim)
    scores = input.detach().double().numpy()
    order = torch.from_numpy(np.argsort(-scores if largest else scores, dim, "stable")).narrow(dim, 0, k)
    return Ranked(input.gather(dim, order), order)


def _tensors(inputs: nests.Flat) -> nests.Flat:
    return {path: torch.from_numpy(array.copy()) for path, array in inputs.items()}


def _load(traceable: TraceableModel, stored: dict[str, Any], spare: str) -> None:
    own = (traceable.tensors or traceable.model.state_dict)()
    weights = {name: array for name, array in stored.items() if name in own or not re.fullmatch(spare, name)}
    problems = [
        f"the checkpoint lacks {name!r}" for name in own if name not in weights and own[name] is not None
    ]
    problems += [f"the model lacks {name!r}" for name in weights if name not in own]
    for name, array in weights.items():
        is_lazy = type(own.get(name)).__name__.startswith("Uninitialized")
        if not is_lazy and hasattr(own.get(name), "shape") and tuple(own[name].shape) != array.shape:
            problems.append(
                f"{name!r} is {array.shape} in the checkpoint and {tuple(own[name].shape)} in the model"
            )
    if problems:
        raise weights_mismatch(problems)
    restore = traceable.restore or traceable.model.load_state_dict
    restore({name: torch.from_numpy(np.array(array)) for name, array in weights.items()})


def _export(step: Any, tensors: tuple[Any, ...], inputs: dict[str, Any], outputs: dict[str, Any]) -> bytes:
    """Export with the tracing exporter, which every torch has.

    `verbose` puts each node's Python stack in its doc string, for messages. No artifact keeps that.
    """
    wanted = {"dynamo": False, "verbose": True, "strip_doc_string": False}
    known = inspect.signature(torch.onnx.export).parameters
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
                **{name: value for name, value in wanted.items() if name in known},
            )
        except Refusal:
            raise
        except Exception as error:  # The exporter raises every kind, assertions too.
            if "Unsupported ONNX opset version" in str(error):
                continue
            raise _failed_export(error) from error
        return file.getvalue()
    raise Refusal("unsupported", f"torch {torch.__version__} is too old to export the model.")


def _failed_export(error: Exception) -> Refusal:
    """Return a refusal with the user's line: the one that raised, or that made the node that the exporter was at."""
    stack = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        nodes = [item for item in frame.f_locals.values() if isinstance(item, torch._C.Node)]
        if nodes and frame.f_code.co_name == "_run_symbolic_function":
            stack = nodes[0].sourceRange()
            break
        stack = f"{frame.f_code.co_filename}({line}): {frame.f_code.co_name}\n{stack}"
    place = user_line(stack)
    reason = re.split(r"\n| Please |  ?\[Caused by", str(error).strip())[0][:300].rstrip(". ")
    return Refusal(
        "unsupported",
        f"torch {torch.__version__} can't export the model{f' at {place}' if place else ''}: "
        f"{reason or type(error).__name__}. Write that step with other tensor operations. The weights still fit.",
    )
