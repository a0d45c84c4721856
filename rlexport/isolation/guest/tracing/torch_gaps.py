"""What RLlib's own code uses and torch's exporter lacks. The live answers are recorded before this applies."""

from __future__ import annotations

import sys
from functools import partial, reduce
from typing import Any

import torch
import torch.onnx.utils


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
