"""The import system's side of the user's files: which they are, under which names, and their own imports."""

from __future__ import annotations

import ast
import builtins
import importlib
import importlib.util
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from . import old_names, statements
from .layout import Layout, home_of, module_in
from .partial import FileRun, Unavailable


class Loader:
    """A finder for `sys.meta_path`, which has the project's files run by a FileRun."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.runs: dict[Path, FileRun] = {}
        self.failures: list[Unavailable] = []
        self.uses: list[Unavailable] = []  # Failed names that running code has asked for.
        self.renamed: dict[str, str] = {}
        self.recorded_modules: set[str] = set()  # Of the checkpoint's classes.
        self.twins: dict[
            Path, tuple[Path, Path]
        ] = {}  # By importer: the file that it got, and the other one.
        self.depth = 0  # How many top-level statements are running.
        self._is_lenient = False
        self._withheld = 0  # How often an import in a `try` was left to fail.
        self._private_packages: dict[Path, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if isinstance(spec.loader, SourceFileLoader) and self._layout.owns(Path(spec.loader.path)):
                    spec.loader = _FileLoader(name, spec.loader.path, self)
                return spec
        return None

    def shown(self, path: Path) -> str:
        return self._layout.shown(path)

    def load(self, path: Path) -> ModuleType:
        """Import a file: under the name that the project's other files know it by, where that is free."""
        if path in self.runs:
            return self.runs[path].module
        home = home_of(path)
        for folder in (home, path.parent):  # Its neighbours import as when it is run.
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
        roots = [root for root in self._layout.roots if root in home.parents]
        for root in [home] if home in self._layout.roots else [*roots, home]:
            parts = _name_parts(path, root)
            if all(map(str.isidentifier, parts)) and locate(parts) == path:
                return importlib.import_module(".".join(parts))
        parts = [self._private_package(home), *_name_parts(path, home)]
        if "." not in parts[-1] and path.suffix == ".py":
            return importlib.import_module(".".join(parts))
        name = ".".join([*parts[:-1], parts[-1].replace(".", "_")])
        loader = _FileLoader(name, str(path), self)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def run_file(self, module: ModuleType, path: Path) -> None:
        tree = old_names.NumpyAliases().visit(ast.parse(path.read_bytes(), str(path)))
        run = FileRun(module, path, tree, self)
        self.runs.setdefault(path, run)
        run.builtins["__import__"] = partial(self._import, run, _guarded_lines(tree))
        run.builtins[old_names.NUMPY_HOOK] = partial(old_names.numpy_attribute, note=self.renamed.__setitem__)
        run.start()

    def execute(self, code: CodeType, namespace: dict[str, Any], is_try: bool) -> None:
        """Run a top-level statement. Where a `try`'s own fallback for an import fails too, run it again with ours."""
        withheld = self._withheld
        try:
            self._execute(code, namespace, lenient=False)
        except (Exception, SystemExit):
            if not is_try or self._withheld == withheld:
                raise
            self._execute(code, namespace, lenient=True)
        finally:
            self._withheld = withheld

    def is_library(self, node: Any, path: Path) -> bool:
        """Return whether an import statement of this file names something outside the project."""
        if getattr(node, "level", 0):
            return False
        top = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        found = locate([top])
        return not self._layout.owns(found) if found else not self._layout.folder_with(top, path)

    def exported_names(self, star: Any, run: FileRun) -> list[str]:
        """Return the names that `from module import *` binds."""
        module = self._import(run, set(), star.module or "", vars(run.module), None, ["__name__"], star.level)
        source = run_of(module)
        names = source.names() if source else vars(module)
        return list(getattr(module, "__all__", sorted(name for name in names if not name.startswith("_"))))

    def import_library(self, name: str, members: Any) -> Any:
        return old_names.import_moved(name, members, self.renamed.__setitem__)

    def _execute(self, code: CodeType, namespace: dict[str, Any], lenient: bool) -> None:
        start, outer = len(self.uses), self._is_lenient
        self.depth, self._is_lenient = self.depth + 1, lenient
        try:
            exec(code, namespace)
            if self.uses[start:]:
                raise self.uses[start]
        finally:
            self.depth, self._is_lenient = self.depth - 1, outer
            del self.uses[start:]

    def _import(
        self,
        run: FileRun,
        guarded_lines: set[int],
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        """Be `__import__` for one of the user's files."""
        if sys._getframe(1).f_lineno in guarded_lines and not self._is_lenient:
            return self._import_plainly(name, globals, fromlist, level)
        top = name.partition(".")[0]
        private = None if level else self._make_importable(top, run.path)
        if level > len(list(filter(None, (run.module.__package__ or "").split(".")))):
            private = self._private_package(run.path.parents[level - 1])  # A package needs no __init__.py.
        if private:
            module = builtins.__import__(f"{private}.{name}".rstrip("."), globals, None, fromlist)
            module = module if fromlist else sys.modules[f"{private}.{top}"]
        elif level:
            module = builtins.__import__(name, globals, None, fromlist, level)
        else:
            module = self.import_library(name, fromlist)
        source = run_of(module)
        if source and source.failure and "*" in (fromlist or ()):
            raise source.failure
        return module

    def _import_plainly(self, name: str, globals: Any, fromlist: Any, level: int) -> Any:
        """Import inside a `try`: the file has its own plan for a failure, so it gets to see one."""
        try:
            module = builtins.__import__(name, globals, None, fromlist, level)
            source = run_of(module if fromlist or level else sys.modules[name])
            if source and source.failure:
                raise source.failure
        except ImportError:
            self._withheld += 1
            raise
        return module

    def _make_importable(self, top: str, importer: Path) -> str | None:
        """See to it that a top-level name means the importer's own neighbour, where it has one.

        Return a private package to import it from, if another folder of the project has taken the name.
        """
        found = locate([top])
        if found and not self._layout.owns(found):
            return None
        folder = self._layout.folder_with(top, importer) if found or top not in sys.modules else None
        if folder and not found:
            sys.path.append(str(folder))
        elif folder and found and home_of(found) not in importer.parents and not found.is_dir():
            return self._private_package(folder) if module_in(folder, [top]) != found else None
        elif found and self._prefers_neighbour(importer, module_in(importer.parent, [top]), found):
            return self._private_package(importer.parent)
        return None

    def _prefers_neighbour(self, importer: Path, neighbour: Path | None, found: Path) -> bool:
        """Return whether a file outside any package means its neighbour, and not a namesake in a folder above.

        That depends on the folder that training ran in, which the name of a recorded class may tell.
        """
        if (
            not neighbour
            or neighbour in (found, importer)
            or neighbour.is_dir()
            or home_of(importer) != importer.parent
        ):
            return False
        if any(importer.parent.name in module.split(".")[:-1] for module in self.recorded_modules):
            return False
        if importer.stem not in self.recorded_modules:
            self.twins[importer] = neighbour, found
        return True

    def _private_package(self, folder: Path) -> str:
        if folder not in self._private_packages:
            name = self._private_packages[folder] = f"_user_code{len(self._private_packages)}"
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            sys.modules[name] = importlib.util.module_from_spec(spec)
        return self._private_packages[folder]


class _FileLoader(SourceFileLoader):
    """Runs a file from its source, so that no __pycache__ folder is left."""

    def __init__(self, name: str, path: str, loader: Loader) -> None:
        super().__init__(name, path)
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        self._loader.run_file(module, Path(self.path).resolve())


def run_of(module: Any) -> FileRun | None:
    return getattr(vars(module).get("__builtins__"), "run", None)


def _name_parts(path: Path, root: Path) -> list[str]:
    parts = list(path.relative_to(root).with_suffix("").parts)
    return parts[:-1] if parts[-1] == "__init__" and parts[:-1] else parts


def locate(parts: list[str]) -> Path | None:
    """Return the file, or the namespace package's folder, that a dotted name would import. Nothing runs."""
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return None
    for part in parts[1:]:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders) if folders else None
        if spec and not spec.has_location:  # A namespace's own list would look its parent up by name.
            inside = [os.path.join(folder, part) for folder in folders]
            spec.submodule_search_locations = [folder for folder in inside if os.path.isdir(folder)]
    if not spec:
        return None
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return Path(str(places[0]) if places else sys.executable).resolve()


def _guarded_lines(tree: ast.Module) -> set[int]:
    """Return the lines of the imports that stand in a `try` with a handler."""
    blocks = [node for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers]
    inside = (item for block in blocks for part in block.body for item in statements.running(part))
    return {item.lineno for item in inside if isinstance(item, statements.IMPORTS)}
