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
# Layout 2 goes on with the two further fields of a State, and a hash of the ids of a multi-agent episode's agents.
# It is written only where one of them is set.
_MORE = struct.Struct("<QdI")
_PLAIN, _LONG = 1, 2


class State(NamedTuple):
    step: int
    arrays: list[Array]
    episode: int = 0  # A server that records gives each episode a random number.
    pending_reward: float = 0.0  # What an agent has earned while it waits for its turn.


class StateCodec:
    def __init__(self, spec: Spec, policy_id: str) -> None:
        self._artifact = bytes.fromhex(spec.id)
        self._policy_id = policy_id
        self._policy = _hash(policy_id)
        self._tensors = [(np.dtype(item.dtype), item.shape) for item in spec.policies[policy_id].state]
        self._size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self._tensors)

    def encode(self, state: State, agents_hash: int = 0) -> str:
        if state.episode or state.pending_reward or agents_hash:
            header = _HEADER.pack(_LONG, self._artifact, self._policy, state.step)
            header += _MORE.pack(state.episode, state.pending_reward, agents_hash)
        else:
            header = _HEADER.pack(_PLAIN, self._artifact, self._policy, state.step)
        body = b"".join([header, *[array.tobytes() for array in state.arrays]])
        return base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "little")).decode()

    def decode(self, text: object, *, of_agent: bool = False) -> State:
        body = _checked_body(text)
        layout, artifact, policy, step = _HEADER.unpack_from(body)
        if artifact != self._artifact:
            raise Error(
                "bad-state",
                f"The state is from artifact {artifact.hex()}, and this is {self._artifact.hex()}. "
                "Go on with that artifact, or start a new episode.",
            )
        if policy != self._policy:
            raise Error("bad-state", f"The state is from another policy than {brief(self._policy_id)}.")
        arrays, offset = [], _HEADER.size + (_MORE.size if layout == _LONG else 0)
        if len(body) != offset + self._size or step >= 2**63:
            raise _damaged()
        episode, pending_reward, _ = _more(body)
        if not math.isfinite(pending_reward):
            raise _damaged()
        if pending_reward and not of_agent:
            raise Error(
                "bad-state", "The state is of an agent that waits for its turn. Use it in a multi-agent step."
            )
        for dtype, shape in self._tensors:
            arrays.append(np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        return State(step, arrays, episode, pending_reward)


def artifact_of(text: object) -> str:
    """Return the id of the artifact that began this episode."""
    return bytes(_HEADER.unpack_from(_checked_body(text))[1]).hex()


def policy_of(text: object, spec: Spec) -> str:
    """Return the id of the policy that began this episode. For another artifact's, any: its codec says so."""
    wanted = _HEADER.unpack_from(_checked_body(text))[2]
    return next((name for name in spec.policies if _hash(name) == wanted), next(iter(spec.policies)))


def agents_hash_of(text: object) -> int:
    return _more(_checked_body(text))[2]


def _more(body: bytes) -> tuple[int, float, int]:
    return _MORE.unpack_from(body, _HEADER.size) if body[0] == _LONG else (0, 0.0, 0)


def _hash(policy_id: str) -> int:
    return zlib.crc32(policy_id.encode())


def _checked_body(text: object) -> bytes:
    if not isinstance(text, str):
        raise Error("bad-state", f"A state is the text that the previous step returned, not {brief(text)}.")
    try:
        data = base64.urlsafe_b64decode(text)
    except ValueError as error:
        raise _damaged() from error
    body = data[:-4]
    if (
        len(body) < _HEADER.size
        or body[0] not in (_PLAIN, _LONG)
        or zlib.crc32(body).to_bytes(4, "little") != data[-4:]
    ):
        raise _damaged()
    return body


def _damaged() -> Error:
    return Error("bad-state", "The state is damaged. Pass it on exactly as the previous step returned it.")
