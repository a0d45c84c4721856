"""NumPy code is traced rightly or refused, and never wrongly. No samples help here, so the trace stands alone."""

import itertools
import math
import textwrap
from collections import deque

import numpy as np
import onnx
import pytest

import rlexport
from rlexport.formats.spaces import Box
from rlexport.isolation.guest.numpy_tracing.graph import Escape
from tests.exporter.tracing.numpy_programs import (
    RARE,
    TRAPS,
    assert_traced_rightly,
    compiled,
    draw_program,
    traced,
)

ENGINES = [
    "onnxruntime",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "tensorflow", "c")),
]
PROGRAMS = 40


def program(body):
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return compiled(f"def program(obs):\n    a, b, u, i, d = obs.values()\n{lines}\n")


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """The artifact of each drawn program that is not refused, by seed."""
    artifacts, folder = {}, tmp_path_factory.mktemp("drawn")
    for seed in range(PROGRAMS):
        try:
            artifacts[seed] = traced(compiled(draw_program(seed)), folder / str(seed))
        except Escape as error:
            assert "<program>, line" in str(error), draw_program(seed)
    return artifacts


@pytest.mark.parametrize("engine", ENGINES)
def test_drawn_programs(engine, drawn):
    compared = [
        assert_traced_rightly(compiled(draw_program(seed)), artifact, engine, seed)
        for seed, artifact in drawn.items()
    ]
    assert len(compared) > 0.8 * PROGRAMS
    assert min(compared) > 0


@pytest.mark.parametrize(("seed", "trap"), list(enumerate([*TRAPS] * 2)))
def test_drawn_programs_with_hidden_state_or_randomness(seed, trap, tmp_path):
    function = compiled(draw_program(seed, trap))
    with pytest.raises(Escape, match=f"<program>, line [0-9]+, .*{TRAPS[trap]}"):
        traced(function, tmp_path / "out")
    assert (function.__globals__["MEMORY"], vars(function)) == ([], {})
    assert (function.__globals__["np"], type(function.__globals__["TABLE"])) == (np, np.ndarray)


