"""The few names in a pickle that become plain data. Every other name stays a stub."""

import base64
import math
import re
import zlib
from typing import Any

import numpy as np

from rlexport.exporter.safe_load.limits import MAX_INFLATED_BYTES, PastLimit
from rlexport.exporter.safe_load.stubs import Stub, kind_of
from rlexport.exporter.safe_load.unpickler import Constructor, as_key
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


def _dict(call: Stub) -> Any:
    pairs = call.args[0] if call.args and isinstance(call.args[0], list) else []
    return {as_key(key): value for key, value in pairs}


def _set(call: Stub) -> Any:
    members = call.args[0] if call.args else ()
    if not isinstance(members, list | tuple):
        return call
    return (set if call.short_name == "set" else frozenset)(map(as_key, members))


def _bytes(call: Stub) -> Any:
    """Make bytes.

    Protocols 0 to 2 store bytes as a call that encodes Latin-1 text.
    """
    match call.args:
        case ():
            return b""
        case (bytes() | memoryview() as data,) | (str() as data, "latin1" | "latin-1"):
            return as_buffer(data)
    return call


def _object(call: Stub) -> Any:
    """Make the stub of an object.

    Protocols 0 and 1 make objects through copyreg.
    """
    cls, *args = call.args
    if not isinstance(cls, Stub):
        return call
    if call.short_name == "__newobj__":
        return Stub(cls.name, tuple(args), origin=cls)
    content = args[1]
    return Stub(
        cls.name,
        content if isinstance(content, tuple) else (),
        origin=cls,
        entries=content if isinstance(content, dict) else {},
        elements=content if isinstance(content, list) else [],
    )


def _array_from_buffer(call: Stub) -> Any:
    data, stored_dtype, shape, order, *axes = call.args
    if (dtype := numeric_dtype(stored_dtype)) is None:
        return call
    array = view(data, dtype, shape, fortran=isinstance(order, str) and order == "F")
    return array.transpose(as_shape(axes[0])) if axes and axes[0] is not None else array


def _array_from_state(call: Stub) -> Any:
    shape, stored_dtype, fortran, data = call.state[-4:]
    dtype = numeric_dtype(stored_dtype)
    return call if dtype is None else view(data, dtype, shape, fortran=bool(fortran))


def _scalar(call: Stub) -> Any:
    match call.args:
        case (Stub(name="numpy.dtype", args=(str(code), *_)), bytes(data)) if code.startswith("U"):
            return data.decode("utf-32-le", "replace").rstrip("\0")
        case (stored_dtype, data) if (dtype := numeric_dtype(stored_dtype)) is not None:
            return view(data, dtype, ())[()]
    return call


def _class(call: Stub) -> Any:
    """Make the stub of a class that was pickled by value, with its name, its bases and its attributes."""
    match call.args if call.name in ("builtins.type", "abc.ABCMeta") else call.args[1:]:
        case (str(name), tuple(bases), dict(attributes), *_):
            known = tuple(base for base in bases[:64] if isinstance(base, Stub))
            return _qualify(Stub(name[:200], bases=known, by_value=True), attributes)
    return call


def _enum(call: Stub) -> Any:
    match call.args:
        case (_, str(name), _, _, str(module), *_):
            return _qualify(Stub(name[:200], by_value=True), {"__module__": module})
    return call


def _qualify(target: Stub, attributes: dict[Any, Any]) -> Stub:
    target.state = {**target.attributes, **attributes} if len(target.attributes) < 64 else attributes
    module = attributes.get("__module__")
    if isinstance(module, str):
        target.name = f"{module[:200]}.{target.short_name}"
    return target


def _fill_class(call: Stub) -> Any:
    match call.args:
        case (Stub(by_value=True) as cls, dict(attributes) | (dict(attributes), _)):
            return _qualify(cls, attributes)
    return call


def _function(call: Stub) -> Any:
    return Stub("function", call.args, by_value=True)


def _fill_function(call: Stub) -> Any:
    match call.args:
        case (Stub() as function, (_, {"__module__": module, "__name__": str(name)}) as state) | (
            Stub() as function,
            {"module": module, "name": str(name)} as state,
        ):
            function.name = f"{module[:200]}.{name[:200]}" if isinstance(module, str) else name[:200]
            function.state, function.origin, function.by_value = state, None, True
            return function
    return call


_CLOUDPICKLE: dict[str, Constructor] = {
    "_make_skeleton_class": _class,
    "_make_skeleton_enum": _enum,
    "_rehydrate_skeleton_class": _fill_class,
    "_class_setstate": _fill_class,
    "_make_function": _function,
    "_make_skel_func": _function,
    "_fill_function": _fill_function,
    "_function_setstate": _fill_function,
}

CONSTRUCTORS: dict[str, Constructor] = {
    "_codecs.encode": _bytes,
    "abc.ABCMeta": _class,
    "builtins.bytearray": _bytes,
    "builtins.bytes": _bytes,
    "builtins.frozenset": _set,
    "builtins.set": _set,
    "builtins.type": _class,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": _dict,
    "copyreg.__newobj__": _object,
    "copyreg._reconstructor": _object,
    "dill._dill._create_function": _function,
    "dill._dill._create_type": _class,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    **{
        f"{package}.{module}.{name}": constructor
        for package in ("cloudpickle", "ray.cloudpickle")
        for module in ("cloudpickle", "cloudpickle_fast")
        for name, constructor in _CLOUDPICKLE.items()
    },
}
# These become data only once their state is set.
FINISHERS: dict[str, Constructor] = {"numpy.core.multiarray._reconstruct": _array_from_state}
