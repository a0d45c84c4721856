"""Telling from the text alone that a class needs a package which is not installed.

TensorFlow takes long to import, and has to come first. Whatever is not certain is left to the real import.
"""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any, Iterator

from .code import Code
from .index import REGISTRARS, Index, Symbol
from .loader import locate
from .old_names import moved
from .statements import DEFINITIONS, FUNCTIONS, IMPORTS, bound_names, dotted, local_names, top_level, walk

_ALWAYS_CALLED = ("__init__", "setup", "forward")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SIMPLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
_IMPORT_EDITS = ("sys.path", "sys.modules", "meta_path", "addsitedir", "from sys import")


def require_imports(code: Code, base: str, recorded: str | None) -> None:
    """Raise a ModuleNotFoundError if every class that may be `recorded` would raise one."""
    index = code.index
    errors = [
        next(_Needs(index).of(symbol, _ALWAYS_CALLED), None)
        for symbol in _candidates(code, base, recorded or "")
    ]
    if not errors or None in errors:
        return
    package, path, line = errors[0] or ("", Path(), 0)
    files = [*index.named, *index.siblings]
    is_the_projects = any(package in file.with_suffix("").parts for file in files)
    if not is_the_projects and not any(index.mentioning(edit, files) for edit in _IMPORT_EDITS):
        raise ModuleNotFoundError(
            f"No module named {package!r}, which the model needs from {path}, line {line}", name=package
        )


def _candidates(code: Code, base: str, recorded: str) -> list[Symbol | None]:
    """Return all that `Code.find_class` may choose. None stands for one that only running the code would show."""
    index = code.index
    named = [(source.file, source.name) for source in code.sources if source.name]
    if named:
        return [Symbol(file, name) for file, name in named]
    files = [*index.named, *index.siblings]
    found = [*index.registered(base, recorded, files), *index.defining(recorded.rpartition(".")[2], files)]
    if not index.registered(base, recorded, index.named) and index.mentioning(REGISTRARS[base], index.named):
        return [None]
    if found and all(item and item.file in index.named for item in found):
        return found
    return [
        *found,
        *index.subclasses(index.named, lambda item: item.name.startswith("ray.rllib.") or base in item.name),
    ]


class _Needs:
    """Follows what certainly runs, and yields each package that is missing, with the file and line of its import."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._seen: set[Any] = set()

    def of(self, symbol: Symbol | None, methods: tuple[str, ...]) -> Iterator[tuple[str, Path, int]]:
        """`methods` are those of a class that get called. If there are any, a function is called too."""
        if not (symbol and symbol.file) or (symbol, methods) in self._seen:
            return
        self._seen.add((symbol, methods))
        path, (first, dot, rest) = symbol.file, symbol.name.partition(".")
        binders = [node for node in top_level(self._index.file(path).tree) if first in bound_names(node)]
        if len(binders) != 1 or self._index.file(path).stars:
            return
        node = binders[0]
        if isinstance(node, IMPORTS):
            yield from self._of_import(path, node)
            for item in self._index.resolve(path, symbol.name)[:1]:
                yield from self.of(item, methods)
        elif isinstance(node, ast.ClassDef):
            yield from self._of_nodes(
                path, [*node.bases, *_certain(node.body)], set().union(*map(bound_names, node.body))
            )
            for method in node.body if not rest else []:
                if isinstance(method, FUNCTIONS) and method.name in methods:
                    yield from self._of_nodes(path, _certain(method.body), local_names(method))
        elif isinstance(node, FUNCTIONS) and methods and not dot and not node.decorator_list:
            yield from self._of_nodes(path, _certain(node.body), local_names(node))
        elif isinstance(node, ast.Assign):
            yield from self._of_nodes(path, [node.value], set())

    def _of_nodes(self, path: Path, nodes: list[Any], local: set[str]) -> Iterator[tuple[str, Path, int]]:
        for item in (item for node in nodes for item in walk(node, _CONDITIONAL)):
            if isinstance(item, IMPORTS):
                yield from self._of_import(path, item)
            is_call = isinstance(item, ast.Call)
            name = dotted(item.func if isinstance(item, ast.Call) else item)
            if name and name.partition(".")[0] not in local:
                yield from self.of(Symbol(path, name), ("__init__",) if is_call else ())

    def _of_import(self, path: Path, node: Any) -> Iterator[tuple[str, Path, int]]:
        top = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        if getattr(node, "level", 0) or locate([top]) or locate([moved(top) or top]):
            return
        is_bundled = any(
            locate(["ray", *folder, top]) for folder in (["thirdparty_files"], ["pickle5_files"])
        )
        if not is_bundled and not self._index.module_file(path, 0, [top]):
            yield top, path, node.lineno


def _certain(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements of a block that run whenever it does."""
    certain: list[ast.stmt] = []
    for node in body:
        if isinstance(node, (*_SIMPLE, *IMPORTS)):
            certain.append(node)
        if any(isinstance(item, (ast.Return, ast.Yield)) for item in walk(node, DEFINITIONS)):
            break
    return certain
