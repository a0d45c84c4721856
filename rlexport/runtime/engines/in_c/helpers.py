"""The C functions that generated code may call, besides libm's."""

import math
import re

import numpy as np

from rlexport.runtime.engines.in_c.syntax import TYPES, literals


def _series(terms: int) -> str:
    """Return Taylor's series of exp(r) - 1, in Horner's form."""
    factors = literals(np.array([1 / math.factorial(power) for power in range(2, terms + 1)], np.float32))
    return "r + r * r * (" + " + r * (".join(factors) + ")" * len(factors)


# libm's expf and tanhf are calls, which keep a loop from being vectorised, and would take most of a small network's
# time. These have no branch: they choose among integers, since a compiler must assume that comparing floats can trap.
_FLOAT = {
    "float_bits": """\
static inline uint32_t float_bits(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}
""",
    "bits_float": """\
static inline float bits_float(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}
""",
    "expm1_of_size": f"""\
/* exp(|x|) - 1 for |x| up to 87, and that of 87 beyond. NaN stays NaN. */
static inline float expm1_of_size(float x)
{{
    const int32_t size = (int32_t)(float_bits(x) & 0x7fffffffu), most = 0x42ae0000;
    const uint32_t nan_bits = 0u - (uint32_t)(size > 0x7f800000);
    const float y = bits_float((uint32_t)(size - ((size - most) & -(int32_t)(size > most))));
    const int32_t n = (int32_t)(y * 1.44269504f + 0.5f);
    const float r = y - (float)n * 0.693359375f + (float)n * 2.12194440e-4f; /* y - n log 2 */
    const float rest = {_series(7)};
    const float power = bits_float((uint32_t)(n + 127) << 23);
    return bits_float(float_bits(power * rest + (power - 1.0f)) | nan_bits);
}}
""",
    "tanh_float": """\
static inline float tanh_float(float x)
{
    const float e = expm1_of_size(2.0f * x);
    return bits_float(float_bits(e / (e + 2.0f)) | (float_bits(x) & 0x80000000u));
}
""",
    "sigmoid_float": """\
static inline float sigmoid_float(float x)
{
    const float e = expm1_of_size(x);
    const uint32_t is_positive = (float_bits(x) >> 31) - 1u;
    return (bits_float(float_bits(e) & is_positive) + 1.0f) / (e + 2.0f);
}
""",
}


def _one_line(kind: str, name: str, parameters: str, value: str) -> tuple[str, str]:
    name = f"{name}_{kind.removesuffix('_t')}"
    declared = ", ".join(f"{kind} {letter}" for letter in parameters)
    return name, f"static inline {kind} {name}({declared}) {{ return {value}; }}\n"


# A helper comes after those that it calls.
_HELPERS = {
    **_FLOAT,
    **dict(
        [
            _one_line("double", "tanh", "x", "tanh(x)"),
            _one_line("double", "sigmoid", "x", "1 / (1 + exp(-x))"),
        ]
    ),
    # Unlike fmax and fmin, these pass a NaN on.
    **dict(
        _one_line(kind, name, "ab", f"a {sign} b{'' if 'int' in kind else ' || isnan(a)'} ? a : b")
        for kind in TYPES.values()
        for name, sign in (("max", ">"), ("min", "<"))
    ),
}


def helpers_for(code: str) -> list[str]:
    """Return the definitions that the code needs. A compiler would warn of any other."""
    called, found = set(re.findall(r"\w+(?=\()", re.sub(r"/\*.*?\*/", "", code))), []
    for name, definition in reversed(_HELPERS.items()):
        if name in called:
            called.update(re.findall(r"\w+(?=\()", definition))
            found.append(definition)
    return found[::-1]
