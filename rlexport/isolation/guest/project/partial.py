"""Running one of the user's files: plainly up to its first failure, and from there only on demand.

A name that the remaining statements may change is taken out of the module. Whoever asks for it, as an attribute
or as a global, makes just those statements run, each seeing the names as they would have been at its line.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Iterator

from ..errors import Refusal, user_traceback
from . import statements
from .statements import Statement

if TYPE_CHECKING:
    from .loader import Loader

_ABSENT = object()
_ANNOTATED = (*statements.DEFINITIONS, ast.AnnAssign)


class Unavailable(Refusal, ImportError):
    """Raised on the use of a name whose statement failed. `cause` is the first failure behind that."""

    def __init__(self, cause: BaseException, place: str) -> None:
        shown = (
            str(cause) if isinstance(cause, Refusal) else "\n".join(user_traceback(cause).splitlines()[-10:])
        )
        super().__init__(
            "code-failed",
            f"The code needs what {place} makes, and that fails:\n{shown}\n"
            "If this needs other packages or an older Ray, name the training environment with --python PATH.",
        )
        self.cause, self.place = cause, place

    @property
    def reason(self) -> str:
        """Say what failed without the error's own text, which may hold a path of this machine."""
        if isinstance(self.cause, Refusal):
            return "it would start Ray or training"
        if isinstance(self.cause, ModuleNotFoundError) and self.cause.name:
            return f"{self.cause.name} is not installed"
        return f"it raises {type(self.cause).__name__}"


