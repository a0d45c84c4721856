"""The proxy that stands in for an array or a number while code is traced.

The type of each result is what NumPy, or Python, gives for examples of the operands. So a trace follows the
promotion rules of the NumPy that it runs under.
"""

from __future__ import annotations

import operator
from collections import deque
from functools import partial
from typing import Any, Callable, Iterator

import numpy as np

from .graph import MAX_PATHS, Graph, escape, may_raise, note_text

# What a value is. The three follow different rules.
ARRAY, SCALAR, PYTHON = "array", "NumPy scalar", "Python number"
# By NumPy's or math's own function. `ufuncs.py` and `functions.py` fill it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_METHODS = """
    all any argmax argmin argsort clip cumsum diagonal dot max mean min prod ravel repeat round squeeze std sum swapaxes
    take trace var
""".split()  # noqa: SIM905
_VIEWS = ("base", "data", "flat", "mT", "real", "view")
_MAX_SCATTER = 2**22
_BY_MASK = "selects with a mask, so that a size depends on the data. Use np.where"

_HasOperators: Any = object  # They are added at the end of this file, where no type checker looks.


class Traced(_HasOperators):  # type: ignore[misc]
    __slots__ = ("addresses", "dtype", "form")

    def __init__(self, addresses: Any, dtype: Any, form: str = ARRAY) -> None:
        self.addresses: Any = np.asarray(addresses)
        self.dtype, self.form = np.dtype(dtype), form

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What it stands in for, so that `isinstance` answers as it would."""
        return type(self.example())

    shape = property(lambda self: self.addresses.shape)
    ndim = property(lambda self: self.addresses.ndim)
    size = property(lambda self: self.addresses.size)
    T = property(lambda self: self.moved(self.addresses.T))

    def example(self) -> Any:
        """Return a real value of the same type and shape."""
        if self.form == ARRAY:
            return np.ones_like(self.addresses, self.dtype)
        return self.dtype.type(1).item() if self.form == PYTHON else self.dtype.type(1)

    def known(self) -> Any:
        """Return the real value, or None if it depends on the data. An array is read-only."""
        value = Graph.current.value_at(self.addresses, held_as(self.dtype))
        if value is None:
            return None
        value = _laid_out_as(self.addresses, value, self.dtype)
        value.flags.writeable = False
        return value if self.form == ARRAY else value.item() if self.form == PYTHON else value[()]

    def operation(self) -> int:
        return Graph.current.gather(self.addresses, held_as(self.dtype))

    def moved(self, addresses: Any) -> Traced:
        """Return the elements that NumPy made of this one's addresses."""
        form = ARRAY if isinstance(addresses, np.ndarray) else SCALAR
        return Traced(addresses if self.form == ARRAY else addresses.copy(), self.dtype, form)

    def as_form(self, form: str) -> Traced:
        return Traced(self.addresses, self.dtype, form)

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Traced:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self.moved(self.addresses.astype(np.int64, order, copy=copy)).as_form(self.form)
        addresses = _laid_out_as(self.addresses, _cast(self, dtype).addresses).copy(order)
        return Traced(addresses, dtype, ARRAY if self.form == ARRAY else SCALAR)

    def copy(self, order: str = "C") -> Traced:
        return Traced(self.addresses.copy(order), self.dtype, self.form)

    def __copy__(self, *_: Any) -> Traced:
        return self.copy("K")

    __deepcopy__ = __copy__

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return self.moved(self.addresses.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> Traced:
        return self.moved(self.addresses.transpose(*axes))

    def flatten(self, order: str = "C") -> Traced:
        return self.moved(self.addresses.flatten(order))

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = call(np.sort, self, axis)

    def item(self, *at: Any) -> Any:
        element = Traced(self.addresses.item(*at), self.dtype)
        wide = {"f": np.float64, "b": np.bool_}.get(self.dtype.kind, np.int64)
        return _as_python(element.astype(wide).as_form(PYTHON))

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.ndim else self.item()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and self.form != PYTHON:
            return partial(call, getattr(np, name), self)
        if name.startswith("_") or not hasattr(self.example(), name):
            raise AttributeError(f"{type(self.example()).__name__!r} object has no attribute {name!r}")
        what = f"uses .{name}, which is not traced"
        return escape(what) if name in _VIEWS else getattr(self._required(what), name)

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Traced]:
        return iter([self[at] for at in range(len(self))])

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __getitem__(self, key: Any) -> Any:
        parts = _key_parts(key)
        if not any(map(is_traced, parts)):
            return self.moved(self.addresses[parts])
        if len(parts) == 1 and parts[0].dtype.kind == "b" and parts[0].shape == self.shape:
            return _Selection(parts[0].copy(), self.copy())
        positions = self._positions(parts)
        picked = from_operation(
            Graph.current.add(
                "pick", (self.operation(), positions.operation()), positions.shape, held_as(self.dtype)
            ),
            self.dtype,
        )
        example = self.addresses[tuple(part.example() * 0 if is_traced(part) else part for part in parts)]
        if not isinstance(example, np.ndarray):
            return picked.as_form(SCALAR)
        if np.may_share_memory(example, self.addresses):
            Graph.current.viewed += [self.addresses, picked.addresses]
        return picked

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.form != ARRAY:
            raise TypeError("a number does not support item assignment")
        if not self.addresses.flags.writeable:
            escape("writes to an array that outlives the call, so it keeps a value from step to step")
        if any(np.may_share_memory(self.addresses, other) for other in Graph.current.viewed):
            escape("writes to a row that the data chose, or to its array. Use one index, or a copy")
        if type(value) is _Selection:
            self[...] = where(key, as_traced(value.by(key), self.dtype), self)
            return
        parts, value = _key_parts(key), as_traced(value, self.dtype)
        masks = [part for part in parts if is_traced(part) and part.dtype.kind == "b"]
        if not any(map(is_traced, parts)):
            self.addresses[parts] = value.addresses
        elif masks and len(parts) == 1 and value.shape in ((), self.shape[masks[0].ndim :]):
            mask = masks[0].reshape(self.shape[: masks[0].ndim] + (1,) * (self.ndim - masks[0].ndim))
            self.addresses[...] = where(mask, value, self).addresses
        else:
            self._scatter(self._positions(parts), value)

    def _scatter(self, positions: Traced, value: Traced) -> None:
        """Write to positions that depend on the data. Of several writes to one element, the last counts."""
        if positions.size * self.size > _MAX_SCATTER:
            escape("writes too many elements to places that depend on the data")
        values = np.empty(positions.shape, np.int64)
        values[...] = value.addresses
        hits = np.arange(self.size)[:, None] == positions.reshape(1, -1)
        last = (hits * np.arange(1, positions.size + 1)).max(axis=1)
        written = apply("pick", value.moved(values), last - hits.any(axis=1), shape=last.shape)
        self.addresses[...] = where(last > 0, written, self.flatten()).addresses.reshape(self.shape)

    def _positions(self, parts: tuple[Any, ...]) -> Any:
        """Return the flat position of each element that a key selects, where the key depends on the data."""
        if any(is_traced(part) and part.dtype.kind not in "iu" for part in parts):
            escape(_BY_MASK)
        may_raise()
        zeros = [np.zeros(part.shape, np.int64) if is_traced(part) else part for part in parts]
        positions: Any = as_traced(np.arange(self.size).reshape(self.shape)[tuple(zeros)])
        widths = [_axes_taken(part) for part in parts]
        for at, part in enumerate(parts):
            if is_traced(part):
                is_late = any(earlier is Ellipsis for earlier in parts[:at])
                axis = self.ndim - sum(widths[at:]) if is_late else sum(widths[:at])
                size, index = self.shape[axis], part.astype(np.int64)
                index = np.clip(where(index < 0, index + size, index), 0, size - 1)
                # NumPy lays the index's own addresses out as it would the result.
                along = index.addresses.reshape((-1,) + (1,) * (self.ndim - axis - 1))
                spread = np.broadcast_to(along, (*self.shape[:axis], index.size, *self.shape[axis + 1 :]))
                key = (*zeros[:at], np.arange(index.size).reshape(index.shape), *zeros[at + 1 :])
                positions = positions + index.moved(spread[key]) * int(np.prod(self.shape[axis + 1 :]))
        return positions

    def __bool__(self) -> bool:
        bool(self.example())  # An array of several elements has no truth value.
        truth = as_traced(self, bool).reshape(())
        return Graph.current.decide(truth.operation())

    def __index__(self) -> int:
        """Return an integer's value on this path, with one path for each that it may have."""
        operator.index(self.example())
        graph, number = Graph.current, self.operation()
        if number not in graph.settled:
            low, high = graph.bounds[number]
            if not high - low < MAX_PATHS:
                escape("needs the value of an integer that may be any. Index an array, or clip it first")
            values = range(int(low), int(high))
            graph.settled[number] = next((value for value in values if self == value), int(high))
        return graph.settled[number]

    def __hash__(self) -> int:
        hash(self.example())
        is_whole = self.dtype.kind != "f"
        return hash(int(self) if is_whole else self._required("uses a real number as a key"))

    def __int__(self) -> int:
        return operator.index(as_traced(self, np.int64).item())

    def __float__(self) -> float:
        return float(self._required("hands a number to code that is not traced"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        value = self._required("hands an array to code that is not traced, such as OpenCV or torch")
        return np.array(value, dtype) if copy else np.asarray(value, dtype)

    def __reduce_ex__(self, _: Any) -> Any:
        return self._required("pickles a value").__reduce_ex__(2)

    def _required(self, what: str) -> Any:
        value = self.known()
        return escape(what) if value is None else value

    def __format__(self, specification: str = "") -> str:
        value = self.known()
        if value is None:
            note_text()
        return "<traced>" if value is None else format(value, specification)

    __repr__ = __str__ = __format__

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None and self.form == PYTHON:
            escape("rounds a Python float to decimals, which goes by its text. Use np.round")
        rounded = call(np.round, self, digits or 0)
        return as_traced(rounded, np.int64).item() if digits is None else rounded

    def __divmod__(self, other: Any) -> tuple[Traced, Traced]:
        return self // other, self % other

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return call(function if method == "__call__" else getattr(function, method), *arguments, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return call(function, *arguments, **options)


class _Selection(_HasOperators):  # type: ignore[misc]
    """`x[mask]`, held as all of `x`. It can be computed with, summed, and written back by the same mask."""

    def __init__(self, mask: Traced, values: Traced) -> None:
        self._mask, self._values = mask, values

    def by(self, mask: Any) -> Traced:
        if not (is_traced(mask) and mask.dtype.kind == "b" and mask.operation() == self._mask.operation()):
            escape(_BY_MASK)
        return self._values

    def sum(self) -> Any:
        return where(self._mask, self._values, 0).sum()

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> _Selection:
        is_sized = any(type(item) is not _Selection and np.ndim(item) for item in operands)
        if method != "__call__" or function.signature or options or is_sized:
            escape(_BY_MASK)
        whole = [item.by(self._mask) if type(item) is _Selection else item for item in operands]
        return _Selection(self._mask, call(function, *whole))

    def _stop(self, *_: Any, **__: Any) -> Any:
        escape(_BY_MASK)

    __getattr__ = __getitem__ = __setitem__ = __len__ = __bool__ = __float__ = __int__ = __repr__ = _stop
    __iter__ = __array__ = __array_function__ = _stop


def is_traced(value: Any) -> bool:
    return type(value) is Traced


def held_as(dtype: Any) -> str:
    """Return the type in which a graph holds numbers of this type."""
    if dtype.name in ("float32", "float64"):
        return str(dtype.name)
    if dtype.kind not in "iub":
        escape(f"computes in {dtype}, which is not traced. Cast to float32, float64 or int64 first")
    return "int64"


def from_operation(number: int, dtype: Any, form: str = ARRAY) -> Traced:
    return Traced(Graph.current.addresses(number), dtype, form)


def as_traced(value: Any, dtype: Any = None) -> Traced:
    """Return what `np.asarray` would, for any mix of sequences, real values and traced ones."""
    if is_traced(value):
        array = value if value.form == ARRAY else Traced(value.addresses.copy(), value.dtype)
        return array if dtype is None else array.astype(dtype, copy=False)
    if not any(map(is_traced, leaves(value))):
        real = np.asarray(value, dtype)
        if not can_hold(real):
            escape(f"computes in {real.dtype}, which is not traced. Cast to float32, float64 or int64 first")
        addresses = Graph.current.addresses(Graph.current.constant(real, held_as(real.dtype)))
        return Traced(_laid_out_as(real, addresses), real.dtype)
    dtype = np.asarray(map_leaves(_example, value), dtype).dtype
    return Traced(np.array(map_leaves(lambda leaf: as_traced(leaf, dtype).addresses, value)), dtype)


def can_hold(array: Any) -> bool:
    """Return whether a graph can hold a real array."""
    if array.dtype.name == "uint64":
        return bool((array < 2**62).all())
    return array.dtype.kind in "iub" or array.dtype.name in ("float32", "float64")


def bounds_of(x: Traced) -> tuple[float, float]:
    return Graph.current.bounds[x.operation()]


def _laid_out_as(example: Any, values: Any, dtype: Any = np.int64) -> Any:
    """Return a copy with an example's order in memory, which decides whether a later reshape is a view."""
    result = np.empty_like(example, dtype)
    result[...] = values.reshape(result.shape)
    return result


def _as_python(x: Traced) -> Any:
    return bool(x) if x.dtype.kind == "b" and Graph.current.needs_real_truths else x


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, deque, dict):
        for item in value.values() if type(value) is dict else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in (list, tuple, deque):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)


def real(value: Any) -> Any:
    """Return a constant as a real value, and anything else as it is."""
    known = value.known() if is_traced(value) else None
    return value if known is None else known


def _example(value: Any) -> Any:
    value = real(value)
    return value.example() if is_traced(value) else value


def on_examples(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call the real function on examples, which checks the call and shows the result's type and shape."""
    return function(*map_leaves(_example, arguments), **map_leaves(_example, options))


def like(example: Any, value: Any) -> Traced:
    """Return a new value with the type, form and shape of an example."""
    form = ARRAY if isinstance(example, np.ndarray) else SCALAR if isinstance(example, np.generic) else PYTHON
    result = as_traced(value, np.int64 if type(example) is int else np.asarray(example).dtype)
    return Traced(_laid_out_as(example, result.addresses), result.dtype, form)


def call(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of NumPy's functions. An array that it returns is traced, so that the data can be written to it."""
    name, out = getattr(function, "__name__", "a function"), options.pop("out", None)
    if out is not None:
        return _call_into(out[0] if isinstance(out, tuple) else out, function, *arguments, **options)
    handler = FUNCTIONS.get(function)
    if not getattr(handler, "moves", False):
        known, known_options = map_leaves(real, (arguments, options))
        if not any(map(is_traced, leaves((known, known_options)))):
            result = function(*known, **known_options)
            if result is None and any(map(is_traced, arguments)):  # It has written to a copy.
                escape(f"calls {name}, which is not traced")
            return map_leaves(_traced_if_array, result)
    if handler is None:
        escape(f"calls {name}, which is not traced")
    try:
        return handler(*arguments, **options)
    except Exception:
        on_examples(function, *arguments, **options)  # Only the real function's own error may reach the code.
        escape(f"calls {name} with arguments that are not traced{''.join(f', {key}=' for key in options)}")


def _call_into(out: Any, function: Any, *arguments: Any, casting: Any = "same_kind", **options: Any) -> Any:
    mask = options.pop("where", True) if isinstance(function, np.ufunc) else True
    result = as_traced(call(function, *arguments, **options))
    if not is_traced(out) or not np.can_cast(result.dtype, out.dtype, casting):
        escape("writes a result to an array that can't take it. Assign it instead")
    out[...] = result if mask is True else where(mask, result.astype(out.dtype), out)
    return out


def _traced_if_array(value: Any) -> Any:
    if type(value) is not np.ndarray or not can_hold(value):
        return value
    if not value.flags.writeable:  # A view of an argument, which the trace holds as a copy.
        escape("makes a view in a way that is not traced")
    return as_traced(value)


def apply(kind: str, *operands: Any, dtype: Any = None, shape: tuple[int, ...] | None = None) -> Traced:
    """Record one operation. By default its result has the first operand's type, and their broadcast shape."""
    arrays = [as_traced(operand) for operand in operands]
    dtype = arrays[0].dtype if dtype is None else np.dtype(dtype)
    shape = np.broadcast(*(array.addresses for array in arrays), 0).shape if shape is None else shape
    numbers = tuple(array.operation() for array in arrays)
    if not all(shape):
        return as_traced(np.zeros(shape, dtype))
    return from_operation(Graph.current.add(kind, numbers, shape, held_as(dtype)), dtype)


def where(condition: Any, chosen: Any, other: Any) -> Traced:
    """Choose elements from two arrays of one type."""
    chosen = as_traced(chosen)
    return apply(
        "Where", as_traced(condition, bool), chosen, as_traced(other, chosen.dtype), dtype=chosen.dtype
    )


def negated(x: Traced) -> Traced:
    return Traced(apply("Sub", np.int64(1), x).addresses, bool)


def _cast(x: Traced, dtype: Any) -> Traced:
    known = x.known()
    if known is not None:
        return as_traced(np.asarray(known).astype(dtype))
    if dtype.kind == "b":
        return negated(apply("Equal", x, np.zeros((), x.dtype), dtype=bool))
    if held_as(dtype) != held_as(x.dtype):
        x = apply("Cast", x, dtype=held_as(dtype))
    return _wrapped(x, dtype) if dtype.kind in "iu" else x


def _wrapped(x: Traced, dtype: Any) -> Traced:
    """Return whole numbers as a narrower type holds them, which overflows."""
    wide: Any = Traced(x.addresses, np.int64)
    (low, high), limits = bounds_of(x), np.iinfo(dtype)
    if dtype.name == "uint64" and not 0 <= low <= high < 2**62:
        escape("computes in uint64, as a sum of bytes does, and that may overflow. Cast to int64 first")
    if limits.bits < 64 and not limits.min <= low <= high <= limits.max:
        wide = (wide - limits.min) % 2**limits.bits + limits.min if limits.min else wide % 2**limits.bits
    return Traced(wide.addresses, dtype)


def _key_parts(key: Any) -> tuple[Any, ...]:
    parts = key if type(key) is tuple else (key,)
    return tuple(real(as_traced(part) if type(part) is list and part else part) for part in parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return int(part.ndim) if isinstance(part, np.ndarray) and part.dtype.kind == "b" else 1


# Python's operators.

_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder,
    "floordiv": np.floor_divide, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_RELATIONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip


def _operate(name: str, *operands: Any) -> Any:
    function, plain = _OPERATORS.get(name) or _RELATIONS[name], getattr(operator, f"__{name}__")
    for item in operands:
        if type(item) is _Selection:
            return item.__array_ufunc__(function, "__call__", *operands)
    settled = Graph.current.settled
    if settled and name in ("eq", "ne"):  # As when a dict compares a key that it has hashed.
        operands = tuple(_settled(item, settled) for item in operands)
    is_array = any(isinstance(item, np.ndarray) for item in operands)
    if not all(isinstance(item, (int, float, np.ndarray, np.number, np.bool_)) for item in operands):
        is_sequence = any(isinstance(item, (list, tuple, range, deque)) for item in operands)
        if not (is_sequence and (is_array or (name != "mul" and any(map(_is_numpy, operands))))):
            return NotImplemented
    if any(map(_is_numpy, operands)):
        return call(function, *(list(item) if isinstance(item, tuple) else item for item in operands))
    known = map_leaves(real, operands)
    if not any(map(is_traced, known)):
        return plain(*known)
    if name in ("truediv", "floordiv", "mod", "pow") and (name == "pow" or is_traced(known[1])):
        may_raise()
    example = on_examples(plain, *operands)
    dtype = {"pow": type(example)}.get(name) or (bool if name in ("and", "or", "xor") else np.int64)
    if dtype is bool and not isinstance(example, bool):
        dtype = np.int64
    is_real = dtype is float or any(isinstance(item, float) for item in operands)
    result = call(function, *(as_traced(item, float if is_real else dtype) for item in operands))
    return _as_python(like(example, result))


def _is_numpy(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _settled(value: Any, settled: dict[int, int]) -> Any:
    number = value.operation() if is_traced(value) and not value.ndim else None
    return like(value.example(), settled[number]) if number in settled else value


def _in_place(name: str, x: Any, y: Any) -> Any:
    if type(x) is _Selection:
        x._values[...] = _operate(name, x, y)._values
        return x
    return call(_OPERATORS[name], x, y, out=x) if x.form == ARRAY else _operate(name, x, y)


for _kind in (Traced, _Selection):
    for _name in (*_OPERATORS, *_RELATIONS):
        setattr(_kind, f"__{_name}__", lambda *operands, _name=_name: _operate(_name, *operands))
    for _name in _OPERATORS:
        setattr(_kind, f"__r{_name}__", lambda x, y, _name=_name: _operate(_name, y, x))
        setattr(_kind, f"__i{_name}__", lambda x, y, _name=_name: _in_place(_name, x, y))
