"""Finding where Python code looks at the data, which a trace would freeze.

Samples can miss a rare branch. So each value that leaves torch is replaced by others, one at a time. It is
harmless if the outputs are then computed in the same way, or if the code at that place raises on purpose.
"""

from __future__ import annotations

import dis
import os
import sys
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch

from ..errors import Refusal
from . import nests

_EXITS = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
    "is_nonzero",
}
_EXITS |= {"equal", "allclose", "__contains__"}
_FAR = 10**6
_MAX_PLACES = 64


@dataclass
class _Exit:
    code: Any
    line: int
    value: Any


def refuse_branches(call: Callable[[nests.Flat], nests.Flat], inputs: Callable[[], nests.Flat]) -> bool:
    """Refuse a model whose Python code depends on the data. Return whether all of it could be watched."""
    try:
        exits, histories = _watch(call, inputs(), {})
    except Exception:  # This torch or this model can't take a Tensor subclass. The samples are still checked.
        return False
    firsts = {(item.code, item.line): at for at, item in reversed(list(enumerate(exits)))}
    for at in sorted(firsts.values())[:_MAX_PLACES]:
        for other in _others(exits[at].value):
            try:
                is_harmless = _watch(call, inputs(), {at: other})[1] == histories
            except Exception as error:
                is_harmless = _is_raised_by(error, exits[at].code)
            if not is_harmless:
                raise Refusal(
                    "unsupported",
                    f"The model's Python code depends on the data at {exits[at].code.co_filename}, line "
                    f"{exits[at].line}, and a trace would keep only one outcome. Write it with tensor operations, "
                    "such as torch.where.",
                )
    return len(firsts) <= _MAX_PLACES


def _watch(
    call: Callable[[nests.Flat], nests.Flat], inputs: nests.Flat, replaced: dict[int, Any]
) -> tuple[list[_Exit], dict[nests.Path, Any]]:
    """Run the model, and return each exit in order, and each output's values with a hash of the operations that
    led to it.
    """
    exits: list[_Exit] = []

    class Watched(torch.Tensor):  # type: ignore[misc]
        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            result = super().__torch_function__(function, types, arguments, options or {})
            name = getattr(function, "__name__", "")
            if name in _EXITS:
                exits.append(_Exit(*_caller(), result))
                return replaced.get(len(exits) - 1, result)
            history = hash((name, *map(_history, nests.flatten([arguments, options]).values())))
            for item in nests.flatten(arguments[0] if name == "__setitem__" else result).values():
                if isinstance(item, cls):
                    item.history = history
            return result

    watched = {path: item.as_subclass(Watched) for path, item in inputs.items()}
    for path, item in watched.items():
        item.history = hash(path)
    outputs = call(watched)
    seen = list(exits)
    return seen, {path: (_history(item), item.detach().numpy().tobytes()) for path, item in outputs.items()}


def _history(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return getattr(value, "history", None)
    return repr(value) if isinstance(value, (int, float, str, slice)) else None


def _caller() -> tuple[Any, int]:
    """Return the nearest code that is not the machinery of tensors."""
    frame: Any = sys._getframe(2)
    torch_folder = os.path.dirname(torch.__file__)
    while os.path.dirname(frame.f_code.co_filename) == torch_folder:
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def _others(value: Any) -> list[Any]:
    array = np.asarray(value)
    others = [~array] if array.dtype == bool else [array + step for step in np.array([1, _FAR, -_FAR])]
    others = [np.asarray(other).astype(array.dtype) for other in others]
    return others if isinstance(value, np.ndarray) else [other.tolist() for other in others]


def _is_raised_by(error: Exception, code: Any) -> bool:
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    return last.tb_frame.f_code is code and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
