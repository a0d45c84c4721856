"""The proxy that stands in for an array or a number while code is traced, and its elementwise arithmetic.

The type of each result is what NumPy, or Python, gives for examples of the operands. So a trace follows the
promotion rules of the NumPy that it runs under.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, Callable, Iterator

import numpy as np

from .graph import MAX_PATHS, Graph, callers, escape, may_raise, place

# What a value is. The three follow different rules.
ARRAY, SCALAR, PYTHON = "array", "NumPy scalar", "Python number"
# By NumPy's or math's own function. `functions.py` fills it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_METHODS = frozenset(
    "all any argmax argmin clip cumsum dot max mean min prod ravel repeat round squeeze std sum swapaxes take var".split()  # noqa: E501, SIM905
)
_PRINTING = {"print", "debug", "info", "warn", "warning", "error"}
_MAX_SCATTER = 2**22
_CASTS_BY_VALUE = np.__version__.startswith("1.")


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
            return np.ones(self.shape, self.dtype)
        return self.dtype.type(1).item() if self.form == PYTHON else self.dtype.type(1)

    def known(self) -> Any:
        """Return the real value, or None if it depends on the data. An array is read-only."""
        value = Graph.current.value_at(self.addresses, held_as(self.dtype))
        if value is None:
            return None
        value = value.astype(self.dtype)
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

    def astype(self, dtype: Any, copy: bool = True, order: str = "K") -> Traced:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self.copy(order) if copy else self
        return Traced(_cast(self, dtype).addresses.copy(), dtype, ARRAY if self.form == ARRAY else SCALAR)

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

    def item(self, *at: Any) -> Traced:
        element = Traced(self.addresses.item(*at), self.dtype)
        wide = {"f": np.float64, "b": np.bool_}.get(self.dtype.kind, np.int64)
        return element.astype(wide).as_form(PYTHON)

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.ndim else self.item()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and self.form != PYTHON:
            return partial(call, getattr(np, name), self)
        if name.startswith("_") or not hasattr(self.example(), name):
            raise AttributeError(f"{type(self.example()).__name__!r} object has no attribute {name!r}")
        return getattr(self._required(f"uses .{name}, which is not traced"), name)

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Traced]:
        return iter([self[at] for at in range(len(self))])

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __getitem__(self, key: Any) -> Traced:
        parts = _key_parts(key)
        if not any(map(is_traced, parts)):
            return self.moved(self.addresses[parts])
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
            escape("selects with a mask, so that a size depends on the data. Use np.where")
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
        if value is None and not any(_PRINTING & set(frame.f_code.co_names) for frame in callers()[:1]):
            Graph.current.printed = Graph.current.printed or place()
        return "<traced>" if value is None else format(value, specification)

    __repr__ = __str__ = __format__

    def __round__(self, digits: int | None = None) -> Traced:
        if digits is not None and self.form == PYTHON:
            escape("rounds a Python float to decimals, which goes by its text. Use np.round")
        rounded: Traced = call(np.round, self, digits or 0)
        return rounded.astype(np.int64).item() if digits is None else rounded

    def __divmod__(self, other: Any) -> tuple[Traced, Traced]:
        return self // other, self % other

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return call(function if method == "__call__" else getattr(function, method), *arguments, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return call(function, *arguments, **options)


def is_traced(value: Any) -> bool:
    return type(value) is Traced


def held_as(dtype: Any) -> str:
    """Return the type in which a graph holds numbers of this type."""
    if dtype.name in ("float32", "float64"):
        return str(dtype.name)
    if dtype.kind not in "iub" or dtype.name == "uint64":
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
        return from_operation(Graph.current.constant(real, held_as(real.dtype)), real.dtype)
    dtype = np.asarray(map_leaves(_example, value), dtype).dtype
    return Traced(np.array(map_leaves(lambda leaf: as_traced(leaf, dtype).addresses, value)), dtype)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, deque, dict):
        for item in value.values() if isinstance(value, Mapping) else value:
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
    return Traced(result.addresses.reshape(np.shape(example)).copy(), result.dtype, form)


def call(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of NumPy's functions. An array that it returns is traced, so that the data can be written to it."""
    out = options.pop("out", None)
    if out is not None:
        out, result = out[0] if isinstance(out, tuple) else out, call(function, *arguments, **options)
        if not is_traced(out) or not np.can_cast(result.dtype, out.dtype, "same_kind"):
            escape("writes a result to an array that can't take it. Assign it instead")
        out[...] = result
        return out
    handler = FUNCTIONS.get(function)
    if not getattr(handler, "moves", False):
        known, known_options = map_leaves(real, (arguments, options))
        if not any(map(is_traced, leaves((known, known_options)))):
            return map_leaves(_traced_if_array, function(*known, **known_options))
    if handler is None:
        escape(f"calls {getattr(function, '__name__', 'a function')}, which is not traced")
    return handler(*arguments, **options)