class FileRun:
    """One file's statements, and what has become of each."""

    def __init__(self, module: ModuleType, path: Path, tree: ast.Module, loader: Loader) -> None:
        self.module, self.path, self.tree, self._loader = module, path, tree, loader
        self.failure: Unavailable | None = None  # What ended the plain import.
        self.builtins = _Builtins(self)
        self._nodes = statements.top_level(tree)
        self._flags = 0
        self._rest: list[Statement] = []  # From the one that failed.
        self._outcomes: dict[Statement, dict[str, Any] | Unavailable] = {}
        self._held: dict[str, Any] = {}  # Each name that the rest may change, with its value before them.
        self._current: Statement | None = None
        self._failed_star: Unavailable | None = None
        self._prepared: set[str] = set()

    def start(self) -> None:
        vars(self.module).update(
            __builtins__=self.builtins, __doc__=ast.get_docstring(self.tree, clean=False)
        )
        for position, node in enumerate(self._nodes):
            self.failure = self._execute(node)
            if self.failure:
                self._defer(self._nodes[position:], self.failure)
                return

    def names(self) -> set[str]:
        """Return the names that the module has, or may have on demand."""
        return {*vars(self.module), *self._held}

    def prepare(self, name: str) -> None:
        """Bind what a definition refers to, as far as that works, so that none of it runs inside a trace."""
        if not self.failure or self._current or name in self._prepared:
            return
        self._prepared.add(name)
        with contextlib.suppress(Unavailable):
            self.demand(name)
        for node in self._nodes:
            if name in statements.bound_names(node):
                for other in sorted(statements.read_names(node)):
                    self.prepare(other)

    def demand(self, name: str) -> Any:
        """Return a held name's value at the running statement, or else at the file's end. It may be _ABSENT."""
        namespace = vars(self.module)
        if name in namespace or name not in self._held:
            return namespace.get(name, _ABSENT)
        end = self._rest.index(self._current) if self._current else len(self._rest)
        writers = [item for item in self._rest[:end] if name in item.binds or name in item.mutates]
        start = max((at for at, item in enumerate(writers) if item.replaces(name)), default=0)
        value = self._held[name]
        for statement in writers[start:]:
            outcome = self._outcome(statement)
            if isinstance(outcome, Unavailable):
                raise outcome.with_traceback(None)
            value = outcome.get(name, value)
        self._require_unchanged(name, self._rest[end + 1 :])
        if value is not _ABSENT and not self._current:
            namespace[name] = value
        return value

    def global_value(self, name: str) -> Any:
        """Return a global that the module's own code reads and that is not bound."""
        try:
            value = self.demand(name)
            if value is _ABSENT:
                value = vars(builtins).get(name, _ABSENT)
            if value is _ABSENT:
                raise self._failed_star or KeyError(name)
        except Unavailable as failure:
            self._loader.uses.append(failure)
            raise
        return value

    def _defer(self, nodes: list[ast.stmt], failure: Unavailable) -> None:
        effects = statements.Effects(self._nodes, lambda node: self._loader.is_library(node, self.path))
        self._rest = [effects.statement(node) for node in nodes]
        if not isinstance(nodes[0], statements.DEFINITIONS) or self._rest[0].mutates:
            self._outcomes[self._rest[0]] = failure
        for statement in self._rest:
            self._hold(statement.binds | statement.mutates)
        self.module.__class__ = _PartialModule
        for statement in list(self._rest):
            if statement.is_star:
                self._expand(statement)
            elif statement.is_setting:
                self._outcome(statement)

    def _hold(self, names: set[str]) -> None:
        for name in names:
            self._held[name] = vars(self.module).pop(name, self._held.get(name, _ABSENT))
            self.builtins.pop(name, None)

    def _expand(self, star: Statement) -> None:
        """Replace `from module import *` by an import of each name."""
        try:
            names = self._loader.exported_names(star.node, self)
        except (Exception, SystemExit) as error:
            self._failed_star = self._failure(error, star.node)
            return
        at = self._rest.index(star)
        self._rest[at : at + 1] = [
            Statement(statements.importing(star.node, ast.alias(name, None)), {name}) for name in names
        ]
        self._hold(set(names))

    def _outcome(self, statement: Statement) -> dict[str, Any] | Unavailable:
        """Run a statement once, and return what it bound or how it failed."""
        if statement not in self._outcomes:
            for earlier in self._rest[: self._rest.index(statement)] if statement.mutates else []:
                if _is_plain_reader(earlier.node, statement.mutates):
                    self._outcome(earlier)
            with self._at(statement):
                failure = self._execute(statement.node)
                if failure and isinstance(statement.node, _ANNOTATED) and not statement.mutates:
                    # It may need a failed name only for an annotation.
                    failure = self._execute(statement.node, __future__.annotations.compiler_flag)
                bound = {name: item for name, item in vars(self.module).items() if name in statement.binds}
            self._outcomes[statement] = failure or bound
        return self._outcomes[statement]

    @contextlib.contextmanager
    def _at(self, statement: Statement) -> Iterator[None]:
        """Hide the held names' later values while a statement runs."""
        namespace, outer = vars(self.module), self._current
        hidden = {name: namespace.pop(name) for name in self._held if name in namespace}
        self._current = statement
        try:
            yield
        finally:
            self._current = outer
            for name in self._held:
                namespace.pop(name, None)
            namespace.update(hidden)

    def _require_unchanged(self, name: str, later: list[Statement]) -> None:
        """Refuse an object that a later line has changed already, since that can't be undone."""
        for statement in later:
            if name in statement.mutates and statement in self._outcomes:
                assert self.failure
                raise self.failure.with_traceback(None)
            if statement.replaces(name):
                return

    def _execute(self, node: ast.stmt, flags: int = 0) -> Unavailable | None:
        """Run a statement. One that used a failed name has failed, even if it caught the error."""
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            self._flags |= getattr(__future__, node.names[0].name).compiler_flag
        unit = ast.parse("")
        unit.body = [node]
        try:
            code = compile(unit, str(self.path), "exec", self._flags | flags, dont_inherit=True)
            self._loader.execute(code, vars(self.module), isinstance(node, ast.Try))
        except (Exception, SystemExit) as error:
            return self._failure(error, node)
        return None

    def _failure(self, error: BaseException, node: ast.stmt) -> Unavailable:
        if isinstance(error, Unavailable):
            return error
        failure = Unavailable(error, f"{self._loader.shown(self.path)}, line {node.lineno}")
        self._loader.failures.append(failure)
        return failure


def _is_plain_reader(node: ast.stmt, names: set[str]) -> bool:
    """Return whether a statement reads one of the names, and is a definition or calls only Python's built-ins."""
    parts = list(statements.running(node))
    if not any(isinstance(part, ast.Name) and part.id in names for part in parts):
        return False
    callees = [statements.dotted(part.func) or "" for part in parts if isinstance(part, ast.Call)]
    is_plain = isinstance(node, ast.Assign) and all(hasattr(builtins, name) for name in callees)
    return is_plain or isinstance(node, statements.DEFINITIONS)


class _Builtins(dict):  # type: ignore[type-arg]
    """A module's built-in names. Python looks here for a global that is not bound."""

    def __init__(self, run: FileRun) -> None:
        super().__init__(vars(builtins))
        self.run = run

    def __missing__(self, name: str) -> Any:
        return self.run.global_value(name)


class _PartialModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        run = vars(self)["__builtins__"].run
        value = run.demand(name)
        if value is _ABSENT:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        run.prepare(name)
        return value
