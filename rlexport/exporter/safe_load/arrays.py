"""Arrays from stored bytes: only plain numbers, with every size checked."""

import base64
import math
import re
import zlib
from typing import Any

import numpy as np

from rlexport.exporter.safe_load.limits import MAX_INFLATED_BYTES, PastLimit
from rlexport.exporter.safe_load.stubs import Stub, kind_of
from rlexport.formats.spaces import Array

_NUMERIC = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_NPY_HEADER = re.compile(
    rb"\{'descr': '(.{2,4})', 'fortran_order': (True|False), 'shape': \(([\d, L]{0,200})\),? ?\}"
)


def numeric_dtype(stored: object) -> np.dtype[Any] | None:
    """Return the dtype for a code such as "<f4" or for a pickled dtype, or None if it is not a plain number's."""
    if isinstance(stored, Stub) and stored.name == "numpy.dtype" and stored.args:
        order, code = stored.state[1] if isinstance(stored.state, tuple) else "=", stored.args[0]
        stored = order + code if isinstance(order, str) and isinstance(code, str) and len(code) < 4 else None
    return np.dtype(stored) if isinstance(stored, str) and _NUMERIC.fullmatch(stored) else None


def as_shape(stored: object) -> tuple[int, ...]:
    if not isinstance(stored, tuple | list) or len(stored) > 32:
        raise ValueError(f"a shape is stored as {kind_of(stored)}")
    if not all(isinstance(size, int | np.integer) and 0 <= size < 2**62 for size in stored):
        raise ValueError("a shape holds something other than sizes")
    return tuple(map(int, stored))


def as_buffer(stored: object) -> bytes | memoryview:
    if isinstance(stored, str):  # Python 2 wrote bytes as text.
        return stored.encode("latin-1")
    if not isinstance(stored, bytes | memoryview):
        raise ValueError(f"bytes were expected, and {kind_of(stored)} is stored")
    return stored


def view(data: object, dtype: np.dtype[Any], shape: object, *, fortran: bool = False) -> Array:
    """Return a read-only array on the same memory as `data`."""
    buffer, sizes = as_buffer(data), as_shape(shape)
    if math.prod(sizes) * dtype.itemsize != len(buffer):
        raise ValueError(f"an array of shape {sizes} and type {dtype} is stored in {len(buffer)} bytes")
    array = np.frombuffer(buffer, dtype).reshape(sizes, order="F" if fortran else "C")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def as_array(stored: object) -> Array:
    """Decode numbers that are stored as an array, as a scalar, or as RLlib's base64 of a zipped .npy."""
    if isinstance(stored, str):
        return _from_npy(_inflate(base64.b64decode(stored)))
    if isinstance(stored, np.ndarray | np.generic | float) or (
        isinstance(stored, int) and abs(stored) < 2**63
    ):
        return np.asarray(stored)
    if isinstance(stored, list | tuple) and all(isinstance(item, int | float | np.number) for item in stored):
        array = np.array(stored)
        if array.dtype.kind in "biuf":
            return array
    raise ValueError(f"an array of numbers was expected, and {kind_of(stored)} is stored")


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        inflated = inflater.decompress(data, MAX_INFLATED_BYTES)
    except zlib.error as error:
        raise ValueError(f"a compressed array is damaged: {error}") from error
    if len(inflated) == MAX_INFLATED_BYTES:
        raise PastLimit(f"a compressed array expands to more than {MAX_INFLATED_BYTES:,} bytes")
    if not inflater.eof:
        raise ValueError("a compressed array is cut short")
    return inflated


def _from_npy(data: bytes) -> Array:
    start = 10 if data[6:7] == b"\x01" else 12
    header = _NPY_HEADER.match(data, start) if data.startswith(b"\x93NUMPY") else None
    dtype = numeric_dtype(header[1].decode("latin-1")) if header else None
    if header is None or dtype is None:
        raise ValueError("a compressed array is not a .npy of plain numbers")
    end = start + int.from_bytes(data[8:start], "little")
    shape = [int(size) for size in re.findall(rb"\d+", header[3])]
    return view(memoryview(data)[end:], dtype, shape, fortran=header[2] == b"True")
