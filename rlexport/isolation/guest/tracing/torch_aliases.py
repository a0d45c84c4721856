"""Keeping tensors that share memory in step while they are traced.

The tracer gives each tensor object a value of its own, so a write in place reaches no view, base or other alias
of the written tensor. Samples can't show the loss if none of them holds the value that the write replaces. So each
write is scattered into a copy of the whole memory, and each alias gets a new value from that copy.
That needs torch 2.
"""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Callable, Dict, List, Optional
from unittest import mock

import numpy as np
import torch

from ..errors import Refusal
from . import nests
from .stacks import current_stack, user_line

_Function = Callable[..., Any]
# Takes an alias's elements from a tensor that is shaped like the first one in its memory.
_Selector = Callable[[Any], Any]
# For each line of the user's, whether each of its calls of `_MAY_COPY` gave a view.
Views = Dict[Optional[str], List[bool]]
_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_SHAPE_READERS = ("__get__", "__len__", "size", "numel", "new_zeros", "new_ones", "zeros_like", "ones_like")
_BY_BATCH = (
    "They share it only in a batch of one row, since reshape, flatten and contiguous copy a larger one"
)
_DATA = inspect.getattr_static(torch.Tensor, "data")
_RESHAPES = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")
_WRITERS = re.compile(r"(?!(un)?squeeze|t_|transpose)[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv)__")


def views_of_one_row(run_one_row: Callable[[], Any]) -> Views:
    """Return which calls of `_MAY_COPY` give a view for one row. Such a call may copy the batch that is traced."""
    views: Views = {}

    def note(function: _Function, arguments: Any, options: dict[str, Any]) -> Any:
        result = function(*arguments, **options)
        if getattr(function, "__name__", "") in _MAY_COPY and _tensors(result):
            source = _first(arguments, options)
            is_view = _storage(result).data_ptr() == _storage(source).data_ptr()
            views.setdefault(user_line(current_stack()), []).append(is_view)
        return result

    with _watching(note):
        run_one_row()
    return views


@contextmanager
def aliases_in_step(views: Views) -> Iterator[None]:
    """Watch the calls of a model that is being traced."""
    aliases = _Aliases(views)
    # The tracer takes `.data` for a constant, and its version counter is not its tensor's.
    data = property(lambda tensor: tensor.detach(), aliases.set_data)
    with mock.patch.object(torch.Tensor, "data", data), _watching(aliases.call):
        yield


@contextmanager
def _watching(watcher: _Function) -> Iterator[None]:
    """Hand each call of torch to a watcher, but not the watcher's own calls."""

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            return watcher(function, arguments, options or {})

    with Watching():
        yield


def line_that_writes_to_a_view(run_model: Callable[[], Any]) -> str | None:
    """Return the user's first line that writes to a view, for a torch that is too old to follow the write.

    `x[i] += y` does not count, since it assigns the view back.
    """
    written: list[tuple[Any, str | None]] = []

    def noting(method: _Function) -> _Function:
        def noted(tensor: Any, *arguments: Any, **options: Any) -> Any:
            written[:] = [item for item in written if not any(item[0] is given for given in arguments[1:])]
            if tensor._base is not None:
                written.append((tensor, user_line(current_stack())))
            return method(tensor, *arguments, **options)

        return noted

    with ExitStack() as stack:
        for name in filter(_WRITERS.fullmatch, dir(torch.Tensor)):
            stack.enter_context(mock.patch.object(torch.Tensor, name, noting(getattr(torch.Tensor, name))))
        run_model()
    return next((line for _, line in written if line), None)


@dataclass
class _Alias:
    tensor: Callable[[], Any]  # A weak reference: what the model has dropped needs no new value.
    select: _Selector
    version: int


