"""JSON and msgpack as they go over the wire."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgpack
import msgspec
import numpy as np

# RLlib lets msgpack-numpy replace `msgpack.unpackb` with a function that unpickles arrays of objects.
from msgpack._cmsgpack import unpackb

from rlexport.errors import Error, brief

MAX_DEPTH = 64
# An array is encoded this many numbers at a time, so that other threads get turns between the calls.
_PIECE_NUMBERS = 2**13
_MAX_EMPTY_ROWS = 2**16
_NUMBER_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")


def encode_json(value: Any) -> bytes:
    """Encode strict JSON. Numbers that it has no form for become "inf", "-inf" and "nan"."""
    data = _JSON_ENCODER.encode(value)
    # msgspec writes those numbers as null, so most values need no second look.
    return _JSON_ENCODER.encode(_spelled_out(value)) if b"null" in data else data


def encode_json_lines(values: Iterable[Any]) -> bytes:
    """Encode each value as a line. Numbers that JSON has no form for become null."""
    return _JSON_ENCODER.encode_lines(values)


def decode_json(data: bytes | str) -> Any:
    with json_errors(data):
        try:
            return _JSON_DECODER.decode(data)
        except (msgspec.DecodeError, ValueError):
            # Slower, but it takes a byte-order mark, UTF-16 and NaN, and says on which line a fault is.
            return json.loads(data)


@contextmanager
def json_errors(data: bytes | str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Error("bad-request", f"Expected JSON, but found {brief(data, 40)}: {error}.") from None


def encode_msgpack(value: Any, *, plain: bool = False) -> bytes:
    """Encode msgpack.

    Arrays become msgpack-numpy's maps, or with `plain`, lists.
    """
    return (_PLAIN_MSGPACK_ENCODER if plain else _MSGPACK_ENCODER).encode(value)


def decode_msgpack(data: bytes) -> Any:
    with checked_msgpack(data):
        return unpackb(data, object_hook=map_to_array)


@contextmanager
def checked_msgpack(data: bytes) -> Iterator[None]:
    """Check the syntax first, because msgpack allocates whatever length a truncated list claims."""
    try:
        _MSGPACK_CHECKER.decode(data)
        yield
    except (RecursionError, msgpack.StackError):
        raise _too_deep() from None
    except (msgspec.DecodeError, ValueError, OverflowError) as error:
        raise Error("bad-request", f"Expected msgpack, but found {brief(data, 40)}: {error}.") from None


def check_nesting(value: Any) -> None:
    """Refuse what NumPy must not see: it would make every number in a list as wide as its longest text."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        kinds = set(map(type, level))
        if not kinds.isdisjoint((str, bytes, msgpack.ExtType)):
            text = next(item for item in level if isinstance(item, str | bytes | tuple))
            raise Error("bad-observation", f"Expected only numbers, but found the text {brief(text)}.")
        if kinds.isdisjoint((list, dict)):
            return
        if kinds != {list}:
            level = [
                item.values() if type(item) is dict else item for item in level if type(item) in (list, dict)
            ]
        level = list(chain.from_iterable(level))
    raise _too_deep()


def _too_deep() -> Error:
    return Error("too-large", f"The body is nested deeper than the limit of {MAX_DEPTH} levels.")


def _spelled_out(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.size <= _PIECE_NUMBERS:
        return _spelled_out(value.tolist())
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return [_spelled_out(row) for row in value]
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _array_to_list(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{type(value).__name__} can't be sent")
    if isinstance(value, np.ndarray) and value.ndim > 1 and value.size > _PIECE_NUMBERS:
        return list(value)
    return value.tolist()


def _array_to_json(value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.size > _PIECE_NUMBERS):
        return _array_to_list(value)
    pieces = (value[at : at + _PIECE_NUMBERS] for at in range(0, value.size, _PIECE_NUMBERS))
    return msgspec.Raw(b"[%b]" % b",".join(encode_json(piece)[1:-1] for piece in pieces))


def _array_to_map(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or not _NUMBER_DTYPE.fullmatch(value.dtype.str):
        return _array_to_list(value)
    return {
        b"nd": True,
        b"type": value.dtype.str,
        b"kind": b"",
        b"shape": value.shape,
        b"data": value.tobytes(),
    }


def map_to_array(fields: dict[Any, Any]) -> Any:
    """Read msgpack-numpy's map. That library would unpickle an array of objects."""
    if b"nd" not in fields:
        return fields
    dtype = fields.get(b"type")
    dtype = dtype.decode("latin-1") if isinstance(dtype, bytes) else dtype
    if not isinstance(dtype, str) or not _NUMBER_DTYPE.fullmatch(dtype):
        raise Error("bad-request", f"An array must hold plain numbers, such as '<f4', not {brief(dtype)}.")
    try:
        array = np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"] if fields[b"nd"] else ())
    except (KeyError, TypeError, ValueError) as error:
        raise Error("bad-request", f"An array's data and shape do not fit: {brief(str(error))}.") from None
    if not array.size and math.prod(filter(None, array.shape)) > _MAX_EMPTY_ROWS:
        raise Error(
            "too-large",
            f"An empty array has the shape {array.shape}, past the limit of {_MAX_EMPTY_ROWS} rows.",
        )
    return array if array.ndim else array.item()


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_array_to_json)
_JSON_DECODER = msgspec.json.Decoder()
_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=_array_to_map)
_PLAIN_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=_array_to_list)
_MSGPACK_CHECKER = msgspec.msgpack.Decoder(msgspec.Raw)
