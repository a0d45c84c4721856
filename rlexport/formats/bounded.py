"""Decoding a stranger's JSON or msgpack at a bounded cost.

As Python's objects, 8 MiB of `[0],` take 170 MB, and a library that builds them holds the interpreter's lock until
it is done. Here an array of numbers goes into NumPy piece by piece, and all other values are counted as they are met.
No single call is long, so other threads go on meanwhile.
"""

import json
import math
import operator
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, islice
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import msgpack
import msgspec
import numpy as np
from msgpack._cmsgpack import Unpacker, unpackb  # See codecs.py.

from rlexport.errors import Error
from rlexport.formats.codecs import (
    check_nesting,
    checked_msgpack,
    decode_json,
    decode_msgpack,
    json_errors,
    map_to_array,
)
from rlexport.formats.spaces import Array

# An array of numbers counts as one value. A body past 8 MiB may have one value for each 32 bytes.
MAX_VALUES = 2**18
# The bytes that one call of a library gets. It then takes about a millisecond, whatever they are.
PIECE_BYTES = 2**14
MAX_BINARY_BYTES = 2**20  # Checking a binary array of this size takes about as long.
_FEW_NUMBERS = 32  # Up to this many stay a list, as a shape or another field must.
_MAX_AXES = 32
_TURN_SECONDS = 0.002


def decode_bounded_json(data: bytes | str) -> Any:
    if len(data) <= PIECE_BYTES:
        return decode_json(data)
    with json_errors(data):
        return json.loads(data, cls=_JsonDecoder, budget=_Budget(len(data)))


def decode_bounded_msgpack(data: bytes) -> Any:
    if is_light(data, binary=True):
        return decode_msgpack(data)
    with checked_msgpack(data):
        return _MsgpackReader(data, _Budget(len(data))).read()


def is_light(data: bytes | str, binary: bool) -> bool:
    """Return whether a body is short, or has its bulk in a few of msgpack's binary arrays."""
    if len(data) <= PIECE_BYTES:
        return True
    if not binary or len(data) > MAX_BINARY_BYTES:
        return False
    containers = iter(range(64))
    limits = {"max_array_len": 32, "max_map_len": 32, "max_str_len": PIECE_BYTES, "max_ext_len": 0}
    try:
        unpackb(data, list_hook=lambda _: next(containers), object_hook=lambda _: next(containers), **limits)
    except (StopIteration, ValueError, OverflowError, msgpack.UnpackException):
        return False
    return True