class _Memory:
    """The tensors in one storage."""

    def __init__(self, first: Any) -> None:
        self.first, self._storage = first, _storage(first)  # This keeps the address from being reused.
        self.whole: Any = None  # A traced copy of the contents, once there is a view.
        self.is_written = False
        # Pairs of a tensor here and one elsewhere, which share memory only in a batch of one row.
        self.twins: list[tuple[Any, Any]] = []
        self.doubts: list[tuple[Any, Refusal]] = []  # Offsets that a write reaches only in such a batch.
        self.aliases: dict[int, _Alias] = {}
        self.add(first, _everything)

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self.aliases and self.aliases[id(tensor)].tensor() is tensor

    def covers(self, address: int) -> bool:
        return bool(
            0 <= address - self._storage.data_ptr() < self._storage.size() * self._storage.element_size()
        )

    def add(self, tensor: Any, select: _Selector) -> None:
        if self.whole is None and select not in (_everything, _unknown):
            self.whole = self.first.clone()
        self.aliases[id(tensor)] = _Alias(weakref.ref(tensor), select, tensor._version)

    def has_changed(self, tensor: Any) -> bool:
        return tensor in self and tensor._version != self.aliases[id(tensor)].version

    def note_versions(self) -> None:
        for tensor, alias in self._living():
            alias.version = tensor._version

    def spread(self, written: Any) -> None:
        """Give every other alias the value that it has after a write."""
        self.is_written = True
        if len(self.aliases) == 1 and self.whole is None:
            return
        select = self.aliases[id(written)].select
        if select is _everything:
            self.whole = written.clone()
        elif self.whole is None:
            raise _refusal()
        else:
            flat = self.whole.reshape(-1)
            places = select(torch.arange(flat.shape[0]).view_as(self.whole)).reshape(-1)
            if np.bincount(places.numpy(), minlength=1).max() > 1:  # As after `expand` or `unfold`.
                raise _refusal()
            self.whole = flat.scatter(0, places, written.reshape(-1)).view_as(self.whole)
        for tensor, alias in self._living():
            if tensor is not written:
                _trace_as(tensor, alias.select(self.whole))

    def selector(self, function: _Function, arguments: Any, options: Any, path: nests.Path) -> _Selector:
        """Return the selector of a view that a call made. It makes that call again."""
        if not any(item in self for item in _tensors([arguments, options]).values()):
            return _unknown
        # The other tensors are copied, since a traced size is a tensor that `+=` changes.
        kept = _replace(
            lambda item: self.aliases[id(item)] if item in self else item.clone(), (arguments, options)
        )

        def select(whole: Any) -> Any:
            def take(alias: _Alias) -> Any:
                return alias.select(whole).clone(memory_format=torch.contiguous_format)

            given, named = _replace(take, kept, _Alias)
            return nests.flatten(function(*given, **named))[path]

        return select

    def _living(self) -> list[tuple[Any, _Alias]]:
        pairs = [(alias.tensor(), alias) for alias in self.aliases.values()]
        return [pair for pair in pairs if pair[0] is not None]


class _Aliases:
    def __init__(self, views: Views) -> None:
        self._views = {line: iter(calls) for line, calls in views.items()}
        self._memories: dict[int, _Memory] = {}
        self._in_numpy: set[_Memory] = set()

    def call(self, function: _Function, arguments: Any, options: dict[str, Any]) -> Any:
        """Call one of torch's functions, and follow what it writes and the aliases that it returns."""
        if not torch._C._get_tracing_state():
            return function(*arguments, **options)
        name, given = getattr(function, "__name__", ""), _tensors([arguments, options]).values()
        with _counting_versions():
            for tensor in given:
                self._check(tensor)
            result = (_copy if name == "copy_" else function)(*arguments, **options)
            first = _first(arguments, options)
            targets = _tensors(first if options.get("out") is None else options["out"]).values()
            for tensor in [item for item in targets if self._memory(item).has_changed(item)]:
                memory = self._memory(tensor)
                if name not in _RESHAPES:
                    self._write(tensor)
                elif memory.whole is not None:
                    memory.add(tensor, memory.selector(function, arguments, options, ()))
                memory.note_versions()
            is_view = False
            for path, tensor in _tensors(result).items():
                memory = self._memory(tensor)
                if tensor not in memory:
                    is_view, is_plain = True, name != "as_strided" and tensor.dtype == memory.first.dtype
                    memory.add(
                        tensor, memory.selector(function, arguments, options, path) if is_plain else _unknown
                    )
                    _trace_as(tensor, tensor)
            if not is_view and name not in _SHAPE_READERS and (result is None or _tensors(result)):
                self._refuse_doubts(given)
            if name in _MAY_COPY and _tensors(result):
                self._note_twins(first, result)
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False  # NumPy's writes can't be followed, so they must fail.
                self._in_numpy.update(map(self._memory, given))
            return result

    def set_data(self, tensor: Any, source: Any) -> None:
        """Do `tensor.data = source`, which the tracer does not notice."""
        source = source.view_as(source)
        with torch._C.DisableTorchFunction():  # Or the setter would call this again.
            left, joined = self._memory(tensor), self._memory(source)
            left.aliases.pop(id(tensor), None)
            _DATA.__set__(tensor, source)
            joined.add(tensor, joined.aliases[id(source)].select)
            _trace_as(tensor, source)

    def _write(self, tensor: Any) -> None:
        memory = self._memory(tensor)
        memory.spread(tensor)
        for own, twin in memory.twins:
            if np.isin(_offsets(own), _offsets(tensor)).any():
                self._memory(twin).doubts.append((_offsets(twin), _refusal(_BY_BATCH)))

    def _note_twins(self, source: Any, result: Any) -> None:
        is_view_of_one_row = next(self._views.get(user_line(current_stack()), iter(())), False)
        if is_view_of_one_row and self._memory(source) is not self._memory(result):
            self._memory(source).twins.append((source, result))
            self._memory(result).twins.append((result, source))

    def _refuse_doubts(self, tensors: Iterable[Any]) -> None:
        """Refuse to read what the live model has overwritten for one row, and has not for several."""
        for tensor in tensors:
            for offsets, refusal in self._memory(tensor).doubts:
                if np.isin(_offsets(tensor), offsets).any():
                    raise refusal

    def _check(self, tensor: Any) -> None:
        """Refuse a tensor that has missed a write, since TorchScript or NumPy made the write or the alias."""
        memory = self._memory(tensor)
        if tensor not in memory:
            if memory.is_written:
                raise _refusal()
            memory.add(tensor, _unknown)
        if memory.has_changed(tensor):
            if len(memory.aliases) > 1:
                raise _refusal()
            self._write(tensor)
            memory.note_versions()

    def _memory(self, tensor: Any) -> _Memory:
        address = _storage(tensor).data_ptr()
        if address not in self._memories:
            around = [memory for memory in self._in_numpy if memory.covers(address)]
            self._memories[address] = around[0] if around else _Memory(tensor)
        return self._memories[address]


