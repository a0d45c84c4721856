"""Read RLlib's msgpack files, whose arrays are msgpack-numpy's maps."""

from typing import Any

from rlexport.exporter.reading.arrays import numeric_dtype, view
from rlexport.exporter.reading.limits import PastLimit
from rlexport.exporter.reading.machine import as_key
from rlexport.exporter.reading.records import Record


def load_msgpack(data: bytes) -> Any:
    import msgpack
    from msgpack._cmsgpack import unpackb  # RLlib lets msgpack-numpy replace `msgpack.unpackb`.

    try:
        return unpackb(
            data,
            object_pairs_hook=_map,
            ext_hook=lambda code, _: Record(f"msgpack extension {code}"),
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
        return Record("numpy.ndarray")
    if stored[b"nd"] is True:
        return view(stored[b"data"], dtype, stored[b"shape"])
    return view(stored[b"data"], dtype, ())[()]
