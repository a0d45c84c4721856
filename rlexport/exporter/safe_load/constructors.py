"""The few names in a pickle that become plain data. Every other name stays a stub."""

from typing import Any

from rlexport.exporter.safe_load.arrays import as_buffer, as_shape, numeric_dtype, view
from rlexport.exporter.safe_load.stubs import Stub
from rlexport.exporter.safe_load.unpickler import Constructor, as_key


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
