"""An unpickler, with no way to import or call anything.

The standard unpickler is not used, even with `find_class` replaced: it sizes allocations from numbers in
the file, sets state on real objects, hashes keys of any depth, and copies every array's bytes.
"""

import re
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from rlexport.exporter.safe_load.limits import MAX_PICKLE_DEPTH, MAX_PICKLE_STEPS, PastLimit
from rlexport.exporter.safe_load.stubs import Stub, kind_of

# Takes the stub of a call, and returns the value that it stands for, or the stub itself.
Constructor = Callable[[Stub], Any]

_VIEW_BYTES = 256  # Longer byte strings are views of the file's bytes.
_NAME_LENGTH = 500
_ESCAPE = re.compile(r"\\(x..|.)")  # In the repr of a Python 2 string.
_SIZED = (str, bytes, memoryview, list, tuple, dict, set, frozenset)
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_EMPTY = {ord("]"): list, ord("}"): dict, 0x8F: set}
# These map an opcode to the width of the number that follows it.
_GET = {ord("h"): 1, ord("j"): 4}
_PUT = {ord("q"): 1, ord("r"): 4}
_UNSIGNED = {ord("K"): 1, ord("M"): 2}
_LONG = {0x8A: 1, 0x8B: 4}
_TEXT = {0x8C: 1, ord("X"): 4, 0x8D: 8}
_BYTES = {ord("C"): 1, ord("B"): 4, 0x8E: 8, 0x96: 8}
_PYTHON2_TEXT = {ord("U"): 1, ord("T"): 4}
_EXTENSION = {0x82: 1, 0x83: 2, 0x84: 4}


def as_key(value: Any) -> Any:
    """Wrap a dict key or set member that would be slow or impossible to hash."""
    if type(value) is str:
        return value
    parts = [value]
    for part in parts:
        if isinstance(part, tuple | frozenset) and len(parts) + len(part) <= 32:
            parts.extend(part)
        elif isinstance(part, _SIZED[2:]) or not part.__hash__ or (type(part) is int and abs(part) >> 64):
            return Stub("key", (value,))
    return value


