"""An episode's state as the opaque text that callers carry."""

import base64
import math
import struct
import zlib
from typing import NamedTuple

import numpy as np

from rlexport.errors import Error, brief
from rlexport.formats.spaces import Array
from rlexport.formats.spec import Spec

# The layout's version, the artifact's id, a hash of the policy's id, and the steps taken so far.
_HEADER = struct.Struct("<B8sIQ")
_VERSION = 1


class State(NamedTuple):
    step: int
    arrays: list[Array]


class StateCodec:
    def __init__(self, spec: Spec, policy_id: str) -> None:
        self._artifact = bytes.fromhex(spec.id)
        self._policy_id = policy_id
        self._policy = zlib.crc32(policy_id.encode())
        self._tensors = [(np.dtype(item.dtype), item.shape) for item in spec.policies[policy_id].state]
        self._size = _HEADER.size + sum(dtype.itemsize * math.prod(shape) for dtype, shape in self._tensors)

    def encode(self, state: State) -> str:
        header = _HEADER.pack(_VERSION, self._artifact, self._policy, state.step)
        body = b"".join([header, *[array.tobytes() for array in state.arrays]])
        return base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "little")).decode()

    def decode(self, text: object) -> State:
        body = _checked_body(text)
        _, artifact, policy, step = _HEADER.unpack_from(body)
        if artifact != self._artifact:
            raise Error(
                "bad-state",
                f"The state is from artifact {artifact.hex()}, and this is {self._artifact.hex()}. "
                "Go on with that artifact, or start a new episode.",
            )
        if policy != self._policy:
            raise Error("bad-state", f"The state is from another policy than {brief(self._policy_id)}.")
        if len(body) != self._size or step >= 2**63:
            raise _damaged()
        arrays, offset = [], _HEADER.size
        for dtype, shape in self._tensors:
            arrays.append(np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        return State(step, arrays)


def artifact_of(text: object) -> str:
    """Return the id of the artifact that began this episode."""
    return bytes(_HEADER.unpack_from(_checked_body(text))[1]).hex()


def _checked_body(text: object) -> bytes:
    if not isinstance(text, str):
        raise Error("bad-state", f"A state is the text that the previous step returned, not {brief(text)}.")
    try:
        data = base64.urlsafe_b64decode(text)
    except ValueError as error:
        raise _damaged() from error
    body = data[:-4]
    if len(body) < _HEADER.size or body[0] != _VERSION or zlib.crc32(body).to_bytes(4, "little") != data[-4:]:
        raise _damaged()
    return body


def _damaged() -> Error:
    return Error("bad-state", "The state is damaged. Pass it on exactly as the previous step returned it.")
