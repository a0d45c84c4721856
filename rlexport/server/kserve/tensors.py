"""The protocol's named tensors: as bytes on the wire, and as a policy's inputs, outputs and state."""

import math
import zlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.responses import Response

from rlexport.errors import Error, brief, listing
from rlexport.formats.bounded import MAX_BINARY_BYTES, PIECE_BYTES, decode_bounded_json
from rlexport.formats.codecs import check_nesting, encode_json
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, leaves, nest, tensor_dtype
from rlexport.formats.spec import Tensor
from rlexport.runtime.runner import Runner, States, StepResult
from rlexport.server.inference.request import Name

HEADER_LENGTH = "inference-header-content-length"
_DTYPES = {
    "BOOL": "bool",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}
DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}


# Unknown parameters pass, because gateways add their own.
class Parameters(msgspec.Struct):
    explore: bool = False
    seed: int | None = None
    binary_data_output: bool = False


class _TensorParameters(msgspec.Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""


class _Named(msgspec.Struct, kw_only=True):
    name: Name
    parameters: _TensorParameters | None = None

    def __post_init__(self) -> None:
        if self.parameters and (self.parameters.classification or self.parameters.shared_memory_region):
            raise ValueError("The classification and shared memory extensions are not offered")


class _Input(_Named):
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=1)]], msgspec.Meta(min_length=1, max_length=32)]
    datatype: Name
    data: Any = None  # A list, or an array where it is long.


_FEW_TENSORS = msgspec.Meta(max_length=4096)


class InferRequest(msgspec.Struct):
    inputs: Annotated[list[_Input], _FEW_TENSORS]
    outputs: Annotated[list[_Named], _FEW_TENSORS] | None = None
    parameters: Parameters | None = None
    id: Name | None = None

    def __post_init__(self) -> None:
        (self.id or "").encode()  # Half a surrogate pair could not be sent back.


def is_light_request(body: bytes, header_length: str | None) -> bool:
    """Return whether a body is short, or has its bulk in binary tensors."""
    text_bytes = len(body) if header_length is None else _read_length(header_length, len(body))
    return text_bytes <= PIECE_BYTES and len(body) <= MAX_BINARY_BYTES


