"""NumPy's elementwise functions on traced values. Each takes operands of one type, with all integers as int64."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce
from typing import Any, Callable

import numpy as np

from .arrays import (
    FUNCTIONS,
    Traced,
    apply,
    as_traced,
    bounds_of,
    held_as,
    is_traced,
    like,
    negated,
    on_examples,
    real,
    where,
)
from .graph import escape

IS_NUMPY_1 = np.__version__.startswith("1.")


def _nonzero(divisor: Traced) -> Traced:
    """Return an integer divisor with 1 for 0. A branch that is not taken is computed too."""
    return divisor if bounds_of(divisor)[0] > 0 else where(divisor == 0, 1, divisor)


def _remainder(x: Traced, y: Traced) -> Traced:
    if x.dtype.kind != "f":
        return apply("Mod", x, _nonzero(y))
    rest = apply("Mod", x, y)  # It has the sign of x.
    return where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return where(y == 0, x / y, apply("Round", (x - _remainder(x, y)) / y))
    if bounds_of(x)[0] >= 0 and bounds_of(y)[0] > 0:
        return apply("Div", x, y)
    return apply("Div", x - _remainder(x, y), _nonzero(y)) * (y != 0)


def _power(x: Traced, y: Traced) -> Traced:
    exponent = y.known()
    is_small = exponent is not None and y.size == 1 and exponent.item() in range(1, 33)
    if is_small and (x.dtype.kind != "f" or exponent.item() == 2):
        return reduce(operator.mul, [x] * int(exponent.item()), as_traced(np.ones(y.shape, x.dtype)))
    if x.dtype.kind == "f":
        return apply("Pow", x, y)
    base, (low, high) = x.known(), bounds_of(y)
    if base is None or x.size > 1 or not 0 <= low <= high < 63:
        escape(
            "raises an integer to a power, or shifts it, by what may be any number. Clip that, or use floats"
        )
    powers: Traced = as_traced(base.item() ** np.arange(int(high) + 1))[y]
    return powers


def _bitwise_and(x: Traced, y: Traced) -> Any:
    """Multiply bit by bit. An operand that is never negative shows how many bits count."""
    most = min(high if low >= 0 else math.inf for low, high in map(bounds_of, (x, y)))
    if most >= 2**52:
        escape("computes with the bits of integers that may be any. Clip or mask one first")
    places = 2 ** np.arange(max(int(most).bit_length(), 1))
    return (x[..., None] // places % 2 * (y[..., None] // places % 2) * places).sum(axis=-1)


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
    "not_equal": lambda x, y: negated(apply("Equal", x, y, dtype=bool)),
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
    "logical_or": lambda x, y: negated(apply("Mul", negated(x), negated(y))),
    "logical_xor": _COMPARISONS["not_equal"],
    "logical_not": negated,
}
# What these are for truth values.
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
    "bitwise_and": _bitwise_and,
    "bitwise_or": lambda x, y: x + y - _bitwise_and(x, y),
    "bitwise_xor": lambda x, y: x + y - 2 * _bitwise_and(x, y),
    "invert": lambda x: -1 - x,
    "left_shift": lambda x, y: x * 2**y,
    "right_shift": lambda x, y: x // 2**y,
    "heaviside": lambda x, y: where(x == 0, y, np.maximum(np.sign(x), 0)),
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
    operands = tuple(as_traced(item) if isinstance(item, (list, tuple)) else item for item in operands)
    if len(operands) != function.nin:
        escape("gives a ufunc's output by position. Use `out=`")
    example = on_examples(function, *operands, **({} if dtype is None else {"dtype": dtype}))
    name, dtype = function.__name__, example.dtype
    if name in _LOGIC or (name in _BITWISE and dtype.kind == "b"):
        found = _LOGIC[_BITWISE.get(name, name)](*(as_traced(item, bool) for item in operands))
    elif name in _COMPARISONS:
        common = on_examples(np.result_type, *operands)
        found = _COMPARISONS[name](*(as_traced(item, held_as(common)) for item in operands))
    else:
        require_fixed_type(operands, dtype)
        wide = np.float64 if name in _COMPOUND else held_as(dtype)
        arrays = [as_traced(as_traced(item, dtype), wide) for item in operands]
        found = (_COMPOUND.get(name) or _ARITHMETIC[name])(*arrays)
    return like(example, found)


def require_fixed_type(operands: tuple[Any, ...], dtype: Any) -> None:
    if IS_NUMPY_1 and dtype.kind in "iu":
        scalars = [item for item in map(real, operands) if is_traced(item) and not item.ndim]
        if any(not np.can_cast(item.dtype, dtype) for item in scalars):
            escape(
                "mixes integer types, and in NumPy 1 the result's type depends on the data. Cast one first"
            )


for _name in (*_COMPARISONS, *_LOGIC, *_ARITHMETIC, *_COMPOUND):
    FUNCTIONS[getattr(np, _name)] = partial(_ufunc, getattr(np, _name))
