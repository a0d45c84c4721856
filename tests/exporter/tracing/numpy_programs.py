"""Random NumPy programs, and the means to trace one into an artifact whose action is its result."""

import math
import random
import re
import warnings

import msgspec
import numpy as np

import rlexport
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.nodes import cast, flatten
from rlexport.exporter.graph.transforms import observed
from rlexport.exporter.graph.writing import seal, write_graphs
from rlexport.exporter.tracing.programs import Lowering
from rlexport.formats.spaces import Box, Dict, Discrete
from rlexport.formats.spec import Source
from rlexport.isolation.guest.numpy_tracing.tracer import Tracer, as_result
from rlexport.isolation.guest.tracing import nests

SPACE = Dict(
    {
        "a": Box((4,), "float32"),
        "b": Box((2, 3), "float64"),
        "u": Box((4,), "uint8", 0, 255),
        "i": Box((3,), "int32", -50, 50),
        "d": Discrete(3),
    }
)
RARE = 7.25  # No sample has it, so only a trace finds the branch that tests for it.


def traced(function, folder, space=SPACE):
    """An artifact whose action is the function's result, flat and in float64. No check against samples is made."""
    tracer = Tracer()
    given = tracer.input(("obs",), msgspec.to_builtins(space))
    result = tracer.run(lambda obs: as_result(function(obs), None), given, owners=[function])
    inputs = nests.flatten({"obs": nests.apply(lambda feature: feature.node, observed(space))})
    node = flatten(
        cast(Lowering(tracer.program({"out": result}), "code", inputs).output(("out",)), "float64")
    )
    zeros = cast(next(iter(inputs.values())))
    policy = PolicyIR(
        space,
        Box(node.shape, "float64"),
        flatten(zeros),
        None,
        ActionDistribution("deterministic", traced={"action": node}),
    )
    folder.mkdir()
    seal(folder, write_graphs(folder, ArtifactIR(Source("", "", "", ""), {"default_policy": policy})))
    return folder


def observations(seed, count=24):
    draw = np.random.default_rng(seed)
    for at in range(count):
        a, b = draw.normal(0, 2, 4), draw.normal(0, 2, (2, 3))
        if at % 4 == 1:
            a, b = a.round(), b.round()
        if at % 6 == 2:
            a[0] = RARE
        yield {
            "a": a.astype(np.float32),
            "b": b,
            "u": draw.integers(0, 256, 4, np.uint8),
            "i": draw.integers(-50, 51, 3, np.int32),
            "d": np.int64(draw.integers(3)),
        }


def live(function, observation):
    """The function's flat result, or None where it raises or leaves the real numbers."""
    with warnings.catch_warnings(), np.errstate(all="ignore", invalid="raise", over="raise"):
        warnings.simplefilter("ignore")
        try:
            return np.ravel(function(nests.apply(lambda leaf: leaf.copy(), observation))).astype(
                np.float64, casting="safe"
            )
        except Exception:
            return None


def assert_traced_rightly(function, artifact, engine="onnxruntime", seed=0, tolerance=1e-4):
    """Return how many observations were compared."""
    pairs = [(item, live(function, item)) for item in observations(seed)]
    pairs = [(item, result) for item, result in pairs if result is not None and np.isfinite(result).all()]
    policy = rlexport.load(artifact, engine=engine)
    for item, expected in pairs:
        np.testing.assert_allclose(policy.act(item), expected, tolerance, tolerance, err_msg=str(item))
    if pairs:
        found = policy.act_batch([item for item, _ in pairs])
        np.testing.assert_allclose(np.stack(found), [result for _, result in pairs], tolerance, tolerance)
    return len(pairs)


def compiled(source):
    names = {
        "np": np,
        "math": math,
        "random": random,
        "TABLE": np.arange(12.0).reshape(3, 4) ** 2,
        "MEMORY": [],
    }
    exec(compile(source, "<program>", "exec"), names)
    return names["program"]