def _traced_if_array(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind not in "iubf" or value.dtype.name in _NOT_HELD:
        return value
    result = as_traced(value)
    if not value.flags.writeable:  # A view of an argument, which the trace holds as a copy.
        escape("makes a view in a way that is not traced")
    return result


_NOT_HELD = ("float16", "float128", "uint64")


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


def _cast(x: Traced, dtype: Any) -> Traced:
    known = x.known()
    if known is not None:
        return as_traced(np.asarray(known).astype(dtype))
    if dtype.kind == "b":
        return _not(apply("Equal", x, np.zeros((), x.dtype), dtype=bool))
    if held_as(dtype) != held_as(x.dtype):
        x = apply("Cast", x, dtype=held_as(dtype))
    return _wrapped(x, dtype) if dtype.kind in "iu" else x


def _wrapped(x: Traced, dtype: Any) -> Traced:
    """Return whole numbers as a narrower type holds them, which overflows."""
    wide: Any = Traced(x.addresses, np.int64)
    (low, high), limits = Graph.current.bounds[x.operation()], np.iinfo(dtype)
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


# Ufuncs. Each function takes operands of one type, with all integers as int64.


def _not(x: Traced) -> Traced:
    return Traced(apply("Sub", np.int64(1), x).addresses, bool)


def _nonzero(divisor: Traced) -> Traced:
    """Return an integer divisor with 1 for 0. A branch that is not taken is computed too."""
    return divisor if Graph.current.bounds[divisor.operation()][0] > 0 else where(divisor == 0, 1, divisor)


def _remainder(x: Traced, y: Traced) -> Traced:
    if x.dtype.kind != "f":
        return apply("Mod", x, _nonzero(y))
    rest = apply("Mod", x, y)  # It has the sign of x.
    return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return where(y == 0, x / y, apply("Round", (x - _remainder(x, y)) / y))
    return apply("Div", x - _remainder(x, y), _nonzero(y)) * (y != 0)


def _power(x: Traced, y: Traced) -> Traced:
    exponent = y.known()
    is_small = exponent is not None and y.size == 1 and exponent.item() in range(1, 33)
    if is_small and (x.dtype.kind != "f" or exponent.item() == 2):
        return reduce(operator.mul, [x] * int(exponent.item()), as_traced(np.ones(y.shape, x.dtype)))
    if x.dtype.kind != "f":
        escape("raises an integer to a power that is not traced. Cast it to a float first")
    return apply("Pow", x, y)


def _arctan2(y: Traced, x: Traced) -> Traced:
    """Return the angle in float64. ONNX Runtime's Atan is float32, so one Newton step follows it."""
    is_steep = abs(y) > abs(x)
    ratio = where(is_steep, abs(x / y), where(abs(x) == abs(y), as_traced(y != 0, x.dtype), abs(y / x)))
    angle = apply("Atan", ratio.astype(np.float32)).astype(np.float64)
    angle = angle + (ratio * np.cos(angle) - np.sin(angle)) / (np.cos(angle) + ratio * np.sin(angle))
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(_is_negative(x), math.pi - angle, angle)
    return where(_is_negative(y), -angle, angle)


def _is_negative(x: Traced) -> Any:
    """Return the sign bit, which -0.0 has too."""
    return (x < 0) | (1 / x < 0)


def _rounding(kind: str) -> Callable[[Traced], Traced]:
    return lambda x: apply(kind, x) if x.dtype.kind == "f" else x


def _is_nan(x: Traced) -> Traced:
    return apply("IsNaN", x, dtype=bool) if x.dtype.kind == "f" else as_traced(np.zeros(x.shape, bool))


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": lambda x, y: apply("Equal", x, y, dtype=bool),
    "not_equal": lambda x, y: _not(apply("Equal", x, y, dtype=bool)),
    "less": lambda x, y: apply("Less", x, y, dtype=bool),
    "less_equal": lambda x, y: apply("LessOrEqual", x, y, dtype=bool),
    "greater": lambda x, y: apply("Less", y, x, dtype=bool),
    "greater_equal": lambda x, y: apply("LessOrEqual", y, x, dtype=bool),
    "isnan": _is_nan,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "logical_and": partial(apply, "Mul"),
    "logical_or": lambda x, y: _not(apply("Mul", _not(x), _not(y))),
    "logical_xor": _COMPARISONS["not_equal"],
    "logical_not": _not,
}
# What these are for truth values. On integers they are not traced.
_BITWISE = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_DIRECT = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "true_divide": "Div", "divide": "Div", "negative": "Neg",
    "absolute": "Abs", "fabs": "Abs", "maximum": "Max", "minimum": "Min", "sqrt": "Sqrt", "exp": "Exp",
    "log": "Log", "sin": "Sin", "cos": "Cos", "tanh": "Tanh",
}  # fmt: skip
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, kind) for name, kind in _DIRECT.items()},
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "sign": lambda x: where(_is_nan(x), x, as_traced(x > 0, x.dtype) - as_traced(x < 0, x.dtype)),
    "floor": _rounding("Floor"),
    "ceil": _rounding("Ceil"),
    "rint": _rounding("Round"),
    "trunc": lambda x: where(x < 0, np.ceil(x), np.floor(x)),
    "remainder": _remainder,
    "fmod": lambda x, y: apply("Mod", x, y) if x.dtype.kind == "f" else np.sign(x) * (abs(x) % abs(y)),
    "floor_divide": _floor_divide,
    "power": _power,
    "float_power": _power,
    "fmax": lambda x, y: where(_is_nan(y) | (x > y), x, y),
    "fmin": lambda x, y: where(_is_nan(y) | (x < y), x, y),
    "copysign": lambda x, y: where(_is_negative(y), -abs(x), abs(x)),
}
# These take several operators, and run in float64 so that their roundings don't add up.
_COMPOUND: dict[str, Callable[..., Any]] = {
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arctan2": _arctan2,
    "arctan": lambda x: _arctan2(x, as_traced(1.0)),
    "arcsin": lambda x: _arctan2(x, np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: _arctan2(np.sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arcsinh": lambda x: np.sign(x) * np.log1p(abs(x) + x * x / (1 + np.sqrt(1 + x * x))),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "log1p": lambda x: where(abs(x) < 1e-6, x - x * x / 2, np.log(1 + x)),
    "expm1": lambda x: where(abs(x) < 1e-6, x + x * x / 2, np.exp(x) - 1),
    "log2": lambda x: _whole_if_near(np.log(x) / math.log(2)),
    "log10": lambda x: _whole_if_near(np.log(x) / math.log(10)),
    "exp2": lambda x: apply("Pow", 2.0, x),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
}


def _whole_if_near(x: Traced) -> Traced:
    """Return a logarithm that is exact for a power of its base, as in a board of 2, 4 and 8."""
    return where(abs(x - np.rint(x)) < 1e-14, np.rint(x), x)


def _ufunc(function: Any, *operands: Any, dtype: Any = None) -> Traced:
    operands = tuple(as_traced(item) if type(item) in (list, tuple) else item for item in operands)
    if len(operands) != function.nin:
        escape("gives a ufunc's output by position. Use `out=`")
    example = on_examples(function, *operands, **({} if dtype is None else {"dtype": dtype}))
    name, dtype = function.__name__, example.dtype
    if name in _BITWISE and dtype.kind != "b":
        escape("computes with an integer's bits, which is not traced")
    if name in _LOGIC or name in _BITWISE:
        found = _LOGIC[_BITWISE.get(name, name)](*(as_traced(item, bool) for item in operands))
    elif name in _COMPARISONS:
        common = on_examples(np.result_type, *operands)
        found = _COMPARISONS[name](*(as_traced(item, held_as(common)) for item in operands))
    else:
        _require_fixed_type(operands, dtype)
        wide = np.float64 if name in _COMPOUND else held_as(dtype)
        arrays = [as_traced(as_traced(item, dtype), wide) for item in operands]
        found = (_COMPOUND.get(name) or _ARITHMETIC[name])(*arrays)
    return like(example, found)


def _require_fixed_type(operands: tuple[Any, ...], dtype: Any) -> None:
    if _CASTS_BY_VALUE and dtype.kind in "iu":
        scalars = [item for item in map(real, operands) if is_traced(item) and not item.ndim]
        if any(not np.can_cast(item.dtype, dtype) for item in scalars):
            escape(
                "mixes integer types, and in NumPy 1 the result's type depends on the data. Cast one first"
            )


for _name in (*_COMPARISONS, *_LOGIC, *_BITWISE, *_ARITHMETIC, *_COMPOUND):
    FUNCTIONS[getattr(np, _name)] = partial(_ufunc, getattr(np, _name))


# Python's operators.

_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "mod": np.remainder,
    "floordiv": np.floor_divide, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}  # fmt: skip
_RELATIONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip


def _operate(name: str, *operands: Any) -> Any:
    function, plain = _OPERATORS.get(name) or _RELATIONS[name], getattr(operator, f"__{name}__")
    settled = Graph.current.settled
    if settled and name in ("eq", "ne"):  # As when a dict compares a key that it has hashed.
        operands = tuple(_settled(item, settled) for item in operands)
    is_array = any(isinstance(item, np.ndarray) for item in operands)
    if not all(isinstance(item, (int, float, np.ndarray, np.number, np.bool_)) for item in operands):
        is_sequence = any(type(item) in (list, tuple) for item in operands)
        if not (is_sequence and (is_array or (name != "mul" and any(map(_is_numpy, operands))))):
            return NotImplemented
    if any(map(_is_numpy, operands)):
        return call(function, *operands)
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
    return like(example, call(function, *(as_traced(item, float if is_real else dtype) for item in operands)))


def _is_numpy(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _settled(value: Any, settled: dict[int, int]) -> Any:
    number = value.operation() if is_traced(value) and not value.ndim else None
    return like(value.example(), settled[number]) if number in settled else value


def _in_place(name: str, x: Traced, y: Any) -> Any:
    return call(_OPERATORS[name], x, y, out=x) if x.form == ARRAY else _operate(name, x, y)


for _name in (*_OPERATORS, *_RELATIONS):
    setattr(Traced, f"__{_name}__", lambda *operands, _name=_name: _operate(_name, *operands))
for _name in _OPERATORS:
    setattr(Traced, f"__r{_name}__", lambda x, y, _name=_name: _operate(_name, y, x))
    setattr(Traced, f"__i{_name}__", lambda x, y, _name=_name: _in_place(_name, x, y))
