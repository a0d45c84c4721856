"""NumPy's functions, `math`'s and Python's own, on traced values. Ufuncs are in `ufuncs.py`."""

from __future__ import annotations

import builtins
import math
import operator
from functools import partial, reduce
from typing import Any, Callable

import numpy as np

from .arrays import (
    FUNCTIONS,
    PYTHON,
    SCALAR,
    Traced,
    apply,
    as_traced,
    can_hold,
    is_traced,
    leaves,
    like,
    map_leaves,
    on_examples,
    real,
    where,
)
from .graph import Graph, escape, may_raise
from .ufuncs import IS_NUMPY_1, require_fixed_type

_IN_TURN = 8  # NumPy adds fewer numbers than this one after another.
_MAX_PAIRS = 2**22


def _fixed(*arguments: Any) -> Any:
    """Return arguments such as axes as real values. An integer takes a path for each value that it may have."""

    def fixed(value: Any) -> Any:
        value = real(value)
        return int(value) if is_traced(value) and not value.ndim and value.dtype.kind in "iu" else value

    known = map_leaves(fixed, arguments)
    if any(map(is_traced, leaves(known))):
        escape("takes a size, an axis or a table from the data")
    return known


# Functions that move elements. They run on the addresses, and on constants too, since they may return a view.


def _moving(handler: Callable[..., Any]) -> Callable[..., Any]:
    def moving(*arguments: Any, **options: Any) -> Any:
        return handler(*arguments, **options)

    moving.moves = True  # type: ignore[attr-defined]
    return moving