@contextmanager
def _counting_versions() -> Iterator[None]:
    """Leave inference mode, whose tensors have no version counter."""
    with ExitStack() as stack:
        if getattr(torch, "is_inference_mode_enabled", bool)():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


def _copy(tensor: Any, other: Any, non_blocking: bool = False) -> Any:
    """Do `copy_`, and trace it as a broadcast. The exporter knows it only for a slice."""
    value = (
        (other if torch.is_tensor(other) else torch.tensor(other)).to(tensor.dtype).expand_as(tensor).clone()
    )
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        tensor.copy_(value)
    finally:
        torch._C._set_tracing_state(state)
    _trace_as(tensor, value)
    return tensor


def _first(arguments: Any, options: dict[str, Any]) -> Any:
    return arguments[0] if arguments else options.get("input")


def _offsets(tensor: Any) -> Any:
    """Return where each of a tensor's elements lies in its storage."""
    axes = [np.arange(int(size)) * int(step) for size, step in zip(tensor.shape, tensor.stride())]
    return int(tensor.storage_offset()) + sum(np.ix_(*axes))


def _everything(whole: Any) -> Any:
    return whole


def _unknown(whole: Any) -> Any:
    raise _refusal()


def _trace_as(tensor: Any, value: Any) -> None:
    """Have the trace take a tensor for a copy of `value`. The exporter's own guesses at aliases stop at a copy."""
    torch._C._set_value_trace(tensor, torch._C._get_value_trace(value.clone()))


def _storage(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _tensors(nest: Any) -> nests.Flat:
    """Return the tensors that have memory to share."""
    return {
        path: item
        for path, item in nests.flatten(nest).items()
        if torch.is_tensor(item) and item.layout == torch.strided and _storage(item).data_ptr()
    }


def _replace(change: Callable[[Any], Any], nest: Any, kind: type = torch.Tensor) -> Any:
    """Return a call's arguments with each one of a kind changed, in slices too."""
    if isinstance(nest, slice):
        return slice(*_replace(change, (nest.start, nest.stop, nest.step), kind))
    if isinstance(nest, dict):
        return {key: _replace(change, item, kind) for key, item in nest.items()}
    if isinstance(nest, (tuple, list)):
        items = [_replace(change, item, kind) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return change(nest) if isinstance(nest, kind) else nest


def _refusal(reason: str = "A trace would lose that write") -> Refusal:
    place = user_line(current_stack())
    return Refusal(
        "unsupported",
        f"The model writes in place to memory that tensors share{f', at or before {place}' if place else ''}. "
        f"{reason}. Compute a new tensor with torch.where, or write to a clone() and not to a view. "
        "The weights still fit.",
    )
