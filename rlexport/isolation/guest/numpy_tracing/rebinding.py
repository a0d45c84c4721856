"""What traced code sees while it runs: its names rebound, and everything that outlives the call watched.

`np.array([x])`, `math.cos(x)` and `float(x)` ask nothing of the proxy, so those names are replaced, in the module of
each function as it is entered. What a trace must not use is replaced too, by something that stops it.
"""

from __future__ import annotations

import builtins
import dis
import gc
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

import numpy as np

from .arrays import as_traced, call, can_hold, is_traced, map_leaves, on_examples
from .functions import BUILTINS, convert
from .graph import Escape, Graph, escape, is_framework, is_library

RANDOM, SIMULATOR = "draws a random number", "looks at the simulator"
_OUTSIDE = "reads the clock or a file, or calls torch"
_FORBIDDEN_MODULES = {
    **dict.fromkeys(("random", "secrets", "uuid", "numpy.random"), RANDOM),
    **dict.fromkeys(("time", "datetime", "torch", "posix", "nt", "io", "_io"), _OUTSIDE),
}
_NUMBER_TYPES = (
    float, int, np.float32, np.float64, np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16,
    np.uint32,
)  # fmt: skip
_ATOMS = (str, bytes, int, float, np.generic, np.dtype, type(None), logging.Logger)
_MAX_OBJECTS = 200_000
_ABSENT = object()


class Forbidden:
    """Stops the trace at any use, but for the attributes that it is given."""

    def __init__(self, what: str, **attributes: Any) -> None:
        vars(self).update(attributes, _what=what)

    def _stop(self, *_: Any, **__: Any) -> Any:
        escape(vars(self)["_what"])

    __getattr__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __contains__ = _stop
    __iter__ = __next__ = __len__ = __bool__ = __float__ = __index__ = __array__ = __eq__ = _stop
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _stop
    __lt__ = __le__ = __gt__ = __ge__ = __ne__ = __matmul__ = __rmatmul__ = _stop
    __hash__ = object.__hash__


class _Module:
    """NumPy or `math`, with stand-ins for its members."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        return _traced_constant(member) if type(member) is np.ndarray else stand_in(member)


class _Function:
    """One of NumPy's or `math`'s functions."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        arguments, options = map_leaves(_real_type, (arguments, options))
        return call(self._function, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._function, name)
        return _Function(member) if callable(member) else member


class _Joining:
    """`np.r_`."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if any(isinstance(part, (str, slice)) for part in parts):
            return as_traced(np.r_[key])
        dtype = on_examples(np.r_.__getitem__, parts).dtype
        return np.concatenate([np.atleast_1d(as_traced(part, dtype)) for part in parts])


class _NumberType(type):
    """The class of the stand-ins for `float`, `int` and NumPy's scalar types. They work as types and as dtypes."""

    real: type

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return convert(cls.real, *arguments, **options)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, other: Any) -> bool:
        return issubclass(_real_type(other), cls.real)

    def __eq__(cls, other: Any) -> Any:
        return cls.real == _real_type(other)

    def __hash__(cls) -> int:
        return hash(cls.real)


_STAND_INS: dict[type, Any] = {
    kind: _NumberType(kind.__name__, (), {"real": kind, "dtype": np.dtype(kind)}) for kind in _NUMBER_TYPES
}


def _real_type(value: Any) -> Any:
    return value.real if type(value) is _NumberType else value


class _TypeOf(type):
    def __call__(cls, value: Any, *rest: Any) -> Any:
        return type(value, *rest) if rest else stand_in(value.__class__ if is_traced(value) else type(value))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


_TYPE = _TypeOf("type", (), {})


def stand_in(value: Any) -> Any:
    """Return what traced code gets for a module, a function or a type. Anything else is returned as it is."""
    if isinstance(value, type):
        what = _forbidden(value.__module__) if value.__name__ != "Tensor" else None
        return Forbidden(what) if what else _TYPE if value is type else _STAND_INS.get(value, value)
    if value is np.r_:
        return _Joining()
    is_module = isinstance(value, ModuleType)
    if isinstance(getattr(value, "__self__", value) if callable(value) else value, _generators()):
        return Forbidden(RANDOM)
    if not (
        is_module or isinstance(value, (FunctionType, BuiltinFunctionType, np.ufunc)) or _is_numpy(value)
    ):
        return value
    home = value.__name__ if is_module else getattr(value, "__module__", None) or ""
    if home == "torch":  # Code may ask whether it has a tensor. A call that computes stops the trace.
        return value
    what = _forbidden(home)
    if what:
        return Forbidden(what)
    if home.partition(".")[0] in ("numpy", "math") or isinstance(value, np.ufunc):
        return _Module(value) if is_module else _Function(value)
    return BUILTINS.get(value, value)