EXACT = {
    "a branch that no sample takes": f"return a * 100 if a[0] == {RARE} else a",
    "bytes overflow": "return np.concatenate([u + u, u - 200, u * u, -u, (i * 9).astype(np.int8)])",
    "division rounds down": "return np.concatenate([i // 7, i % 7, i // -7, i % -7, np.fmod(i, 7), b[0] // 0.3])",
    "a divisor of zero on the other branch": "return i // d if d else i",
    "large integers": "return np.maximum(i.astype(np.int64) * 2**40, 3) + 1",
    "float64 keeps its digits": "return np.concatenate([b[0] + 1e9 - 1e9, np.arctan2(b[0], b[1]), np.cos(b[0] * 1e4)])",
    "views share their writes": "v = np.zeros((2, 4)); row = v[1]; row[::2] = a[:2]; v.T[0] += d; return v",
    "a number is no view": "v = np.round(d); w = v.reshape(1); w[0] = 9; return [v, w[0]]",
    "the last of two writes counts": "v = np.zeros(3); v[[d, 1]] = b[0, :2]; return v",
    "a Python number does not widen": "return np.append(u, -2) * (u + 1).dtype.itemsize",
    "types answer as they would": """
        kinds = [isinstance(a, np.ndarray), isinstance(a[0], np.floating), type(float(a[0])) is float]
        return np.array([*kinds, isinstance(int(d), int), a.dtype == np.float32, np.isscalar(d)], dtype=float) + a[0]
    """,
    "an assertion is no branch": "assert abs(a).max() < 1000, f'{a} is large'; return a",
    "a clipped number indexes a list": "return [3, 5, 8][int(min(max(a[0], 0), 2))]",
    "ten clipped numbers take no branches": "return [max(min(x, 1.0), -1.0) for x in [*b.ravel(), *b[0], b[1, 1]]]",
    "a power of two has a whole logarithm": "return np.log2(2.0 ** (u % 30)).astype(int)",
    "an import inside the function": "import numpy; return numpy.array([a[0], 1.0])",
    "masks": "v = a.copy(); v[a > 0] *= 2; v[a < 0] = v[a < 0] + 1; return [*v, a[a > 0].sum()]",
    "the layout decides what is a view": "v = b.T * 2; w = v.reshape(-1); w[0] = 7; return v",
    "a truth value is True": "return a * 2 if (float(a[0]) > 0) is True else a",
    "a sum of bytes is unsigned": "return [u.sum() + 3, u.sum() / 7]",
    "`out` with `where`": "return np.divide(1, a, out=np.zeros_like(a), where=a > 0)",
    "an axis from the data": "return np.roll(a, d)",
    "shifts": "return np.concatenate([u >> 2, u << 3])",
    "sorting": """
        v = a.copy(); v.sort()
        return [*v, *np.argsort(u // 64, kind="stable"), np.sort(np.where(a > 0, a, np.nan))[0] > 0]
    """,
    "products": "return [*np.einsum('ij,kj->ik', b, b).ravel(), np.trace(b), np.average(b[0], weights=abs(b[1]) + 1)]",
    "choices": "return [*np.select([a > 1, a > 0], [a, -a], 9), *np.isin(u // 64, [0, 3]), np.add.reduce(a)]",
    "positions": """
        row, column = np.unravel_index(b.argmax(), b.shape)
        nearest = np.take_along_axis(b, b.argsort(axis=1), axis=1)
        return [row, column, np.ravel_multi_index((row, column), b.shape), *nearest[0]]
    """,
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_arithmetic_keeps_its_meaning(body, engine, tmp_path):
    artifact = traced(program(body), tmp_path / "out")
    assert (
        assert_traced_rightly(program(body), artifact, engine, tolerance=1e-9 if "1e9" in body else 1e-6) > 20
    )


REFUSED = {
    "return a[a > 0].mean()": "line 3, selects with a mask",
    "v = a.copy(); v[a > 0] = a[a < 0]; return v": "line 3, selects with a mask",
    "return u.sum() - 2000": "line 3, computes in uint64",
    "return (u if d else u.astype(np.int32)) + u": "line 3, gives uint8 on one branch",
    "return np.searchsorted([3, 1, 2], a)": "line 3, searches a table or bins that don't rise",
    "try: return np.sum(a, initial=1)\nexcept TypeError: return a[0]": "line 3, calls sum with arguments",
    "import datetime; return a + datetime.date.today().day": "line 3, reads the clock",
    "return np.fft.fft(a).real": "line 3, calls fft, which is not traced",
    "import time; return a + time.time()": "line 3, reads the clock",
    "from numpy.random import rand; return a + (rand() < 1e-9)": "draws a random number",
    "return {'1': 2}.get(str(d), 0)": "line 3, turns a value into text",
    "return [1, 2][int(a[0])]": "line 3, needs the value of an integer",
    "return a.astype(np.float16)": "line 3, computes in float16",
    "while a[0] > 1: a = a / 2\nreturn a": "line 3, loops for as long",
    "return [1.0 if x > 0 else 0.0 for x in [*a, *b.ravel()]]": "line 3, branches on the data into over 256",
    "try: return math.sqrt(a[0])\nexcept ValueError: return 0.0": "line 3, may raise an exception inside `try`",
    "try: return a.tobytes()\nexcept BaseException: return a": "line 3, uses .tobytes",
    "v = np.ones((3, 2)); v[d][0] = 5; return v": "line 3, writes to a row that the data chose",
    "v = b[..., d][0, ...]; w = i[..., d]; w *= 3; return i": "line 3, writes to a row that the data chose",
    "return a if d else a[:2]": "line 3, gives results of different shapes",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_escapes_is_refused_with_its_line(body, tmp_path):
    with pytest.raises(Escape, match=REFUSED[body]):
        traced(program(body), tmp_path / "out")


class Remembering:
    calls = 0

    def __init__(self):
        self.first, self.recent, self.count = None, deque(maxlen=2), itertools.count()
        self.nested, self.random = {"seen": [0]}, np.random.default_rng(0)

    def attribute(self, obs):
        if self.first is None:
            self.first = obs["a"]
        return obs["a"] - self.first

    def queue(self, obs):
        self.recent.append(obs["a"])
        return self.recent[0]

    def deep(self, obs):
        self.nested["seen"][0] += obs["a"][0] == RARE
        return obs["a"]

    def of_the_class(self, obs):
        type(self).calls += 1
        return obs["a"]

    def iterator(self, obs):
        return obs["a"] * (next(self.count) < 10**6)

    def generator(self, obs):
        return obs["a"] * (self.random.random() < 1 - 1e-9)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("attribute", "keeps a value in `first`"),
        ("queue", "keeps a value in `recent`"),
        ("deep", "keeps a value in `nested`"),
        ("of_the_class", "keeps a value in `calls`"),
        ("iterator", "keeps its place in `count`"),
        ("generator", "draws a random number"),
    ],
)
def test_an_objects_memory_is_refused_and_left_as_it_was(method, message, tmp_path):
    owner = Remembering()
    with pytest.raises(Escape, match=f"test_numpy.py, line [0-9]+, {message}"):
        traced(getattr(owner, method), tmp_path / "out")
    assert (owner.first, list(owner.recent), owner.nested, Remembering.calls) == (None, [], {"seen": [0]}, 0)
    assert (next(owner.count), math.__name__, np.__name__) == (0, "math", "numpy")


def grey_crop(image):
    grey = np.sum(image[35:195:2, ::2] * np.array([0.2125, 0.7154, 0.0721]), axis=-1).astype(np.uint8)
    grey[grey == 144] = 0
    return grey.T[None] / 255


def test_an_image_takes_few_nodes_and_no_table_of_pixels(tmp_path):
    artifact = traced(grey_crop, tmp_path / "out", Box((210, 160, 3), "uint8", 0, 255))
    graph = artifact / "default_policy" / "act.onnx"
    operators = [node.op_type for node in onnx.load(graph, load_external_data=False).graph.node]
    assert len([name for name in operators if name != "Constant"]) < 60
    assert graph.stat().st_size < 10_000
    noise = np.random.default_rng(0).integers(0, 256, (210, 160, 3), np.uint8)
    for image in (noise, noise[..., :1].repeat(3, axis=-1)):  # Grey pixels lie on the boundaries of the cast.
        np.testing.assert_array_equal(rlexport.load(artifact).act(image), grey_crop(image).ravel())
