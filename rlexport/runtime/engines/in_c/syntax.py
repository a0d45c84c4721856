"""Types, numbers, comments and loops as C text."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np

from rlexport.formats.spaces import Array

TYPES = {
    "float32": "float",
    "float64": "double",
    "bool": "uint8_t",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
DTYPES = {kind: np.dtype(name) for name, kind in TYPES.items()}
_NAMED = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(-(2**63)): "INT64_MIN"}
_SUFFIXES = {"float32": "f", "uint32": "u", "uint64": "u"}
_IN_A_LINE = 8


def literals(values: Array) -> list[str]:
    """Return each number in the shortest form that gives it back exactly."""
    suffix = _SUFFIXES.get(values.dtype.name, "")
    numbers = values.astype(np.uint8) if values.dtype == bool else values
    with np.printoptions(legacy=False):  # The host program may have asked NumPy for fewer digits.
        return [_NAMED.get(text) or text + suffix for text in numbers.ravel().astype(str).tolist()]


def constant_array(name: str, values: Array) -> str:
    texts = literals(values)
    lines = "".join(
        f"    {', '.join(texts[at : at + _IN_A_LINE])},\n" for at in range(0, len(texts), _IN_A_LINE)
    )
    return f"static const {TYPES[values.dtype.name]} {name}[{len(texts)}] = {{\n{lines}}};\n"


def comment(text: str) -> str:
    """Return a comment that no text can leave: it has no star, slash, backslash, trigraph or line break."""
    return "/* " + re.sub(r"""[^A-Za-z0-9 _.,:;=+<>()\[\]{}'"`-]""", "_", text) + " */"


def paragraph(text: str) -> str:
    return "\n".join(map(comment, textwrap.wrap(text, 110)))


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")


class Loops:
    """A nest of loops over a shape. `indices` has the position that it reaches in each array, given their strides.

    Neighbouring axes that every array holds in one run become one loop, which a compiler can vectorise.
    """

    def __init__(self, shape: Sequence[int], strides: Sequence[Sequence[int]], letter: str = "i") -> None:
        axes: list[tuple[int, list[int]]] = []
        for size, *steps in zip(shape, *strides, strict=True):
            if size > 1 and axes and axes[-1][1] == [step * size for step in steps]:
                axes[-1] = axes[-1][0] * size, steps
            elif size > 1:
                axes.append((size, steps))
        names = [f"{letter}{at}" if len(axes) > 1 else letter for at in range(len(axes))]
        self._heads = [
            f"for (long {name} = 0; {name} < {size}; {name}++)"
            for name, (size, _) in zip(names, axes, strict=True)
        ]
        self.indices = [
            total(*(_times(name, steps[at]) for name, (_, steps) in zip(names, axes, strict=True)))
            for at in range(len(strides))
        ]

    def around(self, body: str) -> str:
        if "\n" in body:
            body = f"{{\n{indented(body)}\n}}"
        for head in reversed(self._heads):
            body = f"{head} {body}" if body.startswith("{") else f"{head}\n{indented(body)}"
        return body


def total(*terms: str | int) -> str:
    return " + ".join(str(term) for term in terms if str(term) != "0").replace("+ -", "- ") or "0"


def _times(name: str, step: int) -> str:
    return {0: "0", 1: name}.get(step, f"{step} * {name}")