def _rearrange(function: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    array, (arguments, options) = as_traced(value), _fixed(arguments, options)
    return map_leaves(array.moved, function(array.addresses, *arguments, **options))


def _join(function: Any, parts: Any, *arguments: Any, dtype: Any = None, **options: Any) -> Traced:
    parts, (arguments, options) = list(parts), _fixed(arguments, options)
    dtype = dtype or on_examples(function, parts, *arguments, **options).dtype
    return Traced(
        function([as_traced(part, dtype).addresses for part in parts], *arguments, **options), dtype
    )


def _array(value: Any, dtype: Any = None, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    value = tuple(value) if isinstance(value, tuple) else value  # A named tuple too.
    if not any(map(is_traced, leaves(value))) and not can_hold(np.asarray(value, dtype)):
        return np.array(value, dtype)
    array = as_traced(value, dtype)
    return array.moved(np.array(array.addresses, copy=copy, order=order, ndmin=ndmin))


_COPY_IF_NEEDED = False if IS_NUMPY_1 else None


def _asarray(value: Any, dtype: Any = None, order: Any = "K") -> Any:
    return _array(value, dtype, _COPY_IF_NEEDED, order)


def _pad(value: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Traced:
    array = as_traced(value)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        escape(f"pads in the mode {mode!r}, which is not traced")
    fill = (
        {"constant_values": as_traced(constant_values, array.dtype).addresses} if mode == "constant" else {}
    )
    return array.moved(np.pad(array.addresses, *_fixed(pad_width), mode, **fill))  # type: ignore[call-overload]


def _take(value: Any, indices: Any, axis: int | None = None) -> Traced:
    array = as_traced(value)
    key = (slice(None),) * ((axis or 0) % max(array.ndim, 1)) + (as_traced(indices, np.int64),)
    taken: Traced = (array.flatten() if axis is None else array)[key]
    return taken.copy()


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Traced:
    value = as_traced(fill_value, dtype)
    return value.moved(np.broadcast_to(value.addresses, *_fixed(shape)).copy())


def _insert(value: Any, at: Any, values: Any, axis: Any = None) -> Traced:
    array = as_traced(value)
    return array.moved(
        np.insert(array.addresses, _fixed(at)[0], as_traced(values, array.dtype).addresses, axis)
    )


_REARRANGING = """
    array_split atleast_1d atleast_2d atleast_3d broadcast_to copy delete diagonal dsplit expand_dims flip fliplr
    flipud hsplit moveaxis ravel repeat reshape roll rollaxis rot90 split squeeze swapaxes tile transpose vsplit
"""
_MOVING: dict[str, Callable[..., Any]] = {
    **{name: partial(_rearrange, getattr(np, name)) for name in _REARRANGING.split()},
    **{
        name: partial(_join, getattr(np, name))
        for name in ("column_stack", "concatenate", "dstack", "hstack", "stack", "vstack")
    },
    "array": _array,
    "asarray": _asarray,
    "asanyarray": _asarray,
    "ascontiguousarray": lambda value, dtype=None: _array(value, dtype, _COPY_IF_NEEDED, "C", 1),
    "fromiter": lambda values, dtype: _array(list(values), dtype),
    "copyto": lambda target, value: operator.setitem(target, ..., value),
}


# Reductions.


def _rows(value: Any, axis: Any) -> Traced:
    """Return a matrix with a row for each result."""
    array = as_traced(value)
    axes = list(range(array.ndim)) if axis is None or not array.ndim else np.atleast_1d(axis).tolist()
    moved = np.moveaxis(array.addresses, axes, range(-len(axes), 0))
    return array.moved(moved.reshape(-1, int(np.prod([array.shape[at] for at in axes]))))


def _reduce(kind: str, rows: Traced, dtype: Any = None) -> Traced:
    return apply(kind, rows, dtype=dtype, shape=rows.shape[:1])


def _sum(rows: Traced) -> Any:
    """Add few numbers in NumPy's own order, since a cast to integers may follow, as in a grey image."""
    if rows.dtype.kind == "f" and rows.shape[1] < _IN_TURN:
        return reduce(operator.add, rows.T)
    return _reduce("ReduceSum", rows)


def _extreme(kind: str, rows: Traced) -> Traced:
    if rows.dtype.kind != "f":  # Not every engine compares large integers rightly.
        return _reduce(kind, rows.astype(np.float64))
    return where(np.isnan(rows).any(axis=1), rows.dtype.type(np.nan), _reduce(kind, rows))


def _position(kind: str, rows: Traced) -> Traced:
    first = math.inf if kind == "ArgMax" else -math.inf  # NumPy takes a NaN for the extreme.
    rows = where(np.isnan(rows), rows.dtype.type(first), rows) if rows.dtype.kind == "f" else rows
    return _reduce(kind, rows.astype(np.float64), np.int64)


def _variance(rows: Traced, ddof: int = 0) -> Any:
    gaps = rows - rows.mean(axis=1, keepdims=True)
    return _sum(gaps * gaps) / (rows.shape[1] - ddof)


def _median(rows: Traced) -> Any:
    ordered, count = _sort(rows), rows.shape[1]
    middle = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
    return where(np.isnan(rows).any(axis=1), middle.dtype.type(np.nan), middle)


def _count(rows: Traced) -> Traced:
    return _reduce("ReduceSum", rows.astype(bool), np.int64)


# These compute in the type of their result, and the others in that of their input.
_ACCUMULATING: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "prod": lambda rows: reduce(operator.mul, rows.T),
    "mean": lambda rows: _sum(rows) / rows.shape[1],
    "var": _variance,
    "std": lambda rows, **options: np.sqrt(_variance(rows, **options)),
    "median": _median,
}
_SELECTING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("max", "amax"), partial(_extreme, "ReduceMax")),
    **dict.fromkeys(("min", "amin"), partial(_extreme, "ReduceMin")),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "ptp": lambda rows: rows.max(axis=1) - rows.min(axis=1),
    "any": lambda rows: _count(rows) > 0,
    "all": lambda rows: _count(rows) == rows.shape[1],
    "count_nonzero": _count,
}


def _reduction(name: str, value: Any, axis: Any = None, **options: Any) -> Traced:
    axis, options = _fixed(axis, options)
    example = on_examples(getattr(np, name), value, axis, **options)
    rest = {key: item for key, item in options.items() if key not in ("keepdims", "dtype")}
    if name in _SELECTING:
        return like(example, _SELECTING[name](_rows(value, axis), **rest))
    held = example.dtype if example.dtype.kind == "f" else np.int64
    return like(
        example, _ACCUMULATING[name](_rows(as_traced(value, example.dtype), axis).astype(held), **rest)
    )