def _forbidden(module: str) -> str | None:
    return next(
        (what for name, what in _FORBIDDEN_MODULES.items() if f"{module}.".startswith(f"{name}.")), None
    )


def _is_numpy(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("numpy")


def _generators() -> tuple[type, ...]:
    return random.Random, np.random.RandomState, getattr(np.random, "Generator", random.Random)


def _traced_constant(array: Any) -> Any:
    """Return an array that outlives the call as one that the data can index, and that nothing can write to."""
    if type(array) is not np.ndarray or not can_hold(array):
        view = array.view()
        view.flags.writeable = False
        return view
    constant = as_traced(array)
    constant.addresses.flags.writeable = False
    return constant


class Rebinding:
    """Rebinds what some objects can reach, for the duration of a `with` block, and notices what the code changes.

    Args:
        guard: Returns a replacement for an object that belongs to the simulator, and else None.
    """

    def __init__(self, roots: list[Any], guard: Callable[[Any], Any]) -> None:
        self._roots, self._guard = roots, guard
        self._seen: dict[int, tuple[Any, Any]] = {}  # Each object and its replacement, by its id.
        self._watches: list[_Watch] = []
        self._watched: set[tuple[int, Any]] = set()
        self._entered: dict[CodeType, None] = {}
        self._importing: Any = None
        self._modules: list[ModuleType] = []  # The user's, of which the names that the code uses are bound.

    def __enter__(self) -> Rebinding:
        self._profiler, self._random = sys.getprofile(), random_state()
        try:
            for root in self._roots:
                self._seen[id(root)] = root, root
            for root in self._roots:
                self._descend(root)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        for watch in reversed(self._watches):
            watch.restore()

    def run(self, function: Callable[[], Any]) -> Any:
        collects, plain = gc.isenabled(), builtins.__import__
        gc.disable()  # A collection runs other code's callbacks, which would pass for the traced code's.
        builtins.__import__ = partial(self._import, plain)
        sys.setprofile(self._on_event)
        try:
            return function()
        finally:
            sys.setprofile(self._profiler)
            builtins.__import__ = plain
            if collects:
                gc.enable()

    def _import(self, plain: Any, name: str, *arguments: Any, **options: Any) -> Any:
        """Give an `import` inside a traced function what one at the top of its module gets."""
        module, frame = plain(name, *arguments, **options), sys._getframe(1)
        is_traced_code = sys.getprofile() == self._on_event and frame.f_code in self._entered
        if not is_traced_code or dis.opname[frame.f_code.co_code[frame.f_lasti]] != "IMPORT_NAME":
            return module
        return self._replacement(module, name) if self._importing is None else module

    def require_unchanged(self) -> None:
        """Stop the trace if the code has changed anything that outlives it."""
        for watch in self._watches:
            name = watch.changed()
            if name is not None:
                raise Escape(f"{self._line_with(name)} keeps a value in `{name}` from one step to the next")
        if random_state() != self._random:
            raise Escape(f"{self._line_with('')} {RANDOM}")

    def _line_with(self, name: str) -> str:
        """Return the line that stores to a name, or else one that uses it, or else where the code begins."""
        uses = []
        for code in self._entered:
            starts = dict(dis.findlinestarts(code))
            line: int | None = code.co_firstlineno
            rank = is_framework(code.co_filename)
            uses.append((2, rank, code.co_filename, line))
            for item in dis.get_instructions(code):
                line = starts.get(item.offset) or line
                if item.argval == name:
                    uses.append((int(not item.opname.startswith("STORE")), rank, code.co_filename, line))
        return "{2}, line {3},".format(*min(uses, key=lambda use: use[:2])) if uses else "it"

    def _on_event(self, frame: Any, event: str, argument: Any) -> None:
        code = frame.f_code
        if self._importing is not None:  # A module that the code imports keeps its real names.
            self._importing = None if event == "return" and frame is self._importing else self._importing
        elif event == "call" and code.co_filename.startswith("<frozen importlib"):
            self._importing = frame
        elif is_library(code.co_filename):
            return
        elif event == "c_call" and getattr(argument, "__module__", None) in _FORBIDDEN_MODULES:
            escape(_FORBIDDEN_MODULES[argument.__module__])
        elif event == "call" and code not in self._entered:
            self._entered[code] = None
            if code.co_name == "sample" and ".spaces." in frame.f_globals.get("__name__", ""):
                escape(RANDOM)
            self._enter(code, frame.f_globals)

    def _enter(self, code: CodeType, names: dict[str, Any]) -> None:
        instructions = list(dis.get_instructions(code))
        for before, item in zip(instructions[:1] + instructions, instructions):
            if item.opname.endswith("_GLOBAL"):
                self._bind(names, item.argval, getattr(builtins, item.argval, _ABSENT))
            if (item.opname == "IS_OP" or item.argval in ("is", "is not")) and type(before.argval) is bool:
                Graph.current.needs_real_truths = True
        for module in list(self._modules):
            self._bind_used(module, [code])

    def _bind_used(self, module: ModuleType, codes: list[CodeType]) -> None:
        for name in [name for code in codes for name in code.co_names if not name.startswith("__")]:
            self._bind(module, name)

    def _bind(self, holder: Any, key: Any, fallback: Any = _ABSENT) -> None:
        """Replace one entry of a dict, or one attribute of a class or module, and watch it."""
        holder = vars(holder) if isinstance(holder, ModuleType) else holder
        entries = holder if isinstance(holder, dict) else vars(holder)
        if (id(holder), key) not in self._watched:
            self._watched.add((id(holder), key))
            before = entries.get(key, _ABSENT)
            value = fallback if before is _ABSENT else before
            replacement = value if value is _ABSENT else self._replacement(value, key)

            def write(items: list[Any]) -> None:
                if items[0] is not _ABSENT:
                    entries.update({key: items[0]}) if entries is holder else setattr(holder, key, items[0])
                else:
                    entries.pop(key) if entries is holder else delattr(holder, key)

            watch = _Watch(key, lambda: [entries.get(key, _ABSENT)], write)
            watch.replace([before if replacement is value else replacement])
            self._watches.append(watch)

    def _replacement(self, value: Any, name: Any) -> Any:
        if type(value) in (Forbidden, _Module, _Function) or is_traced(value) or isinstance(value, _ATOMS):
            return value
        if id(value) not in self._seen:
            if len(self._seen) > _MAX_OBJECTS:
                escape(f"can reach over {_MAX_OBJECTS:,} objects, which is too many to watch")
            self._seen[id(value)] = value, value
            guarded = self._guard(value)
            self._seen[id(value)] = value, self._made(value, name) if guarded is None else guarded
        return self._seen[id(value)][1]

    def _made(self, value: Any, name: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _traced_constant(value)
        if type(value).__name__ == "_lru_cache_wrapper":  # Its cache must not get traced values.
            return self._replacement(value.__wrapped__, name)
        if isinstance(value, Iterator):
            return Forbidden(f"keeps its place in `{name}` from one step to the next")
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            items = [self._replacement(item, name) for item in value]
            return value if _same(items, value) else tuple.__new__(type(value), items)
        if type(value) is partial:
            function, arguments = self._replacement((value.func, value.args), name)
            return partial(function, *arguments, **self._replacement(value.keywords, name))
        replacement = stand_in(value)
        if replacement is value and isinstance(value, (MethodType, BuiltinFunctionType)):
            owner = self._replacement(value.__self__, name)
            if type(owner) is Forbidden and not isinstance(value.__self__, ModuleType):
                return owner
        if replacement is value:
            self._descend(value, name)
        return replacement

    def _descend(self, value: Any, name: Any = "self") -> None:
        if isinstance(value, ModuleType):
            if _is_users(value):
                self._modules.append(value)
                self._bind_used(value, list(self._entered))
        elif isinstance(value, type):
            self._watch_class(value)
        elif isinstance(value, (staticmethod, classmethod, property)):
            self._replacement(value.fget if isinstance(value, property) else value.__func__, name)
        elif isinstance(value, dict):
            self._watch_dict(value, name)
        elif isinstance(value, (list, deque, set, bytearray)):
            add = value.update if isinstance(value, set) else value.extend
            self._watch(name, lambda: list(value), lambda items: (value.clear(), add(items)))
        elif isinstance(value, tuple):
            for item in value:
                self._replacement(item, name)
        elif isinstance(value, MethodType):
            self._replacement((value.__func__, value.__self__), name)
        elif isinstance(value, FunctionType):
            self._watch_function(value)
        else:
            self._watch_object(value)

    def _watch_function(self, function: FunctionType) -> None:
        if is_library(function.__code__.co_filename):
            return
        self._watch_dict(vars(function), None)
        self._watch_attribute(function, "__defaults__", function.__name__)
        self._watch_attribute(function, "__kwdefaults__", function.__name__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # An empty cell.
                self._watch_attribute(cell, "cell_contents", name)

    def _watch_object(self, value: Any) -> None:
        with suppress(TypeError):  # It has no attributes of its own.
            self._watch_dict(vars(value), None)
        for kind in filter(_is_users, type(value).__mro__):
            for name, member in list(vars(kind).items()):
                if type(member).__name__ == "member_descriptor" and hasattr(value, name):  # A slot.
                    self._watch_attribute(value, name, name)
        self._replacement(type(value), None)

    def _watch_class(self, value: type) -> None:
        for kind in filter(_is_users, value.__mro__):
            for name, member in list(vars(kind).items()):
                is_pythons = name.startswith(("__", "_abc")) or (name[0] == name[-1] == "_")
                if isinstance(member, FunctionType) or not is_pythons:
                    self._bind(kind, name)
            self._watches.append(_Watch(kind.__name__, partial(list, vars(kind)), partial(_keep_only, kind)))

    def _watch_attribute(self, holder: Any, attribute: str, name: str) -> None:
        if (id(holder), attribute) not in self._watched:
            self._watched.add((id(holder), attribute))
            write = partial(object.__setattr__, holder, attribute)  # A frozen dataclass refuses `setattr`.
            self._watch(name, lambda: [getattr(holder, attribute)], lambda items: write(*items))

    def _watch_dict(self, entries: dict[Any, Any], name: Any) -> None:
        """Watch a dict. Without a name it holds attributes, which go by their own."""

        def write(items: list[Any]) -> None:
            entries.clear()
            for key, item in zip(items[::2], items[1::2]):
                entries[key] = item

        watch = _Watch(name, lambda: [part for pair in entries.items() for part in pair], write)
        watch.replace(
            [
                part
                for key, item in list(entries.items())
                for part in (key, self._replacement(item, name or key))
            ]
        )
        self._watches.append(watch)

    def _watch(self, name: Any, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any]) -> None:
        watch = _Watch(name, read, write)
        watch.replace([self._replacement(item, name) for item in read()])
        self._watches.append(watch)


class _Watch:
    """The contents of one container, as a list: before the trace, and as the trace should leave them."""

    def __init__(self, name: Any, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any]) -> None:
        self._name, self._read, self._write = name, read, write
        self._original = self._expected = read()

    def replace(self, items: list[Any]) -> None:
        self._expected = items
        self._set(items)

    def restore(self) -> None:
        self._set(self._original)

    def changed(self) -> str | None:
        now = self._read()
        if _same(now, self._expected):
            return None
        if self._name is not None:
            return str(self._name)
        before, after = (dict(zip(items[::2], items[1::2])) for items in (self._expected, now))
        return next(
            (key for key in (*after, *before) if after.get(key, _ABSENT) is not before.get(key, _ABSENT)),
            None,
        )

    def _set(self, items: list[Any]) -> None:
        if not _same(self._read(), items):
            self._write(items)


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(one is other for one, other in zip(first, second))


def _is_users(owner: Any) -> bool:
    """Return whether a module or a class is neither Python's, NumPy's, Gymnasium's nor Ray's."""
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    if type(owner) in (_NumberType, _TypeOf) or getattr(module, "__name__", "") in sys.builtin_module_names:
        return False
    file = getattr(module, "__file__", None) or "<a notebook>"
    return not (is_library(file) or is_framework(file))


def _keep_only(kind: type, names: list[str]) -> None:
    for name in vars(kind).keys() - set(names):
        delattr(kind, name)


def random_state() -> Any:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tobytes(), rest  # type: ignore[attr-defined]
