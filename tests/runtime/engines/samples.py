"""Graphs with a free batch axis, for what ONNX's own test cases leave out. ONNX Runtime gives the answers."""

import numpy as np

from tests.runtime.engines.graphs import model_of

_random = np.random.default_rng(0)


def real(*shape):
    return _random.normal(size=shape).astype(np.float32)


def _sample(body, x, outputs="y", **constants):
    inputs = x if isinstance(x, dict) else {"x": x}
    return model_of(body, inputs, constants, outputs.split()), list(inputs.values())


def _recurrent(op, attributes, ways=1, rest="", **constants):
    gates, state = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], "y h c" if op == "LSTM" else "y h"
    return _sample(
        f"t = Transpose<perm=[1,0,2]>(x) {state.replace(' ', ',')} = {op}<hidden_size=5, {attributes}>(t,w,r,b{rest})",
        {"x": real(3, 4, 2), **({"n": np.array([4, 1, 3], np.int32)} if ",n" in rest else {})},
        state,
        w=real(ways, gates * 5, 2),
        r=real(ways, gates * 5, 5),
        b=real(ways, gates * 10),
        **constants,
    )


_BATCH = "s = Shape(x) n = Gather(s, zero) b = Unsqueeze(n, first)"
_SIZES = {"zero": 0, "first": [0]}
_BOTH = 'direction="bidirectional"'
_IMAGE, _ROWS = real(3, 4, 9, 8), real(3, 6)
_PICKS = {"x": _ROWS, "i": np.array([[0, -1], [5, 2], [-6, 3]])}