class Unpickler:
    """Runs the pickles in `data` in turn. Malformed ones raise ValueError, EOFError and the like."""

    def __init__(
        self,
        data: memoryview,
        constructors: Mapping[str, Constructor],
        finishers: Mapping[str, Constructor],
        resolve_id: Callable[[Any], Any] = lambda key: Stub("persistent id", (key,)),
    ) -> None:
        self.data, self.position = data, 0
        self.calls: Counter[str] = Counter()
        self._constructors, self._finishers, self._resolve_id = constructors, finishers, resolve_id
        self._steps = MAX_PICKLE_STEPS
        # A stored value can be handed to constructors again and again.
        self._copyable = 8 * len(data) + 2**16

    def run(self, stop_at: str | None = None) -> Any:
        """Read the next pickle. If it is a dict with the key `stop_at`, return just the entries before that key."""
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._unfinished: dict[Stub, int] = {}
        while self._steps:
            self._steps -= 1
            if self.position >= len(self.data):
                raise EOFError
            opcode = self.data[self.position]
            self.position += 1
            if opcode == ord("."):
                return self._stack.pop()
            self._step(opcode)
            if len(self._outer) == 1 and self._is_at_key(stop_at):
                return _update(self._outer[0][0], self._stack[:-1])
        raise PastLimit(f"it is a pickle of more than {MAX_PICKLE_STEPS:,} steps")

    def _is_at_key(self, key: str | None) -> bool:
        top = self._stack[-1] if len(self._stack) % 2 else None
        below = self._outer[0]
        return type(top) is str and top == key and len(below) == 1 and type(below[0]) is dict

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise EOFError
        return self.data[start : self.position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def _line(self) -> bytes:
        ahead = 128
        while (end := bytes(self.data[self.position : self.position + ahead]).find(b"\n")) < 0:
            if self.position + ahead >= len(self.data):
                raise EOFError
            ahead *= 8
        return bytes(self.take(end + 1)[:-1])

    def _step(self, opcode: int) -> None:
        push = self._stack.append
        if opcode == 0x94:
            self._remember(len(self._memo))
        elif opcode in _GET:
            push(self._memo[self.number(_GET[opcode])])
        elif opcode in _TEXT:
            push(str(self.take(self.number(_TEXT[opcode])), "utf-8", "surrogatepass"))
        elif opcode in _CONSTANTS:
            push(_CONSTANTS[opcode])
        elif opcode in _UNSIGNED:
            push(self.number(_UNSIGNED[opcode]))
        elif opcode in _PUT:
            self._remember(self.number(_PUT[opcode]))
        elif opcode in _EMPTY:
            push(_EMPTY[opcode]())
        elif opcode in _BYTES:
            view = self.take(self.number(_BYTES[opcode]))
            push(view if len(view) > _VIEW_BYTES else bytes(view))
        elif opcode in _LONG:
            view = self.take(self.number(_LONG[opcode]))
            push(int.from_bytes(view, "little", signed=True) if len(view) <= 64 else Stub("a huge int"))
        elif opcode in _PYTHON2_TEXT:
            push(str(self.take(self.number(_PYTHON2_TEXT[opcode])), "latin-1"))
        elif opcode in _EXTENSION:
            push(Stub(f"extension {self.number(_EXTENSION[opcode])}"))
        else:
            value = self._operate(chr(opcode))
            if value is not NotImplemented:
                self._stack.append(value)

    def _operate(self, opcode: str) -> Any:
        """Return the value to push, or NotImplemented where there is none."""
        match opcode:
            case "(":
                if len(self._outer) >= MAX_PICKLE_DEPTH:
                    raise PastLimit(f"it nests more than {MAX_PICKLE_DEPTH:,} deep")
                self._outer.append(self._stack)
                self._stack = []
            case "t":
                return tuple(self._marked())
            case "\x85" | "\x86" | "\x87":
                return tuple(self._pop(ord(opcode) - 0x84))
            case "R" | "\x81":
                return self._call(*self._pop(2))
            case "\x92":
                return self._call(*self._pop(3))
            case "\x93":
                return _named(*self._pop(2))
            case "b":
                return self._build(*self._pop(2))
            case "s" | "u":
                items = self._pop(2) if opcode == "s" else self._marked()
                _update(self._stack[-1], items)
            case "a" | "e":
                items = self._pop(1) if opcode == "a" else self._marked()
                target = self._stack[-1]
                list.extend(target.elements if isinstance(target, Stub) else target, items)
            case "\x90":
                items = self._marked()
                set.update(self._stack[-1], map(as_key, items))
            case "G":
                return struct.unpack(">d", self.take(8))[0]
            case "J":
                return struct.unpack("<i", self.take(4))[0]
            case "0" if self._stack:
                self._stack.pop()
            case "0" | "1":
                self._marked()
            case "2":
                return self._stack[-1]
            case "\x91":
                return frozenset(map(as_key, self._marked()))
            case "Q":
                return self._resolve_id(self._stack.pop())
            case "\x80":
                if (protocol := self.number(1)) > 5:
                    raise ValueError(f"pickle protocol {protocol} is unknown")
            case "\x95":
                self.take(8)  # A frame is only a hint for buffering.
            case "\x98":
                pass  # Every buffer is read-only here.
            case _:
                return self._operate_on_text(opcode)
        return NotImplemented

    def _operate_on_text(self, opcode: str) -> Any:
        """Run the opcodes of protocols 0 and 1."""
        match opcode:
            case "c":
                return _named(self._line().decode(), self._line().decode())
            case "i":
                callee = _named(self._line().decode(), self._line().decode())
                return self._call(callee, tuple(self._marked()))
            case "o":
                callee, *args = self._marked()
                return self._call(callee, tuple(args))
            case "I" | "L":
                line = self._line().removesuffix(b"L")
                return line == b"01" if line in (b"00", b"01") else int(line)
            case "F":
                return float(self._line())
            case "S":
                return _ESCAPE.sub(_unescape, self._line()[1:-1].decode("latin-1"))
            case "V":
                return str(self._line(), "raw-unicode-escape")
            case "P":
                return self._resolve_id(self._line().decode())
            case "l":
                return self._marked()
            case "d":
                return _update({}, self._marked())
            case "g":
                return self._memo[int(self._line())]
            case "p":
                self._remember(int(self._line()) % 2**32)
                return NotImplemented
        raise ValueError(f"byte {self.position - 1} is {ord(opcode):#04x}, which is no pickle instruction")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _remember(self, key: int) -> None:
        value = self._memo[key] = self._stack[-1]
        if type(value) is Stub and value.name in self._finishers:
            self._unfinished[value] = key

    def _call(self, callee: Any, args: Any, kwargs: Any = None) -> Any:
        if not (isinstance(callee, Stub) and isinstance(args, tuple) and isinstance(kwargs, dict | None)):
            raise ValueError(f"{kind_of(callee)} is called with {kind_of(args)}")
        self.calls[callee.name] += 1
        stub = Stub(callee.name, args, kwargs or {}, origin=callee)
        if callee.origin is None and callee.name in self._constructors:
            self._charge(args)
            return self._constructors[callee.name](stub)
        return stub

    def _build(self, target: Any, state: Any) -> Any:
        if not isinstance(target, Stub):
            return target  # Such as the `_metadata` attribute of torch's OrderedDict.
        target.state = state
        if target.name not in self._finishers:
            return target
        self._charge(state)
        value = self._finishers[target.name](target)
        if target in self._unfinished:
            self._memo[self._unfinished.pop(target)] = value
        return value

    def _charge(self, args: tuple[Any, ...]) -> None:
        self._copyable -= len(args) + sum(len(arg) for arg in args if isinstance(arg, _SIZED))
        if self._copyable < 0:
            raise PastLimit("it expands to more than 8 times its own size")


def _named(module: Any, name: Any) -> Stub:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError(f"a class is named by {kind_of(module)} and {kind_of(name)}")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module[:_NAME_LENGTH])
    if module.startswith("numpy._core."):  # NumPy 2 moved these.
        module = module.replace("._core.", ".core.")
    if module == "numpy.core._multiarray_umath":  # Where NumPy 1.16 defines what `multiarray` exports.
        module = "numpy.core.multiarray"
    return Stub(f"{module}.{name[:_NAME_LENGTH]}")


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if code[0] == "x" else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)


def _update(target: Any, items: list[Any]) -> Any:
    pairs = zip(map(as_key, items[::2]), items[1::2], strict=True)
    dict.update(target.entries if isinstance(target, Stub) else target, pairs)
    return target