def _along(kind: str, value: Traced, axis: int | None) -> Traced:
    """Apply an operation that keeps the shape to each line along an axis."""
    lines = value.flatten() if axis is None else value.swapaxes(axis, -1)
    result = apply(kind, lines.reshape(-1, lines.shape[-1])).reshape(lines.shape)
    return result if axis is None else result.swapaxes(axis, -1)


def _sort(value: Any, axis: int | None = -1, kind: Any = None) -> Traced:
    x = as_traced(value)
    if x.dtype.kind != "f":
        return _along("sort", x, axis)
    is_nan = np.isnan(x)  # NumPy puts these last, and engines put them anywhere.
    ordered = _along("sort", where(~is_nan, x, math.inf), axis)
    return where(~_along("sort", as_traced(is_nan), axis), ordered, math.nan)


def _argsort(value: Any, axis: int = -1, kind: Any = None) -> Any:
    """Count the elements before each one. Equal ones keep their order, which NumPy promises only if `stable`."""
    x = as_traced(value).swapaxes(axis, -1)
    at, one, other = np.arange(x.shape[-1]), x[..., :, None], x[..., None, :]
    if x.size * len(at) > _MAX_PAIRS:
        escape("sorts too many elements for np.argsort to be traced")
    is_less = (other < one) | (np.isnan(one) & ~np.isnan(other))
    ranks = (is_less | (~is_less.swapaxes(-1, -2) & (at < at[:, None]))).sum(axis=-1)
    return (ranks[..., None, :] == at[:, None]).argmax(axis=-1).swapaxes(axis, -1)


def _cumsum(value: Any, axis: int | None = None) -> Traced:
    example = on_examples(np.cumsum, value, axis)
    return like(example, _along("CumSum", as_traced(value, example.dtype), axis))