SAMPLES = {
    "float64 filter": _sample(
        "d = Cast<to=11>(x) c = Sub(d, mean) s = Div(c, scale) f = Cast<to=1>(s) y = Clip(f, low, high)",
        _ROWS + 1e6,
        "y s",
        mean=np.full(6, 1e6 + 0.03),
        scale=np.full(6, 0.11),
        low=np.float32(-9),
        high=np.float32(9),
    ),
    "uint8 image": _sample(
        "t = Transpose<perm=[0,3,1,2]>(x) u = Concat<axis=1>(t, t) f = Cast<to=1>(u) y = Div(f, top)",
        _random.integers(0, 256, (3, 5, 5, 2), np.uint8),
        "y u",
        top=np.float32(255),
    ),
    "ties": _sample(
        "y = ArgMax<axis=-1, keepdims=0>(x) v, i = TopK(x, k) w, j = TopK<largest=0>(x, k)",
        np.tile(np.float32([0, 2, 1, 2, -np.inf, 0]), (3, 7)),
        "y v i w j",
        k=[20],
    ),
    "masked logits": _sample("y = Softmax(x) z = LogSoftmax(x)", np.float32([[1, -np.inf, 2]] * 3), "y z"),
    "NaN survives": _sample(
        "a = Relu(x) b = Clip(x, low, high) c = Max(x, low) d = Min(x, high) e = Elu(x) f = Tanh(x)",
        np.float32([[np.nan, 1, -3]] * 3),
        "a b c d e f",
        low=np.float32(-1),
        high=np.float32(1),
    ),
    "whole numbers": _sample(
        "a = Div(x, k) b = Mod(x, k) c = Mod<fmod=1>(x, k) d = ReduceSum(x, axes) e = Max(x, k) f = Abs(x)",
        _random.integers(-9, 9, (3, 4)),
        "a b c d e f",
        k=[2, -2, 5, -5],
        axes=[1],
    ),
    "reshape by batch": _sample(
        f"{_BATCH} c = Concat<axis=0>(b, rest) r = Reshape(x, c) y = Conv(r, w)",
        real(3, 32),
        **_SIZES,
        rest=[2, -1, 4],
        w=real(3, 2, 2, 2),
    ),
    "zeros by batch": _sample(
        f"{_BATCH} c = Concat<axis=0>(b, rest) z = ConstantOfShape(c) e = Expand(row, c) t = Tile(row, c)"
        " y = Concat<axis=1>(x, z, e, t)",
        _ROWS,
        **_SIZES,
        rest=[2],
        row=real(1, 2),
    ),
    "pick from each row": _sample(
        f"{_BATCH} r = Range(zero, n, one) a = ArgMax<axis=1>(x) u = Unsqueeze(r, second)"
        " i = Concat<axis=1>(u, a) y = GatherND(x, i) z = ScatterND(x, i, y)",
        _ROWS,
        "y z",
        **_SIZES,
        one=1,
        second=[1],
    ),
    "sizes as settings": _sample(
        "s = Shape(x) w = Slice(s, second, third) k = Div(w, third) y, i = TopK(x, k) p = Concat<axis=0>(k, k)"
        " a, b = Split<axis=1>(x, p) n = Slice(s, first, second) c = Slice(x, first, n) m = Size(x)",
        _ROWS,
        "y a b c m",
        first=[0],
        second=[1],
        third=[2],
    ),
    "gather by input": _sample(
        "y = Gather(table, i) z = GatherElements<axis=1>(x, i)", _PICKS, "y z", table=real(6, 2)
    ),
    "scatter by input": _sample(
        'u = GatherElements<axis=1>(x, i) y = ScatterElements<axis=1, reduction="mul">(x, i, u)', _PICKS
    ),
    "slice backwards": _sample(
        "y = Slice(x, starts, ends, axes, steps)",
        _IMAGE,
        starts=[-1, 1, 6],
        ends=[-(2**63), 2**63 - 1, 1],
        axes=[-1, 1, 2],
        steps=[-1, 2, -2],
    ),
    "pads that crop": _sample(
        'y = Pad(x, p) z = Pad<mode="reflect">(x, p) e = Pad<mode="edge">(x, q, "", axes)',
        _IMAGE,
        "y z e",
        p=[0, 0, -1, 2, 0, 0, 3, -2],
        q=[1, 0, 2, 3],
        axes=[-1, 1],
    ),
    "flatten and squeeze": _sample(
        "f = Flatten<axis=-2>(x) u = Unsqueeze(f, axes) y = Squeeze(u, axes) z = Reshape(x, keep)",
        _IMAGE,
        "y z",
        axes=[-1, 1],
        keep=[0, 0, -1],
    ),
    "attention": _sample(
        "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) m = Trilu<upper=0>(s) p = Softmax<axis=2>(m)"
        ' y = Einsum<equation="bhij,bhjd->bihd">(p, x) z = MatMul(x, v)',
        _IMAGE,
        "y z",
        v=real(8),
    ),
    "layers with few outputs": _sample(
        "y = Gemm(x, w, b) t = Transpose<perm=[0,2,1]>(rows) z = MatMul(t, w) v = Gemm<transB=1>(x, one, c)",
        {"x": real(3, 80), "rows": real(3, 80, 2)},
        "y z v",
        w=real(80, 3) / 9,
        b=real(3),
        one=real(1, 80) / 9,
        c=real(1, 1),
    ),
    "biases with leading axes": _sample(
        "p = MatMul(x, w) a = Add(p, deep) y = Transpose<perm=[1,0,2]>(a)"
        " q = Gemm<transA=1>(x, x, row) z = MatMul(x, q)",
        real(3, 4),
        "y z",
        w=real(4, 4),
        deep=real(1, 1, 4),
        row=real(1, 4),
    ),
    "grouped conv": _sample(
        "y = Conv<group=2, dilations=[2,1], strides=[2,3], pads=[1,0,2,3]>(x, w, b)",
        _IMAGE,
        w=real(6, 2, 3, 2),
        b=real(6),
    ),
    "conv over one axis": _sample(
        'y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', real(3, 2, 9), w=real(4, 2, 4)
    ),
    "conv over three axes": _sample(
        "y = Conv<strides=[1,2,1]>(x, w)", real(3, 2, 4, 5, 4), w=real(3, 2, 2, 2, 3)
    ),
    "stride past the kernel": _sample(
        'y = Conv<auto_pad="SAME_UPPER", strides=[4,4]>(x, w)', _IMAGE, w=real(2, 4, 1, 2)
    ),
    "grouped transposed conv": _sample(
        "y = ConvTranspose<group=2, strides=[2,3], dilations=[2,1], pads=[1,0,2,1], output_padding=[1,2]>(x, w, b)",
        _IMAGE,
        w=real(4, 3, 3, 2),
        b=real(6),
    ),
    "pools with overhang": _sample(
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,1], ceil_mode=1>(x)"
        " z = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,1], ceil_mode=1>(x)",
        _IMAGE,
        "y z",
    ),
    "layer norm over an image": _sample(
        "y = LayerNormalization<axis=1>(x, g, b)", _IMAGE, g=real(4, 9, 8), b=real(4, 9, 8)
    ),
    "mish and uneven split": _sample(
        "m = Mish(x) y, z = Split<axis=-1, num_outputs=2>(m)", real(3, 7), "y z"
    ),
    "two-way LSTM with lengths": _recurrent("LSTM", _BOTH, 2, ',n,"","",p', p=real(2, 15)),
    "clipped, coupled LSTM": _recurrent("LSTM", "clip=0.7, input_forget=1"),
    "Keras's old LSTM": _recurrent(
        "LSTM", 'activations=["HardSigmoid","Tanh","Relu"], activation_alpha=[0.25], activation_beta=[0.4]'
    ),
    "torch's GRU": _recurrent("GRU", f"{_BOTH}, linear_before_reset=1", 2, ",n"),
    "reversed GRU": _recurrent("GRU", 'direction="reverse"'),
    "ReLU RNN": _recurrent("RNN", f'{_BOTH}, activations=["Relu","Tanh"]', 2),
}