# X and Y are variables, and K is a number.
EXPRESSIONS = """
    X + Y; X - Y; X * Y; X / (abs(Y) + 1); X + K; K - X; X * K; X / K; X // K; X % K; -X; abs(X); X ** 2; X ** 3
    X // (abs(Y) + 1); X % (abs(Y) + 1); X > Y; X <= K; X == Y; X != K; (X > 0) & (Y < 1); ~(X > K); (X < 0) | (Y > 0)
    np.maximum(X, Y); np.minimum(X, K); np.clip(X, 0, 3); np.clip(X, -1.5, None); np.where(X > 0, X, Y); np.sign(X)
    np.sqrt(np.abs(X) + 0.5); np.log(np.abs(X) + 1.0); np.log1p(abs(X) * 1.0); np.exp(-np.abs(X * 1.0))
    np.tanh(X * 0.5); np.arctan(X * 1.0); np.hypot(X * 1.0, Y); X[:d + 1].sum(); np.repeat(X, 2); np.pad(X, 1)
    np.sin(np.clip(X, -9.0, 9.0)); np.cos(np.clip(X, -9.0, 9.0)); np.arctan2(abs(X) + 0.5, Y * 1.0)
    np.floor(X); np.ceil(X); np.round(X); np.square(X); np.nan_to_num(X); np.trunc(X)
    X.astype(np.int64); X.astype(np.float32); X.astype(float); X.astype(np.int16); (abs(X) % 200).astype(np.uint8)
    X.astype(bool); np.float32(X); np.asarray(X, dtype=np.float64); np.array(X); X.copy(); np.int32(X)
    X[0]; X[-1]; X[1:]; X[::-1]; X[::2]; X[[1, 0]]; X[..., 0]; X[None]; X[d]; X[..., d]; X[d - 1]; X[[d, 0]]
    TABLE[d]; TABLE[d, 1]; TABLE[:, d]; [1.5, -2, 4][d]; {0: 3, 1: 5.5, 2: -1}[d]; np.eye(3)[d]; TABLE[d, u % 4]
    X.T; X.reshape(-1); X.flatten(); np.roll(X, 1); np.flip(X); np.tile(X, 2); np.array([X, K])
    np.concatenate([X, Y]); np.stack([X, Y]); np.hstack([X, [K], Y]); np.append(X, Y); np.array([X, Y])
    X.sum(); X.mean(); X.max(); X.min(); np.sum(X, axis=0); X.mean(axis=-1, keepdims=True); X.max(axis=0); X.std()
    np.argmax(X); X.argmin(axis=-1); np.cumsum(X); np.sort(X); np.median(X); np.diff(X); (X > 0).any(); np.all(X > K)
    np.linalg.norm(X); np.dot(X, Y); X @ TABLE; TABLE @ X; np.outer(X, Y); np.count_nonzero(X); np.prod(X[:2])
    np.digitize(X, [-1.25, 0.25, 2.5]); np.interp(X, [-1, 0, 2], [3, 1, 4]); np.zeros_like(X); np.full(3, X)
    float(X); int(X); X.item(); X.tolist()[0]; round(float(X)); max(X, Y); min(X, K); max(0, min(X, 2)); sum(X); max(X)
    math.cos(min(abs(X), 9)); math.sqrt(abs(X)); math.floor(X); math.atan2(abs(X) + 1, Y); math.hypot(X, Y); len(X)
    X if X > Y else Y; 1.0 if X > K else -1.0; (X > 0 and Y > 0) * 2; float(not X > K); -1 < X < 1
"""
STATEMENTS = """
    X[0] = Y; X[1:3] = Y; X[:] = K; X[X > 0] = K; X[d] = Y; X[[d, 0]] = K; X[..., -1] += Y; X += Y; X *= K; X -= K
    np.clip(X, -2, 2, out=X); X[::-1][0] = K; X[0], X[1] = X[1], X[0]; V = np.zeros(4) -> V[:2] = X[:2]
    V = np.zeros((2, 3), np.float32) -> V[1, d] = X; V = X.reshape(-1) -> V[0] = Y
"""
CONDITIONS = (
    f"X > K; X < Y; X.sum() > 0; (X > K).any(); d == 1; a[0] == {RARE}; a[0] == {RARE}; abs(X) < 1 or d > 0"
)
# Each makes the result depend on something that is not the observation, and all but the first only rarely.
TRAPS = {
    "MEMORY.append(1); out += len(MEMORY)": "keeps a value in `MEMORY`",
    f"out += np.random.normal() if a[0] == {RARE} else 0": "draws a random number",
    "out += random.random() < 1e-9": "draws a random number",
    f"TABLE[0, 0] += a[0] == {RARE}; out += TABLE[0, 0]": "outlives the call",
    f"program.seen = getattr(program, 'seen', 0) or a[0] == {RARE}; out += program.seen": "keeps a value in `seen`",
}


def _choices(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


def draw_program(seed, trap=""):
    """The source of a function `program`, each line of which runs on most observations."""
    draw, lines, names = random.Random(seed), ["a, b, u, i, d = obs.values()"], list("abuid")

    def filled(template, new):
        values = {"V": new, "K": draw.choice(["2", "3", "0.5", "-1.5", "100"])}
        values |= {key: draw.choice(names + names[-2:] * 2) for key in "XY"}
        return re.sub(r"\b[VKXY]\b", lambda found: values[found[0]], template)

    def source(lines, names, last=""):
        flat = ", ".join(f"np.ravel({name}).astype(np.float64)" for name in names)
        body = [*lines, f"out = np.concatenate([{flat}])", last, "return out"]
        return "def program(obs):\n" + "".join(f"    {line}\n" for line in body)

    while len(lines) < 12:
        new, kind = f"v{len(lines)}", draw.random()
        if kind < 0.65:
            added = [filled(f"V = {draw.choice(_choices(EXPRESSIONS))}", new)]
        elif kind < 0.85:
            added = filled(draw.choice(_choices(STATEMENTS)), new).split(" -> ")
        else:
            added = [filled(f"if {draw.choice(_choices(CONDITIONS))}:", new)]
            added.append("    " + filled(draw.choice(["X = X * K", "X = X + 1", "X[0] = K", "X = -X"]), new))
        grown = names + [new] * added[0].startswith(new)
        results = [live(compiled(source(lines + added, grown)), item) for item in observations(seed + 1, 8)]
        sizes = {None if item is None or not np.abs(item).max() < 1e6 else item.size for item in results}
        if len(sizes) == 1 and None not in sizes and max(sizes) < 300:
            lines, names = lines + added, grown
    return source(lines, names, trap)
