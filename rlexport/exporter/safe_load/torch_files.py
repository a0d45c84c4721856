"""Torch tensors as arrays: those inside a pickle, and the files that `torch.save` writes."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlexport.exporter.safe_load.arrays import as_buffer, as_shape, view
from rlexport.exporter.safe_load.constructors import CONSTRUCTORS, FINISHERS
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.exporter.safe_load.unpickler import Constructor, Unpickler
from rlexport.formats.spaces import Array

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
