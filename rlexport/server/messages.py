"""The body of an /act request, over HTTP or a WebSocket."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET

from rlexport.formats.codecs import check_nesting, decode_json, decode_msgpack
from rlexport.formats.errors import Error, brief, listing

# A body this small can't harm NumPy, whose checks then name the field at fault.
_HARMLESS_BYTES = 256


class ActRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A misspelt field is refused: ignoring "explor" or "rewrad" would give a wrong action in silence."""

    observation: Any = UNSET
    obs: Any = UNSET
    state: str | msgspec.UnsetType | None = UNSET
    reward: Any = None
    observations: Any = UNSET
    states: list[str | None] | None = None
    rewards: Any = None
    model: str | None = None
    version: str | int | None = None
    policy: str | int | None = None
    explore: bool | None = False
    seed: int | float | None = None
    include: tuple[Literal["dist_inputs", "value", "logp", "state"], ...] | None = ()

    @property
    def label(self) -> str | None:
        return None if self.version is None else str(self.version)


_DECODER = msgspec.json.Decoder(ActRequest)


def read_request(body: bytes | str, binary: bool) -> ActRequest:
    if binary and isinstance(body, bytes):
        request = _convert(decode_msgpack(body))
    else:
        try:
            request = _DECODER.decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError):
            request = _convert(_decode_leniently(body))
    if request.obs is not UNSET:
        if request.observation is not UNSET:
            raise Error("bad-argument", "`obs` is short for `observation`. Send only one of them.")
        request.observation = request.obs
    if len(body) > _HARMLESS_BYTES:
        for value in (request.observation, request.observations, request.reward, request.rewards):
            if isinstance(value, list | dict):
                check_nesting(value)
    if isinstance(request.seed, float) and request.seed.is_integer():  # Some languages have only floats.
        request.seed = int(request.seed)
    return request


def _decode_leniently(body: bytes | str) -> Any:
    if isinstance(body, bytes) and b"\x81" <= body[:1] <= b"\x8f":
        raise Error("bad-request", "The body looks like msgpack. Send `Content-Type: application/msgpack`.")
    return decode_json(body)


def _convert(content: Any) -> ActRequest:
    if not isinstance(content, dict):
        raise Error(
            "bad-argument",
            f'The body must be an object such as {{"observation": ...}}, not a bare {type(content).__name__}.',
        )
    fields = ActRequest.__struct_fields__
    if unknown := [key for key in content if key not in fields]:
        raise Error(
            "bad-argument",
            f"The body has the unknown {listing(unknown)}. Its fields are {', '.join(fields)}.",
        )
    try:
        return msgspec.convert(content, ActRequest)
    except (msgspec.ValidationError, ValueError) as error:
        if "`$.include" in str(error):
            raise Error("bad-argument", "`include` is a list of dist_inputs, value or logp.") from None
        about_state = "`$.state" in str(error)
        problem = brief(str(error).replace("`$.", "`"), 200)[1:-1]
        raise Error("bad-state" if about_state else "bad-argument", f"{problem}.") from None