class _Budget:
    def __init__(self, size: int) -> None:
        self._limit = self._left = max(MAX_VALUES, size // 32)
        self.rereads = 8 * size  # Bytes that may go to tries at reading something as one array.
        self._turn_ends = time.perf_counter() + _TURN_SECONDS

    def spend(self, values: int = 1) -> None:
        # Short NumPy calls drop the interpreter's lock and take it straight back, which starves a thread that waits.
        if time.perf_counter() > self._turn_ends:
            time.sleep(_TURN_SECONDS / 20)
            self._turn_ends = time.perf_counter() + _TURN_SECONDS
        self._left -= values
        if self._left < 0:
            raise Error(
                "too-large",
                f"The body is past the limit of {self._limit} values, where a regular array of numbers counts as "
                "one. Check that its rows have one length and only numbers, or send a smaller batch.",
            )


def _narrowed(array: Array) -> Array:
    """Return pixels as bytes, which take an eighth of the memory."""
    is_bytes = array.dtype.kind == "i" and array.size and array.min() >= 0 and array.max() < 256
    return array.astype(np.uint8) if is_bytes else array


def _list_if_few(array: Array, budget: _Budget) -> Any:
    if array.size > _FEW_NUMBERS:
        return array
    budget.spend(sum(accumulate(array.shape[:-1], operator.mul)))  # The lists inside it.
    return array.tolist()


# JSON

_Scan = Callable[[str, int], tuple[Any, int]]
_SHORT_LIST = re.compile(r'\[[^][{}",]{0,64}+(?:,[^][{}",]{0,64}+){0,%d}+\]' % (_FEW_NUMBERS - 1))  # noqa: UP031
_SPACE = b" \t\r\n"
_IN_NUMBERS = b"0123456789+-.eEtrufals"
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[]")] = 1, -1


class _JsonDecoder(json.JSONDecoder):
    """The standard library's decoder, in its Python form, which lets arrays be read in another way."""

    def __init__(self, budget: _Budget) -> None:
        super().__init__()
        self._budget = budget
        self._scan_quickly: _Scan = self.scan_once  # type: ignore[has-type]
        self.parse_array, self.parse_object = self._array, self._object
        self.scan_once = self._scan_slowly = py_make_scanner(self)

    def _scan(self, text: str, at: int) -> tuple[Any, int]:
        self._budget.spend()
        is_container = text.startswith(("[", "{"), at) and not _SHORT_LIST.match(text, at)
        return (self._scan_slowly if is_container else self._scan_quickly)(text, at)

    def _object(self, place: tuple[str, int], strict: bool, _: _Scan, *rest: Any) -> Any:
        return JSONObject(place, strict, self._scan, *rest)

    def _array(self, place: tuple[str, int], _: _Scan) -> Any:
        text, start = place[0], place[1] - 1
        end = self._end_of_numbers(text, start)
        array = _regular_array(text[start:end].encode()) if end else None
        if array is None:
            return JSONArray(place, self._scan)
        return _list_if_few(array, self._budget), end

    def _end_of_numbers(self, text: str, start: int) -> int | None:
        """Return where the array at `start` ends, or None if it holds anything but numbers and arrays."""
        depth, size = 0, 256
        while self._budget.rereads > 0 and (piece := text[start : start + size].encode("ascii", "replace")):
            self._budget.rereads -= size
            depths = depth + np.cumsum(_DEPTH_CHANGES[np.frombuffer(piece, np.uint8)])
            ends = np.flatnonzero(depths == 0)
            length = int(ends[0]) + 1 if len(ends) else len(piece)
            if piece[:length].translate(None, b"[]," + _IN_NUMBERS + _SPACE):
                return None
            if len(ends):
                self._budget.rereads += size - length
                return start + length
            depth, start, size = depths[-1], start + size, min(4 * size, 4 * PIECE_BYTES)
        return None


def _regular_array(data: bytes) -> Array | None:
    """Return a JSON array of numbers and arrays as NumPy's. Return None if it is ragged, or not valid."""
    shape = _shape_of(data.translate(None, _IN_NUMBERS + _SPACE))
    if shape is None:
        return None
    parts, start = [], 0
    try:
        _JSON_SYNTAX.decode(data)
        while start < len(data):
            end = data.find(b",", start + PIECE_BYTES) % (len(data) + 1)
            numbers = _JSON_NUMBERS.decode(b"[%b]" % data[start:end].translate(None, b"[]"))
            parts.append(_narrowed(np.array(numbers)))
            start = end + 1
    except (msgspec.DecodeError, ValueError):
        return None
    array = np.concatenate(parts)
    return array.reshape(shape) if array.size == math.prod(shape) and array.dtype.kind != "O" else None


def _shape_of(outline: bytes) -> list[int] | None:
    """Return the shape of an array of which only the brackets and commas are left, or None if it is ragged."""
    axes = len(outline) - len(outline.lstrip(b"["))
    if axes > _MAX_AXES:
        return None
    shape: list[int] = []
    expected = b""
    for level in range(1, axes + 1):  # From the first innermost array outwards.
        length = outline.find(b"]" * level) + level - (axes - level)
        shape.append(max(1, (length - 1) // (len(expected) + 1)))
        expected = b"[%b%b]" % ((expected + b",") * (shape[-1] - 1), expected)
    return shape[::-1] if expected == outline else None


_JSON_SYNTAX = msgspec.json.Decoder(msgspec.Raw)
_JSON_NUMBERS = msgspec.json.Decoder(list[int | float | bool])


# msgpack


_ARRAY_MARKS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_MARKS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])


class _MsgpackReader:
    """Reads a body whose syntax has been checked."""

    def __init__(self, data: bytes, budget: _Budget) -> None:
        self._data, self._budget = memoryview(data), budget
        self._unpacker = Unpacker(max_buffer_size=len(data))
        self._unpacker.feed(data)

    def read(self) -> Any:
        self._budget.spend()
        unpacker, start = self._unpacker, self._unpacker.tell()
        if self._data[start] in _MAP_MARKS:
            return map_to_array({self._key(): self.read() for _ in range(unpacker.read_map_header())})
        if self._data[start] not in _ARRAY_MARKS:
            return unpacker.unpack()
        array, end = self._regular_array(start)
        if array is None:
            return [self.read() for _ in range(unpacker.read_array_header())]
        unpacker.read_bytes(end - start)
        return _list_if_few(array, self._budget)

    def _key(self) -> str | bytes:
        key = self.read()
        if not isinstance(key, str | bytes):
            raise ValueError(f"{type(key).__name__} is not allowed for map key")
        return key

    def _regular_array(self, at: int) -> tuple[Array | None, int]:
        """Return the array at this place and its end, if it is a regular one of numbers."""
        if self._data[at] not in _ARRAY_MARKS or self._budget.rereads <= 0:
            return None, at
        header = self._piece(at, 5)
        left, at = header.read_array_header(), at + header.tell()
        blocks: list[Array] = []
        while left:
            members, end = self._whole_members(at, left)
            if members:
                block = _as_numbers(members)
            else:
                block, end = self._regular_array(at)
                block = block if block is None else block[None]
            if block is None or (blocks and block.shape[1:] != blocks[0].shape[1:]):
                return None, at
            blocks.append(block)
            left, at = left - len(block), end
        return np.concatenate(blocks) if blocks else None, at

    def _whole_members(self, start: int, most: int) -> tuple[list[Any], int]:
        """Return as many of an array's next members as one piece holds, and where they end."""
        piece, members, size = self._piece(start, PIECE_BYTES), [], 0
        with suppress(ValueError):  # A member that claims more than a piece.
            for member in islice(piece, most):
                members.append(member)
                size = piece.tell()
        self._budget.rereads -= size if len(members) == most else PIECE_BYTES
        return members, start + size

    def _piece(self, start: int, size: int) -> Any:
        piece = Unpacker(max_buffer_size=PIECE_BYTES)
        piece.feed(self._data[start : start + size])
        return piece


def _as_numbers(members: list[Any]) -> Array | None:
    try:
        check_nesting(members)
        array = np.array(members)
    except (Error, ValueError):
        return None
    return _narrowed(array) if array.dtype.kind in "fiub" and array.size else None