def _norm(value: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    example = on_examples(np.linalg.norm, value, ord, axis, keepdims)
    x = abs(as_traced(value, example.dtype))
    is_vector = x.ndim == 1 or isinstance(axis, int)
    if ord in (None, "fro") or (ord == 2 and is_vector):
        return like(example, np.sqrt((x * x).sum(axis)))
    if not (is_vector and ord in (1, math.inf)):
        escape(f"takes the norm {ord!r}, which is not traced")
    return like(example, x.sum(axis) if ord == 1 else x.max(axis))


def _product(function: Any, first: Any, second: Any) -> Traced:
    example = on_examples(function, first, second)
    a, b = (as_traced(item, example.dtype) for item in (first, second))
    if not (a.ndim and b.ndim):
        return like(example, a * b)
    if b.ndim > 2:
        escape("multiplies by a stack of matrices, which is not traced")
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(len(b), -1)
    if example.dtype.kind != "f":
        return like(example, (a.astype(np.int64)[:, None] * b.T.astype(np.int64)).sum(axis=2))
    return like(example, apply("MatMul", a, b, shape=(len(a), b.shape[1])))


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Traced:
    example = on_examples(np.einsum, subscripts, *operands)
    terms, arrow, kept = subscripts.replace(" ", "").partition("->")
    letters = sorted(set(terms) - {","})
    kept = kept if arrow else "".join(letter for letter in letters if terms.count(letter) == 1)
    order = [*kept, *(letter for letter in letters if letter not in kept)]
    factors = []
    for term, operand in zip(terms.split(","), operands):
        x, present = as_traced(operand, example.dtype), "".join(item for item in order if item in term)
        x = x.moved(np.asarray(np.einsum(f"{term}->{present}", x.addresses)))
        factors.append(x[tuple(slice(None) if letter in term else None for letter in order)])
    if len(factors) == 1 and len(order) == len(kept):
        return factors[0]  # type: ignore[no-any-return]
    if np.broadcast(*(x.addresses for x in factors), 0).size > _MAX_PAIRS:
        escape("multiplies too many elements for np.einsum to be traced. Use @")
    return like(example, reduce(operator.mul, factors).reshape(example.size, -1).sum(axis=1))


def _average(value: Any, axis: Any = None, weights: Any = None) -> Any:
    example, x = on_examples(np.average, value, axis, weights), as_traced(value)
    if weights is None:
        return x.mean(axis)
    w = as_traced(weights, example.dtype)
    if w.shape != x.shape:
        w = w.reshape([-1 if at == axis % x.ndim else 1 for at in range(x.ndim)])
    return like(example, (x * w).sum(axis) / w.sum(axis))


# Other functions.


def _where(condition: Any, *sides: Any) -> Traced:
    if len(sides) != 2:
        escape("lists the true elements, so that a size depends on the data")
    example = on_examples(np.where, condition, *sides)
    require_fixed_type(sides, example.dtype)
    return like(example, where(condition, *(as_traced(side, example.dtype) for side in sides)))


def _select(conditions: Any, choices: Any, default: Any = 0) -> Traced:
    example = on_examples(np.select, conditions, choices, default)
    require_fixed_type((*choices, default), example.dtype)
    for condition, choice in reversed(list(zip(conditions, choices))):
        default = where(condition, as_traced(choice, example.dtype), default)
    return like(example, default)


def _take_along_axis(value: Any, indices: Any, axis: int) -> Any:
    x = as_traced(value)
    key = list(np.ix_(*map(np.arange, x.shape)))
    key[axis] = indices
    return x[tuple(key)]


def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    may_raise()
    sizes, at = np.ravel(*_fixed(shape)), as_traced(indices, np.int64)
    return tuple(at // int(sizes[axis + 1 :].prod()) % int(size) for axis, size in enumerate(sizes))


def _ravel_multi_index(indices: Any, dims: Any) -> Any:
    may_raise()
    sizes = np.ravel(*_fixed(dims))
    return sum(as_traced(at, np.int64) * int(sizes[axis + 1 :].prod()) for axis, at in enumerate(indices))


def _clip(value: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Traced:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    example = on_examples(np.clip, value, low, high)
    require_fixed_type((value, low, high), example.dtype)
    dtype = example.dtype if example.dtype.kind == "f" else np.int64
    x = as_traced(value, dtype)
    x = x if low is None else apply("Max", x, as_traced(low, dtype))
    return like(example, x if high is None else apply("Min", x, as_traced(high, dtype)))


def _round(value: Any, decimals: int = 0) -> Traced:
    example, x = on_examples(np.round, value, decimals), as_traced(value)
    if x.dtype.kind != "f" and decimals >= 0:
        return like(example, x)
    scale = as_traced(10.0 ** abs(decimals), x.dtype if x.dtype.kind == "f" else np.float64)
    return like(example, np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale)


def _nan_to_num(value: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    x = as_traced(value)
    if x.dtype.kind == "f":
        limit = np.finfo(x.dtype).max
        x = where(~np.isnan(x), x, nan)
        x = where(x != math.inf, x, limit if posinf is None else posinf)
        x = where(x != -math.inf, x, -limit if neginf is None else neginf)
    return like(on_examples(np.nan_to_num, value), x)


def _searchsorted(table: Any, value: Any, side: str = "left") -> Traced:
    (edges,), x = _fixed(table), as_traced(value)[..., None]
    if not (np.asarray(edges)[1:] >= np.asarray(edges)[:-1]).all():
        escape("searches a table or bins that don't rise")
    common = np.result_type(np.asarray(edges).dtype, x.dtype)
    edges, x = np.asarray(edges, common), x.astype(common)
    beyond = ~(x <= edges) if side == "left" else ~(x < edges)
    return like(on_examples(np.searchsorted, table, value), beyond.sum(axis=-1))


def _digitize(value: Any, bins: Any, right: bool = False) -> Traced:
    return _searchsorted(bins, value, "left" if right else "right")


def _interp(value: Any, points: Any, values: Any) -> Traced:
    xs, ys = (np.asarray(item, np.float64) for item in _fixed(points, values))
    if len(xs) < 2 or not (np.diff(xs) > 0).all():
        escape("interpolates between points that don't rise")
    x = np.clip(as_traced(value, np.float64), xs[0], xs[-1])
    at = _searchsorted(xs[:-1], x, "right") - 1
    slopes, xs, ys = (_take(table, at) for table in (np.append(np.diff(ys) / np.diff(xs), 0), xs, ys))
    return like(on_examples(np.interp, value, points, values), slopes * (x - xs) + ys)


def _diff(value: Any, n: int = 1, axis: int = -1) -> Traced:
    x = as_traced(value).swapaxes(axis, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == bool else x[1:] - x[:-1]
    return x.swapaxes(axis, 0)  # type: ignore[no-any-return]


def _isclose(first: Any, second: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    gap = abs(np.subtract(first, np.multiply(second, 1.0)))
    return ((gap <= atol + rtol * np.abs(second)) & np.isfinite(second)) | np.equal(first, second)


def _cross(first: Any, second: Any) -> Any:
    a, b = as_traced(first), as_traced(second)
    if not a.shape[-1] == b.shape[-1] == 3:
        escape("takes a cross product of other than three numbers")
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def _by_type(function: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    """Call a function whose result depends only on its argument's type and shape."""
    arguments, options = _fixed(arguments, options)
    result = on_examples(function, value, *arguments, **options)
    return as_traced(result) if isinstance(result, np.ndarray) else result


_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduction, name) for name in (*_ACCUMULATING, *_SELECTING)},
    **{
        name: partial(_by_type, getattr(np, name))
        for name in ("shape", "ndim", "size", "isscalar", "zeros_like", "ones_like", "empty_like")
    },
    **dict.fromkeys(("round", "around"), _round),
    "dot": partial(_product, np.dot),
    "matmul": partial(_product, np.matmul),
    "outer": lambda a, b: as_traced(a).reshape(-1, 1) * as_traced(b).reshape(1, -1),
    "append": lambda a, b, axis=None: _join(np.concatenate, [as_traced(a), as_traced(b)], axis=axis),
    "array_equal": lambda a, b: np.shape(a) == np.shape(b) and np.equal(a, b).all().item(),
    "allclose": lambda *arguments, **options: _isclose(*arguments, **options).all().item(),
    "full_like": lambda a, fill_value, dtype=None: _full(
        np.shape(a), fill_value, dtype or as_traced(a).dtype
    ),
    "isin": lambda a, b: (as_traced(a)[..., None] == as_traced(b).flatten()).any(axis=-1),
    "trace": lambda a: np.diagonal(a).sum(axis=-1),
    "result_type": partial(on_examples, np.result_type),
    "argsort": _argsort,
    "average": _average,
    "einsum": _einsum,
    "ravel_multi_index": _ravel_multi_index,
    "select": _select,
    "take_along_axis": _take_along_axis,
    "unravel_index": _unravel_index,
    "clip": _clip,
    "cross": _cross,
    "cumsum": _cumsum,
    "diff": _diff,
    "digitize": _digitize,
    "full": _full,
    "insert": _insert,
    "interp": _interp,
    "isclose": _isclose,
    "nan_to_num": _nan_to_num,
    "pad": _pad,
    "searchsorted": _searchsorted,
    "sort": _sort,
    "take": _take,
    "where": _where,
}
FUNCTIONS.update({getattr(np, name): _moving(handler) for name, handler in _MOVING.items()})
FUNCTIONS.update({getattr(np, name): handler for name, handler in _OTHERS.items()})
FUNCTIONS[np.linalg.norm] = _norm
FUNCTIONS[np.divmod] = lambda x, y: (np.floor_divide(x, y), np.remainder(x, y))
_REDUCING = {
    "add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logical_or": "any", "logical_and": "all",
}  # fmt: skip


def _reduce_by(name: str, value: Any, axis: Any = 0, **options: Any) -> Traced:
    return _reduction(name, value, axis, **options)


FUNCTIONS.update({getattr(np, ufunc).reduce: partial(_reduce_by, name) for ufunc, name in _REDUCING.items()})


# `math`, which computes in float64 and gives Python's numbers.

_RENAMED = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_TOTAL = "atan atan2 copysign cos degrees fabs isfinite isinf isnan radians sin tan tanh"
_PARTIAL = "acos asin cosh exp expm1 fmod log10 log1p log2 pow sinh sqrt"  # These raise on some numbers.


def _in_math(function: Any, raises: bool, *arguments: Any) -> Any:
    if raises:
        may_raise()
    return function(*(as_traced(item, np.float64).reshape(()) for item in arguments)).item()


def _to_whole(function: Any, value: Traced) -> Any:
    may_raise()
    return as_traced(function(value) if value.dtype.kind == "f" else value, np.int64).item()


def _length(parts: Any) -> Any:
    return _in_math(np.sqrt, False, sum(part * part for part in (convert(float, item) for item in parts)))


FUNCTIONS.update(
    {
        getattr(math, name): partial(
            _in_math, getattr(np, _RENAMED.get(name, name)), name in _PARTIAL.split()
        )
        for name in f"{_TOTAL} {_PARTIAL}".split()
    }
)
FUNCTIONS.update(
    {getattr(math, name): partial(_to_whole, getattr(np, name)) for name in ("floor", "ceil", "trunc")}
)
FUNCTIONS[math.hypot] = lambda *parts: _length(parts)
FUNCTIONS[math.log] = partial(
    _in_math, lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x), True
)
if hasattr(math, "dist"):
    FUNCTIONS[math.dist] = lambda a, b: _length(convert(float, x) - convert(float, y) for x, y in zip(a, b))


# Python's own.


def convert(kind: type, *arguments: Any, **options: Any) -> Any:
    """Call `float`, `int` or one of NumPy's scalar types."""
    example = on_examples(kind, *arguments, **options)
    if not any(map(is_traced, leaves(arguments))):
        return as_traced(example) if isinstance(example, np.ndarray) else example
    if kind is int:
        may_raise()
    if isinstance(example, np.ndarray):  # It is the array itself, if that has the type.
        return as_traced(arguments[0], example.dtype)
    return like(example, arguments[0])


def _choose(is_better: Any, plain: Any, *arguments: Any, **options: Any) -> Any:
    """Return `max` or `min`, without a branch where the result's type is the same either way."""
    if options or not arguments:
        return plain(*arguments, **options)
    values = list(arguments[0] if len(arguments) == 1 else arguments)

    def better(best: Any, other: Any) -> Any:
        condition = real(is_better(other, best))
        typed = _shared_type(best, other) if is_traced(condition) else None
        if typed is None:
            return other if condition else best
        kind = "Max" if plain is builtins.max else "Min"
        sides = [as_traced(side, typed.dtype) for side in (other, best)]
        chosen = like(typed.example(), where(condition, *sides))
        # The same bounds as the operator's, so that min(max(x, 0), 4) can index a list.
        graph = Graph.current
        graph.bounds[chosen.operation()] = graph.bounds[apply(kind, *sides).operation()]
        return chosen

    return reduce(better, values) if values else plain(values)


def _shared_type(first: Any, second: Any) -> Traced | None:
    for one, other in ((first, second), (second, first)):
        if is_traced(one) and one.form in (SCALAR, PYTHON):
            is_wide = one.dtype.kind == "f" or (one.dtype == np.int64 and isinstance(other, int))
            is_python = other.__class__ in (int, float)
            if one.__class__ is other.__class__:
                return one  # type: ignore[no-any-return]
            if is_python and is_wide and not is_traced(other):
                is_exact = one.dtype.type(other).item() == other  # In float32, 1 - 1e-9 is 1.
                return one if is_exact else like(0.0, one)
    return None


def _len(value: Any) -> Any:
    """Return the length, which an episode's stand-in gives as a traced number."""
    return value.traced_length() if hasattr(type(value), "traced_length") else len(value)


BUILTINS: dict[Any, Callable[..., Any]] = {
    max: partial(_choose, operator.gt, max),
    min: partial(_choose, operator.lt, min),
    len: _len,
    hasattr: lambda value, name: hasattr(value.example() if is_traced(value) else value, name),
    isinstance: lambda value, kinds: isinstance(value.example() if is_traced(value) else value, kinds),
}