def decode_request(body: bytes, header_length: str | None) -> tuple[InferRequest, dict[str, Array]]:
    offset = len(body) if header_length is None else _read_length(header_length, len(body))
    try:
        request = msgspec.convert(decode_bounded_json(body[:offset]), InferRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Error("bad-argument", f"This is no inference request: {brief(str(error), 200)}.") from None
    tensors = {}
    for item in request.inputs:
        if item.name in tensors:
            raise _bad_input(item, "is there twice")
        if item.datatype not in _DTYPES:
            raise _bad_input(
                item, f"has the datatype {brief(item.datatype)}, not one of {', '.join(_DTYPES)}"
            )
        size = item.parameters.binary_data_size if item.parameters else None
        tensors[item.name] = _from_json(item) if size is None else _from_bytes(item, body, offset, size)
        offset += size or 0
    if offset != len(body):
        raise Error("bad-request", f"The body's last {len(body) - offset} bytes belong to no input.")
    return request, tensors


def encode_reply(request: InferRequest, model: str, version: str, tensors: dict[str, Array]) -> Response:
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    asked = {item.name: item.parameters and item.parameters.binary_data for item in request.outputs or ()}
    outputs, blobs = [], []
    for name, array in tensors.items():
        output = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if by_default if asked.get(name) is None else asked[name]:
            blobs.append(array.tobytes())
            outputs.append({**output, "parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append({**output, "data": array.ravel()})
    reply = {"model_name": model, "model_version": version, "outputs": outputs}
    header = encode_json(reply if request.id is None else {**reply, "id": request.id})
    if not blobs:
        return Response(header, media_type="application/json")
    return Response(
        b"".join([header, *blobs]), 200, {HEADER_LENGTH: str(len(header))}, "application/octet-stream"
    )


def _read_length(text: str, limit: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= limit):
        raise Error(
            "bad-request",
            f"Inference-Header-Content-Length must be the JSON's length, from 1 to {limit}, not {brief(text)}.",
        )
    return int(text)


def _from_json(item: _Input) -> Array:
    """Return an input's data as an array.

    It is not cast, which would round a fraction or wrap a large number in silence.
    """
    check_nesting(item.data)
    try:
        array = np.asarray(item.data)
    except ValueError:
        raise _bad_input(item, "has rows of different lengths") from None
    if array.dtype.kind not in "fiub" or not array.ndim:
        raise _bad_input(item, "needs `data` that holds only numbers, or the parameter `binary_data_size`")
    if array.size != math.prod(item.shape) or array.shape not in ((array.size,), tuple(item.shape)):
        raise _bad_input(item, f"has data of the shape {list(array.shape)}, not {brief(item.shape)} or flat")
    return array.reshape(item.shape)


def _from_bytes(item: _Input, body: bytes, offset: int, size: int) -> Array:
    dtype, count = np.dtype(_DTYPES[item.datatype]), math.prod(item.shape)
    if size != count * dtype.itemsize:
        raise _bad_input(item, f"has {size} bytes, which is not {brief(item.shape)} of {item.datatype}")
    has_data = isinstance(item.data, np.ndarray) or item.data
    if has_data or offset + size > len(body):
        raise _bad_input(item, f"must have its {size} bytes after the JSON, and no `data`")
    return np.frombuffer(body, dtype, count, offset).reshape(item.shape).copy()  # The copy is aligned.


def _bad_input(item: _Input, problem: str) -> Error:
    return Error("bad-argument", f"The input {brief(item.name)} {problem}.")


# Bare tensors would pass for any version's. So each row of `state` says whose they are: the artifact's id in
# two halves (which JavaScript's numbers can hold) and a hash of the policy's id, then the steps so far.
STATE = Tensor("state", "int64", (4,))
_REWARD = Tensor("reward", "float32", ())


def inputs_of(runner: Runner) -> list[Tensor]:
    inputs = [
        Tensor(tensor_name("observation", path), tensor_dtype(leaf), leaf.shape)  # type: ignore[arg-type]
        for path, leaf in leaves(runner.spec.observation_space)
    ]
    if runner.stateful:
        inputs += [STATE, *runner.spec.state]
    return [*inputs, _REWARD] if runner.uses_reward else inputs


def outputs_of(runner: Runner) -> list[Tensor]:
    graphs = runner.spec.graphs
    outputs = {tensor.name: tensor for graph in graphs.values() for tensor in graph.outputs}
    if runner.stateful:
        outputs["next_state"] = Tensor("next_state", STATE.dtype, STATE.shape)
    return list(outputs.values())


def row_artifacts(tensors: Mapping[str, Array], count: int) -> list[str | None]:
    """Return the id of the artifact that each row's episode began on. It is None for one that begins now."""
    if STATE.name not in tensors:
        return [None] * count
    artifacts = []
    for row, (high, low, policy, step) in enumerate(_checked(tensors, STATE).tolist()):
        if any((high, low, policy, step)) and not (
            0 <= high < 2**32 and 0 <= low < 2**32 and 0 < step < 2**53
        ):
            raise Error("bad-state", f"Row {row} of `state` is neither zeros nor a row of `next_state`.")
        artifacts.append(f"{high:08x}{low:08x}" if step else None)
    return artifacts


def read_step(runner: Runner, tensors: Mapping[str, Array]) -> tuple[Any, States | None, Array | None]:
    """Return the observations, states and rewards of rows that all begin an episode, or all go on with one."""
    expected = {tensor.name: tensor for tensor in inputs_of(runner)}
    if unknown := [name for name in tensors if name not in expected]:
        raise Error("bad-argument", f"There is no input {listing(unknown)}, only {listing(expected, 20)}.")
    columns = (
        _shaped(tensors, tensor) for name, tensor in expected.items() if name.startswith("observation")
    )
    observations = nest(runner.spec.observation_space, columns)
    if not runner.stateful or not (state := _checked(tensors, STATE)).any():
        return observations, None, None
    if (state[:, :-1] != _owner(runner)).any():
        raise Error("bad-state", f"The state is from another policy than {brief(runner.bundle.policy_id)}.")
    states = States(state[:, -1].tolist(), [_checked(tensors, tensor) for tensor in runner.spec.state])
    return observations, states, _checked(tensors, _REWARD) if runner.uses_reward else None


def name_outputs(runner: Runner, result: StepResult, tensors: Mapping[str, Array]) -> dict[str, Array]:
    names = [tensor.name for tensor in runner.spec.graphs["act"].outputs]
    named = dict(zip(names, [*result.action_leaves, result.dist_inputs, *result.state], strict=True))
    if runner.stateful:
        steps = _checked(tensors, STATE)[:, -1].tolist()
        named["next_state"] = np.array([[*_owner(runner), step + 1] for step in steps], STATE.dtype)
    optional = {"logp": result.logp, "value": result.value}
    return named | {name: array for name, array in optional.items() if array is not None}


def _owner(runner: Runner) -> list[int]:
    return [*divmod(int(runner.bundle.spec.id, 16), 2**32), zlib.crc32(runner.bundle.policy_id.encode())]


def _shaped(tensors: Mapping[str, Array], tensor: Tensor) -> Array:
    if tensor.name not in tensors:
        advice = " Send zeros in `state` to start an episode, and then each `next_NAME` output as `NAME`."
        raise _error(tensor, "is missing", advice if tensor.name.startswith("state") else "")
    array = tensors[tensor.name]
    # Triton's clients are used to a last axis of 1 on a scalar.
    if array.shape[1:] not in (tensor.shape, tensor.shape or (1,)):
        raise _error(tensor, f"has the shape {list(array.shape)}, not {[-1, *tensor.shape]}")
    return array.reshape(-1, *tensor.shape)


def _checked(tensors: Mapping[str, Array], tensor: Tensor) -> Array:
    given = _shaped(tensors, tensor)
    with np.errstate(all="ignore"):
        array = given.astype(tensor.dtype)
    if not (np.isfinite(array) if array.dtype.kind == "f" else array == given).all():
        raise _error(tensor, f"holds NaN, infinity or a number that {tensor.dtype} can't hold")
    return array


def _error(tensor: Tensor, problem: str, advice: str = "") -> Error:
    message = f"The input {brief(tensor.name)} {problem}.{advice}"
    if tensor.name.startswith("observation"):
        return Error("bad-observation", message)
    return Error("bad-state" if tensor.name.startswith("state") else "bad-argument", message)
