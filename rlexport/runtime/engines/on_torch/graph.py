"""A program made ready for one device: constants computed and uploaded once, shape arithmetic on the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rlexport.errors import Error
from rlexport.formats.spaces import Array
from rlexport.runtime.engines.on_torch.operators import INDEXING, OPERATORS, check_indices
from rlexport.runtime.engines.program import SETTINGS, STRAY_INDEX, Program, Step, results, varying_setting

# The forms of a value: a tensor on the host, Python numbers, a tensor on the device, the same in half precision.
Form = Literal["host", "numbers", "device", "half"]
Key = tuple[str, Form]
# What follows from the batch size alone. A run fills it; later runs at that size skip the host's work.
Memo = dict[Key, Any]

_OPERATORS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "CheckIndices": check_indices,
    "AnyOf": lambda *flags: torch.stack(flags).any()[None],
}
_SETTINGS = {**SETTINGS, "CheckIndices": (1,)}
_HALVED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ABSENT: Key = ("", "host")
_STRAY = "rlexport/stray index"


class _Call(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Key]
    outputs: list[Key]
    memoized: bool
    spent: list[Key]  # No later call needs these, so their memory can go.


class TorchGraph:
    """One graph as calls of torch functions.

    `shared` lets a policy's graphs upload each weight once. `half` is the type for matrix products.
    """

    def __init__(self, program: Program, device: str, shared: dict[Key, Tensor], half: Any = None) -> None:
        self._device, self._half = device, half
        self._inputs: list[Key] = [(name, "device") for name in program.inputs]
        self._constants: dict[Key, Any] = {_ABSENT: None}
        for name, array in program.constants.items():
            self._constants[name, "host"] = torch.tensor(array, device="cpu")
        self._known = {*self._inputs, *self._constants}
        self._calls: list[_Call] = []
        self._shared, self._weight_keys = shared, program.weight_keys

        steps = list(_with_index_checks(program.steps))
        for step in steps:
            self._add_step(step)
        self._checks_indices = any(step.op == "AnyOf" for step in steps)
        names = [*program.outputs, _STRAY] if self._checks_indices else program.outputs
        self._outputs = [self._as(name, "device") for name in names]

        needed = set(self._outputs)
        for call in reversed(self._calls):
            call.spent.extend({*call.inputs} - needed)
            needed.update(call.inputs)
        self._constants = {key: value for key, value in self._constants.items() if key in needed}

    def __call__(self, inputs: Sequence[Tensor], memo: Memo) -> list[Tensor]:
        """Run the graph.

        Once they are arrays, the results go through `finish`.
        """
        values = dict(self._constants)
        values.update(zip(self._inputs, inputs, strict=True))
        for function, needs, outputs, memoized, spent in self._calls:
            if memoized and outputs[0] in memo:
                values.update((key, memo[key]) for key in outputs)
            else:
                found = function(*[values[key] for key in needs])
                values.update(zip(outputs, results(found), strict=False))
                if memoized:
                    memo.update((key, values.get(key)) for key in outputs)
            for key in spent:
                del values[key]
        return [values[key] for key in self._outputs]

    def finish(self, outputs: list[Array]) -> list[Array]:
        if self._checks_indices and outputs.pop().any():
            raise Error("bad-observation", STRAY_INDEX)
        return outputs

    def _add_step(self, step: Step) -> None:
        function: Callable[..., Any] = partial(_OPERATORS[step.op], **step.attributes)
        settings = _SETTINGS.get(step.op, ())
        on_host = [(name, "host") in self._known for name in step.inputs]
        if not all(on_host[at] for at in settings if at < len(on_host)):
            raise varying_setting("torch", step)
        form: Form = "host" if all(on_host) else "device"
        outputs: list[Key] = [
            (name or f"rlexport/unused {at}", "host" if step.op in ("Shape", "Size") else form)
            for at, name in enumerate(step.outputs)
        ]
        if form == "device" and self._half and step.op in _HALVED:
            form, function = "half", partial(_widened, function, self._half)
        if step.op == "Range":  # It needs its settings' type too.
            settings = ()
        inputs = [
            self._as(name, "numbers" if at in settings else form) for at, name in enumerate(step.inputs)
        ]
        self._add(function, inputs, outputs, memoized=outputs[0][1] == "host")

    def _as(self, name: str, form: Form) -> Key:
        """Return the value in this form, converted if need be."""
        key = (name, form)
        if not name or key in self._known:
            return key if name else _ABSENT
        source: Key = (name, "host") if (name, "host") in self._known else (name, "device")
        convert = (
            _numbers if form == "numbers" else partial(_moved, self._device, form == "half" and self._half)
        )
        if name in self._weight_keys:
            place = (self._weight_keys[name], form)
            if place not in self._shared:
                (self._shared[place],) = results(convert(self._constants[source]))
            self._constants[key] = self._shared[place]
            self._known.add(key)
        else:
            self._add(convert, [source], [key], memoized=source[1] == "host")
        return key

    def _add(
        self, function: Callable[..., Any], inputs: list[Key], outputs: list[Key], *, memoized: bool
    ) -> None:
        if all(key in self._constants for key in inputs):
            found = function(*(self._constants[key] for key in inputs))
            self._constants.update(zip(outputs, results(found), strict=False))
        else:
            self._calls.append(_Call(function, inputs, outputs, memoized, []))
        self._known.update(outputs)


def _with_index_checks(steps: Sequence[Step]) -> Iterator[Step]:
    flags = []
    for number, step in enumerate(steps):
        if step.op in INDEXING:
            data, indices, *rest = step.inputs
            shape, safe, flag = (f"rlexport/{part} {number}" for part in ("shape", "indices", "flag"))
            where = {key: value for key, value in step.attributes.items() if key != "reduction"}
            yield Step("Shape", [data], [shape], {})
            yield Step("CheckIndices", [indices, shape], [safe, flag], {"op": step.op, **where})
            step = step._replace(inputs=[data, safe, *rest])
            flags.append(flag)
        yield step
    if flags:
        yield Step("AnyOf", flags, [_STRAY], {})


def _numbers(x: Tensor) -> Any:
    return [x.tolist()]  # One result, which may itself be a list.


def _moved(device: str, half: Any, x: Tensor) -> Tensor:
    return x.to(device, half if half and x.dtype == torch.float32 else x.dtype)


def _widened(function: Callable[..., Tensor], half: Any, *inputs: Tensor) -> Tensor:
    y = function(*inputs)
    return y.float() if y.dtype == half else y
