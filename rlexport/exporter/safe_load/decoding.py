"""Decoding a pickle, a msgpack map or a file of `torch.save`. No name in it is imported or called."""

from collections import Counter
from typing import Any

from rlexport.exporter.safe_load.arrays import as_buffer, numeric_dtype, view
from rlexport.exporter.safe_load.constructors import FINISHERS
from rlexport.exporter.safe_load.limits import PastLimit
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.exporter.safe_load.torch_files import LEGACY_MAGIC, WITH_TENSORS, load_legacy, load_zip
from rlexport.exporter.safe_load.unpickler import Unpickler, as_key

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
