"""Decoding a pickle, a msgpack map or a file of `torch.save`. No name in it is imported or called."""

import io
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from rlexport.exporter.safe_load.constructors import (
    CONSTRUCTORS,
    FINISHERS,
    as_buffer,
    as_shape,
    numeric_dtype,
    view,
)
from rlexport.exporter.safe_load.limits import PastLimit
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.exporter.safe_load.unpickler import Constructor, Unpickler, as_key
from rlexport.formats.spaces import Array

_ZIP = b"PK\x03\x04"


def is_pickle(data: bytes) -> bool:
    """Return whether the first bytes rule out the formats of `load_other`."""
    is_map = data == b"\x80" or 0x80 < data[0] <= 0x8F or data[0] in (0xDE, 0xDF)
    return not (is_map or data.startswith(_ZIP) or data.startswith(LEGACY_MAGIC, 2))


def load_pickle(data: object, stop_at: str | None = None) -> tuple[Any, Counter[str]]:
    """Return a pickle's value, and how often it would have called each name.

    The value has plain containers, read-only arrays that view `data`, and a Stub for all else. A dict is
    read only up to the key `stop_at`.
    """
    unpickler = Unpickler(memoryview(as_buffer(data)), WITH_TENSORS, FINISHERS)
    return unpickler.run(stop_at), unpickler.calls


def load_other(data: bytes) -> Any:
    """Decode a file of `torch.save`, or a msgpack map whose arrays are msgpack-numpy's."""
    if data.startswith(_ZIP):
        return load_zip(data)
    return load_legacy(memoryview(data)) if data.startswith(LEGACY_MAGIC, 2) else _load_msgpack(data)


def _load_msgpack(data: bytes) -> Any:
    import msgpack
    from msgpack._cmsgpack import unpackb  # RLlib lets msgpack-numpy replace `msgpack.unpackb`.

    try:
        return unpackb(
            data,
            object_pairs_hook=_map,
            ext_hook=lambda code, _: Stub(f"msgpack extension {code}"),
            strict_map_key=False,
        )
    except msgpack.StackError as error:
        raise PastLimit("it nests more than 1,024 deep") from error
    except ValueError as error:
        if "incomplete input" in str(error) or "exceeds max_" in str(error):
            raise EOFError from error
        raise


def _map(pairs: list[tuple[Any, Any]]) -> Any:
    stored = {as_key(tuple(key) if isinstance(key, list) else key): value for key, value in pairs}
    if b"nd" not in stored:
        return stored
    dtype = numeric_dtype(stored.get(b"type"))
    if dtype is None:  # An object array's data is a pickle, which no policy needs.
        return Stub("numpy.ndarray")
    if stored[b"nd"] is True:
        return view(stored[b"data"], dtype, stored[b"shape"])
    return view(stored[b"data"], dtype, ())[()]


LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_BFLOAT16 = "torch.BFloat16Storage"
_DTYPES = {
    "torch.BoolStorage": "?",
    "torch.ByteStorage": "u1",
    "torch.CharStorage": "i1",
    "torch.ShortStorage": "<i2",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    _BFLOAT16: "<u2",
}


def _storage(kind: str, data: bytes | memoryview) -> Array:
    dtype = np.dtype(_DTYPES[kind])
    flat = view(data, dtype, (len(data) // dtype.itemsize,))
    return (flat.astype(np.uint32) << 16).view(np.float32) if kind == _BFLOAT16 else flat


def _kind_and_key(reference: Any) -> tuple[str, str] | None:
    """Return a storage's type and key, or None.

    A storage's reference also names its device, which makes no difference to its bytes.
    """
    match reference:
        case ("storage", Stub(name=name), str(key), *_):
            kind = name.replace("torch.cuda.", "torch.")
            return (kind, key) if kind in _DTYPES else None
    return None


def _tensor(call: Stub) -> Any:
    storage, offset, *layout = call.args[:4]
    if not isinstance(storage, np.ndarray) or storage.ndim != 1:
        return call
    (offset,), shape, strides = as_shape([offset]), as_shape(layout[0]), as_shape(layout[1])
    if math.prod(shape) == 0:
        return np.empty(shape, storage.dtype)
    if offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) >= storage.size:
        raise ValueError(f"a tensor of shape {shape} reaches past the end of its storage")
    if math.prod(shape) > max(storage.size, 2**16):  # A few stored numbers, repeated without end.
        return call
    steps = [step * storage.strides[0] for step in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, steps, writeable=False)


_TENSORS: dict[str, Constructor] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda call: call.args[0],
    "torch._utils._rebuild_parameter_with_state": lambda call: call.args[0],
}


def _run(data: memoryview, read: Callable[[str, str], Array]) -> Any:
    storages: dict[str, Array] = {}

    def resolve(reference: Any) -> Any:
        if (found := _kind_and_key(reference)) is None:
            return Stub("torch storage")
        if found[1] not in storages:
            storages[found[1]] = read(*found)
        return storages[found[1]]

    return Unpickler(data, _INSIDE_TORCH_FILES, FINISHERS, resolve).run()


def load_legacy(data: memoryview) -> Any:
    """Read torch's format from before 1.6.

    It has three pickles of header, the object's, one of storage keys, then each storage's length and bytes.
    """
    kinds: dict[str, str] = {}

    def note(reference: Any) -> None:
        if found := _kind_and_key(reference):
            kinds[found[1]] = found[0]

    unpickler = Unpickler(data, {}, {}, note)
    for _ in range(3):
        unpickler.run()
    start = unpickler.position
    unpickler.run()
    keys, stored = unpickler.run(), {}
    for key in keys:
        if not isinstance(key, str) or key not in kinds:
            return Stub("torch storage")
        stored[key] = unpickler.take(unpickler.number(8) * np.dtype(_DTYPES[kinds[key]]).itemsize)
    return _run(data[start:], lambda kind, key: _storage(kind, stored[key]))


def load_zip(data: bytes) -> Any:
    """Read torch's zip format.

    `torch.save` compresses nothing, so each member is a slice of the file.
    """
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise EOFError from error

    def content(name: str) -> memoryview:
        if name not in members or members[name].compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is a zip archive, but not one that torch.save wrote")
        header = Unpickler(memoryview(data)[members[name].header_offset + 26 :], {}, {})
        header.take(header.number(2) + header.number(2))
        return header.take(members[name].file_size)

    return _run(content("data.pkl"), lambda kind, key: _storage(kind, content(f"data/{key}")))


_INSIDE_TORCH_FILES = CONSTRUCTORS | _TENSORS
WITH_TENSORS: dict[str, Constructor] = _INSIDE_TORCH_FILES | {
    "torch.storage._load_from_bytes": lambda call: load_legacy(memoryview(as_buffer(call.args[0])))
}
