"""The audit that a graph passes before any engine sees it, since an artifact may come from a stranger.

It walks the protobuf wire format itself: importing `onnx` would double the cost of `load`, and a walk
sees every occurrence of a field, where a parser keeps only the last.
"""

from collections.abc import Iterator

from rlexport.errors import Error, brief
from rlexport.formats.spec import WEIGHTS_FILE

OPSET = 18
IR_VERSION = 8
OPERATORS = frozenset(
    """
    Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant
    ConstantOfShape Conv ConvTranspose Cos CumSum Div Einsum Elu Equal Erf Exp Expand Flatten Floor GRU Gather
    GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish
    Identity InstanceNormalization IsInf IsNaN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Max MaxPool Mean Min Mish Mod Mul Neg Not OneHot Or PRelu Pad Pow RNN Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
    Reshape Round ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Size Slice Softmax Softplus Softsign
    Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)

# For each ONNX message: the field numbers that may occur, with the message to descend into, if any.
_ALLOWED: dict[str, dict[int, str | None]] = {
    "model": {**dict.fromkeys((1, 2, 3, 4, 5, 6, 14)), 7: "graph", 8: "opset"},
    "opset": dict.fromkeys((1, 2)),
    "graph": {**dict.fromkeys((2, 10, 11, 12, 13)), 1: "node", 5: "tensor"},
    "node": {**dict.fromkeys((1, 2, 3, 4, 6, 7)), 5: "attribute"},
    "attribute": {**dict.fromkeys((1, 2, 3, 4, 7, 8, 9, 13, 20)), 5: "tensor"},
    "tensor": dict.fromkeys((1, 2, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14)),
}
_KNOWN_AND_REFUSED = {
    ("model", 25): "a function",
    ("attribute", 6): "a subgraph",
    ("attribute", 11): "a subgraph",
}
_Value = int | bytes


def check_graph(graph: bytes, weights_size: int, name: str) -> None:
    try:
        problems = set(_problems("model", graph, weights_size))
    except (IndexError, ValueError) as error:
        raise Error("corrupt", f"{name} is not an ONNX graph.") from error
    if problems:
        raise Error("unsupported", f"{name} is refused, because it holds {', '.join(sorted(problems)[:20])}.")


def _problems(message: str, data: bytes, weights_size: int) -> Iterator[str]:
    external: list[tuple[_Value, _Value]] = []
    for number, value in _fields(data):
        if number not in _ALLOWED[message]:
            yield _KNOWN_AND_REFUSED.get((message, number), f"the {message} field {number}")
        elif inner := _ALLOWED[message][number]:
            yield from _problems(inner, _bytes(value), weights_size)
        elif (message, number) == ("node", 4) and _bytes(value).decode() not in OPERATORS:
            yield f"the operator {brief(_bytes(value).decode())}"
        elif (message, number) in (("node", 7), ("opset", 1)) and value != b"":
            yield f"the domain {brief(_bytes(value).decode())}"
        elif (message, number) == ("opset", 2) and value != OPSET:
            yield f"opset {brief(value)} in place of {OPSET}"
        elif (message, number) == ("tensor", 13):
            entry = dict(_fields(_bytes(value)))
            external.append((entry.get(1, b""), entry.get(2, b"")))
    if external:
        place = dict(external)
        if len(external) != 3 or place.keys() != {b"location", b"offset", b"length"}:
            yield "external data that is not one location, offset and length"
        elif place[b"location"] != WEIGHTS_FILE.encode():
            yield f"the external file {brief(_bytes(place[b'location']).decode())}"
        elif not 0 <= int(place[b"offset"]) <= int(place[b"offset"]) + int(place[b"length"]) <= weights_size:
            yield f"data past the end of {WEIGHTS_FILE}"


def _fields(data: bytes) -> Iterator[tuple[int, _Value]]:
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        wire_type = tag & 7
        if wire_type == 0:
            number, position = _varint(data, position)
            yield tag >> 3, number
            continue
        if wire_type == 2:
            size, position = _varint(data, position)
        elif wire_type in (1, 5):
            size = 8 if wire_type == 1 else 4
        else:
            raise ValueError("unknown wire type")
        if position + size > len(data):
            raise ValueError("truncated")
        yield tag >> 3, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise ValueError("overlong integer")


def _bytes(value: _Value) -> bytes:
    if isinstance(value, int):
        raise ValueError("an integer in place of a message")
    return value
