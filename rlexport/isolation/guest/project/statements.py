"""A file's top-level statements, each with the names that it reads and those that it may change."""

from __future__ import annotations

import ast
import copy
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_SCOPES = (*DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTATOR = re.compile(
    r"append|extend|insert|remove|pop|popitem|clear|update|setdefault|add|discard|sort|reverse"
)
_MUTATES_ARGUMENT = re.compile(r"setattr|delattr|shuffle|.*[^_]_")  # The last is torch's mark for it.
_SETTER = re.compile(r"set_\w+|(enable|disable)_\w+|addsitedir")
_LOGGING = re.compile(r"debug|info|warn|warning|error|exception|critical|log|setLevel|addHandler")


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    binds: set[str] = field(default_factory=set)
    mutates: set[str] = field(default_factory=set)
    is_setting: bool = False  # Whether it changes another module, as an edit of sys.path does.

    @property
    def is_star(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.names[0].name == "*"

    def replaces(self, name: str) -> bool:
        """Return whether it binds the name for certain, so that no earlier value matters unless it reads it."""
        return isinstance(self.node, (*DEFINITIONS, *IMPORTS, ast.Assign)) and name in bound_names(self.node)


def top_level(tree: ast.Module) -> list[ast.stmt]:
    """Return what an import of the file runs, with one name to each import so that each can fail alone."""
    nodes: list[ast.stmt] = []
    for node in tree.body:
        if isinstance(node, IMPORTS):
            nodes += [importing(node, alias) for alias in node.names]
        elif isinstance(node, ast.If) and _is_main_test(node.test):
            nodes += node.orelse
        elif not (isinstance(node, ast.Expr) and text_of(node.value) is not None):
            nodes.append(node)
    return nodes


def importing(node: Any, alias: ast.alias) -> ast.stmt:
    """Return a copy of an import statement that imports only this name."""
    single: ast.Import = copy.copy(node)
    single.names = [alias]
    return ast.fix_missing_locations(single)


def text_of(node: ast.AST | None) -> str | None:
    """Return the value of a string literal. Python 3.7 has a node of its own for it."""
    value = vars(node).get("s" if type(node).__name__ == "Str" else "value") if node else None
    return value if isinstance(value, str) else None


def dotted(node: ast.AST) -> str | None:
    """Return `a.b.c` for that expression, and None for any other kind."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def walk(node: ast.AST, closed: tuple[type, ...]) -> Iterator[ast.AST]:
    """Yield a node and those below it, but for what lies inside nodes of the `closed` types."""
    yield node
    if not isinstance(node, closed):
        for child in ast.iter_child_nodes(node):
            yield from walk(child, closed)


def bound_names(node: ast.AST) -> set[str]:
    """Return the names that a statement may bind or delete in its own scope."""
    names = set()
    for item in walk(node, _SCOPES):
        if isinstance(item, DEFINITIONS):
            names.add(item.name)
        elif isinstance(item, ast.alias) and item.name != "*":
            names.add(item.asname or item.name.partition(".")[0])
        elif isinstance(item, ast.Name) and not isinstance(item.ctx, ast.Load):
            names.add(item.id)
    return names


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    names = {item.arg for item in ast.walk(function.args) if isinstance(item, ast.arg)}
    return names.union(*map(bound_names, function.body)) - _declared_global(function)


def read_names(node: ast.AST) -> set[str]:
    """Return the outer names that a statement reads, in its functions too."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = set().union(*map(read_names, ast.iter_child_nodes(node)))
    return names - local_names(node) if isinstance(node, FUNCTIONS) else names


def running(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run with a statement: all but the bodies of its functions."""
    for item in walk(node, (*FUNCTIONS, ast.Lambda)):
        yield item
        if isinstance(item, FUNCTIONS):
            for part in (*item.decorator_list, item.args):
                yield from running(part)


class Effects:
    """Works out what each statement of one file may change.

    `is_library` says whether an import statement names something outside the project.
    """

    def __init__(self, nodes: list[ast.stmt], is_library: Callable[[Any], bool]) -> None:
        self._definitions = {node.name: node for node in nodes if isinstance(node, DEFINITIONS)}
        self._libraries: set[str] = set()
        self._imported: set[str] = set()  # From the project's other files.
        self._modules: set[str] = set()  # Known to be no other kind of object.
        self._aliases: dict[str, set[str]] = {}
        for node in (item for statement in nodes for item in walk(statement, _SCOPES)):
            if isinstance(node, IMPORTS):
                (self._libraries if is_library(node) else self._imported).update(bound_names(node))
                self._modules.update(bound_names(node) if isinstance(node, ast.Import) else ())
            elif isinstance(node, ast.Assign):
                for name in bound_names(node):
                    self._aliases.setdefault(name, set()).update(_roots(node.value))
        self._own = set().union(*map(bound_names, nodes)) - self._libraries

    def statement(self, node: ast.stmt) -> Statement:
        binds, mutates = bound_names(node), self._mutated(list(running(node)))
        decorators = set().union(*map(_callee_roots, getattr(node, "decorator_list", ())))
        is_setting = bool(mutates & (self._libraries | self._imported) or decorators & self._imported)
        for function in self._called(node):
            binds |= _declared_global(function)
            mutates |= self._mutated(list(ast.walk(function))) - local_names(function)
        for _ in self._aliases:
            aliased = {root for name in mutates for root in self._aliases.get(name, ())}
            if aliased <= mutates:
                break
            mutates |= aliased
        may_train = isinstance(node, (ast.While, ast.With))
        return Statement(node, binds, mutates & self._own, is_setting and not may_train)

    def _called(self, node: ast.AST) -> list[Any]:
        """Return the file's functions that may run with a statement, directly or through each other."""
        found: list[Any] = []
        waiting = list(running(node))
        while waiting:
            item = waiting.pop()
            callees = [item.func] if isinstance(item, ast.Call) else getattr(item, "decorator_list", [])
            for callee in callees:
                owner, _, method = (dotted(callee) or "").partition(".")
                definition = self._definitions.get(owner)
                functions = [definition] if definition else []
                if isinstance(definition, ast.ClassDef):
                    methods = [part for part in definition.body if isinstance(part, FUNCTIONS)]
                    functions = [part for part in methods if part.name == (method or "__init__")]
                for function in functions:
                    if function not in found:
                        found.append(function)
                        waiting += ast.walk(function)
        return found

    def _mutated(self, nodes: list[ast.AST], *, follow: bool = True) -> set[str]:
        """Return the names whose objects these nodes may change in place."""
        names: set[str] = set()
        unused = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
                names |= _roots(node)
            elif isinstance(node, ast.AugAssign):
                names |= _roots(node.target)
            elif isinstance(node, ast.Call):
                names |= self._mutated_by_call(node, node in unused, follow)
        return names

    def _mutated_by_call(self, call: ast.Call, is_statement: bool, follow: bool) -> set[str]:
        """A call whose result is not used is there for its effect, on its object or on its arguments."""
        names: set[str] = set()
        owners = _callee_roots(call)
        name = call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func) or ""
        if isinstance(call.func, ast.Attribute):
            is_function = bool(owners & self._libraries) or dotted(call.func.value) in self._modules
            is_own = not is_function and not _LOGGING.fullmatch(name)
            if _MUTATOR.fullmatch(name) or (is_statement and (is_own or _SETTER.fullmatch(name))):
                names |= owners
        function = self._definitions.get(name) if follow else None
        arguments = set().union(*map(_roots, [*call.args, *(item.value for item in call.keywords)]))
        if isinstance(function, FUNCTIONS):
            parameters = {item.arg for item in ast.walk(function.args) if isinstance(item, ast.arg)}
            if parameters & self._mutated(list(ast.walk(function)), follow=False):
                names |= arguments
        elif _MUTATES_ARGUMENT.fullmatch(name):
            names |= _roots(call.args[0]) if call.args else set()
        elif is_statement and owners & self._imported:  # Another file's function may fill this one's data.
            names |= arguments & self._aliases.keys()
        return names


def _roots(node: ast.AST) -> set[str]:
    """Return the name of the object that an expression such as `a.b[0]` is a part of."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _callee_roots(node: ast.AST) -> set[str]:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return _roots(node)


def _declared_global(function: ast.AST) -> set[str]:
    return {name for item in ast.walk(function) if isinstance(item, ast.Global) for name in item.names}


def _is_main_test(test: ast.expr) -> bool:
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    return {dotted(side) or text_of(side) for side in (test.left, *test.comparators)} == {
        "__name__",
        "__main__",
    }
