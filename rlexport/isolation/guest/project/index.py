"""What the user's files define, import and register, read from their text without running any."""

from __future__ import annotations

import ast
import re
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

from .layout import Layout, module_in
from .statements import DEFINITIONS, IMPORTS, dotted, text_of, walk

# The ModelCatalog function that registers each base's subclasses.
REGISTRARS = {
    "ModelV2": "register_custom_model",
    "ActionDistribution": "register_custom_action_dist",
    "Preprocessor": "register_custom_preprocessor",
}
_MOST_HOPS = 12  # Files may import a name from each other in a circle.


class Symbol(NamedTuple):
    """A top-level name of one of the user's files. Without a file, it is a library's dotted name."""

    file: Path | None
    name: str


class File:
    """One file's names. Imports count wherever they stand, since a registration may be inside a function."""

    def __init__(self, path: Path, text: bytes) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text, str(path))
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.parse("")
        self.definitions: dict[str, Any] = {}
        self.values: dict[str, list[ast.expr]] = {}
        self.imports: dict[str, list[tuple[int, str]]] = {}  # The level, and the dotted name.
        self.stars: list[tuple[int, str]] = []
        for node in walk(self.tree, DEFINITIONS):
            if isinstance(node, DEFINITIONS):
                self.definitions[node.name] = node
            elif isinstance(node, ast.Assign):
                for name in filter(None, map(dotted, node.targets)):
                    self.values.setdefault(name, []).append(node.value)
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, IMPORTS) else []:
                self._add_import(node, alias)

    def _add_import(self, node: Any, alias: ast.alias) -> None:
        if isinstance(node, ast.Import):
            target = alias.name if alias.asname else alias.name.partition(".")[0]
            self.imports.setdefault(alias.asname or target, []).append((0, target))
        elif alias.name == "*":
            self.stars.append((node.level, node.module or ""))
        else:
            target = f"{node.module}.{alias.name}" if node.module else alias.name
            self.imports.setdefault(alias.asname or alias.name, []).append((node.level, target))


class Index:
    """A file is parsed only once its text shows that it may matter."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.named = layout.named_files()
        self._siblings: list[Path] | None = None
        self._texts: dict[Path, bytes] = {}
        self._files: dict[Path, File] = {}

    @property
    def siblings(self) -> list[Path]:
        if self._siblings is None:
            named = set(self.named)
            self._siblings = [path for path in self._layout.sibling_files() if path not in named]
        return self._siblings

    def file(self, path: Path) -> File:
        if path not in self._files:
            self._files[path] = File(path, self._text(path))
        return self._files[path]

    def mentioning(self, word: str, paths: list[Path]) -> list[Path]:
        plain = word.encode(errors="replace")
        pattern = re.compile(rb"\b%s\b" % re.escape(plain))
        return [path for path in paths if plain in self._text(path) and pattern.search(self._text(path))]

    def defining(self, name: str, paths: list[Path]) -> list[Symbol]:
        found = [path for path in self.mentioning(name, paths) if name in self.file(path).definitions]
        return [Symbol(path, name) for path in found]

    def resolve(self, path: Path, name: str, hops: int = _MOST_HOPS) -> list[Symbol]:
        """Return where a name of this file, which may be dotted, is defined. Branches can give it several."""
        file, (first, dot, rest) = self.file(path), name.partition(".")
        if not hops:
            return []
        if first in file.definitions:
            return [Symbol(path, name)]
        found: list[Symbol] = []
        for level, target in file.imports.get(first, []):
            found += self._imported(path, level, target + dot + rest, hops - 1)
        for value in file.values.get(first, []) if not rest else []:
            found += self.symbols(path, value, hops - 1) or [Symbol(path, name)]
        for level, module in file.stars if not found else []:
            found += self._imported(path, level, f"{module}.{name}".lstrip("."), hops - 1)
        return list(dict.fromkeys(found))

    def symbols(self, path: Path, node: ast.expr, hops: int = _MOST_HOPS) -> list[Symbol]:
        """Return what an expression may stand for. Nothing, if its text does not tell."""
        if isinstance(node, ast.IfExp):
            sides = [self.symbols(path, side, hops) for side in (node.body, node.orelse)]
            return sides[0] + sides[1] if all(sides) else []
        name = dotted(node)
        return self.resolve(path, name, hops) if name else []

    def ancestors(self, symbol: Symbol) -> list[Symbol]:
        """Return a class and its bases, as far as the first of each library."""
        found = [symbol]
        for item in found:
            node = self.file(item.file).definitions.get(item.name) if item.file else None
            for base in getattr(node, "bases", []):
                assert item.file
                known = self.symbols(item.file, base) or [Symbol(None, dotted(base) or "")]
                found += [other for other in known if other not in found]
        return found

    def subclasses(self, paths: list[Path], is_base: Callable[[Symbol], bool]) -> list[Symbol]:
        """Return the classes of these files that have a base for which `is_base` holds."""
        found = []
        for path in self.mentioning("class", paths):
            for name, node in self.file(path).definitions.items():
                bases = self.ancestors(Symbol(path, name))[1:] if isinstance(node, ast.ClassDef) else []
                if any(map(is_base, bases)):
                    found.append(Symbol(path, name))
        return found

    def registered(self, base: str, name: str, paths: list[Path]) -> list[Symbol | None]:
        """Return the classes that these files register under a name. None is one that their text does not tell."""
        found: list[Symbol | None] = []
        for path in self.mentioning(REGISTRARS[base], paths) if base in REGISTRARS else []:
            for key, value in self._registrations(path, REGISTRARS[base]):
                if name in self._texts_of(path, key):
                    found += self.symbols(path, value) or [None]
        return list(dict.fromkeys(found))

    def module_file(self, importer: Path, level: int, parts: list[str]) -> Path | None:
        """Return the project's file for a module that a file imports."""
        if level:
            folder = importer.parents[level - 1] if level <= len(importer.parents) else None
            return folder and module_in(folder, parts)
        folders = [self._layout.folder_with(parts[0], importer), *self._layout.roots]
        found = (module_in(folder, parts) for folder in folders if folder)
        return next((path for path in found if path and self._layout.owns(path)), None)

    def _imported(self, importer: Path, level: int, target: str, hops: int) -> list[Symbol]:
        parts = target.split(".")
        for size in range(len(parts) - 1, -1 if level else 0, -1):
            module = self.module_file(importer, level, parts[:size])
            if module:
                return [] if module.is_dir() else self.resolve(module, ".".join(parts[size:]), hops)
        return [] if level else [Symbol(None, target)]

    def _registrations(self, path: Path, function: str) -> Iterator[tuple[ast.expr, ast.expr]]:
        for node in ast.walk(self.file(path).tree):
            if isinstance(node, ast.Call) and (dotted(node.func) or "").rpartition(".")[2] == function:
                keywords = sorted(node.keywords, key=lambda item: not (item.arg or "").endswith("name"))
                arguments = [*node.args, *(item.value for item in keywords)]
                if len(arguments) == 2:
                    yield arguments[0], arguments[1]

    def _texts_of(self, path: Path, node: ast.expr) -> list[str | None]:
        """Return the strings that a literal, or the name of a constant, may stand for."""
        constants = [item for item in self.symbols(path, node) if item.file]
        values = [self.file(file).values.get(name, []) for file, name in constants if file]
        return [text_of(item) for group in ([node], *values) for item in group]

    def _text(self, path: Path) -> bytes:
        if path not in self._texts:
            try:
                self._texts[path] = path.read_bytes()
            except OSError:
                self._texts[path] = b""
        return self._texts[path]
