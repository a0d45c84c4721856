"""Where the user's files lie: what --code names, the tree around it, and the folders that imports start from."""

from __future__ import annotations

import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..errors import Refusal

MOST_FILES, MOST_FOLDERS = 5000, 20000
_INSTALLED = {"site-packages", "dist-packages"}
_SKIPPED = {*_INSTALLED, "__pycache__", "node_modules"}
# What shows that a folder is an environment or a checkpoint. Code that came inside a checkpoint is not the user's.
_FOREIGN_MARKS = (
    "pyvenv.cfg",
    "conda-meta",
    "rllib_checkpoint.json",
    ".is_checkpoint",
    "class_and_ctor_args.pkl",
)
_PROJECT_MARKS = (".git", "setup.py", "pyproject.toml", "requirements.txt")
_NEVER_THE_USERS = (Path(sysconfig.get_paths()["stdlib"]).resolve(), Path(__file__).resolve().parents[1])


@dataclass
class Source:
    """One value of --code."""

    text: str  # As it was given, without the name.
    path: Path  # A file or a folder.
    name: str | None  # The `:Name`.

    @property
    def file(self) -> Path | None:
        """The file that is imported for it. A package's `__init__` is none: it may import anything."""
        return None if self.path.is_dir() else self.path

    @property
    def tree(self) -> Path:
        """The folder in which its siblings are looked for. Of what is installed, only its package counts."""
        if self.path.is_dir() and not (self.path / "__init__.py").is_file():
            return self.path
        file = self.file or self.path / "__init__.py"
        home = home_of(file)
        top = home / file.relative_to(home).parts[0]
        if top.name == "ray" and top.is_dir():
            return self.path
        return top if home.name in _INSTALLED else home


class Layout:
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.roots: list[Path] = []  # For the front of sys.path.
        self._foreign = {Path(entry).resolve() for entry in sys.path if entry != os.getcwd()}
        for source in sources:
            root = home_of(source.file or source.path / "__init__.py")
            layouts = [root / "src", root] if not source.file and (root / "src").is_dir() else [root]
            if (root / "src" / "__init__.py").is_file():
                layouts = [root]
            self.roots += [item for item in layouts if item not in self.roots and item.name not in _INSTALLED]
        self._trees = [source.tree for source in sources]

    def owns(self, path: Path) -> bool:
        """Return whether a file is the user's: in a named tree, or reached by the code's own sys.path edits."""
        path = path.resolve()
        if any(source.path == path for source in self.sources):
            return True
        for tree in self._trees:
            if _is_within(path, tree) and not _INSTALLED.intersection(path.relative_to(tree).parts):
                return not any(_is_within(path, item) and _is_within(item, tree) for item in _NEVER_THE_USERS)
        if _INSTALLED.intersection(path.parts) or any(_is_within(path, item) for item in _NEVER_THE_USERS):
            return False
        home = home_of(path)
        return home not in self._foreign and any(Path(entry).resolve() == home for entry in sys.path)

    def shown(self, path: Path) -> str:
        """Return a file's path within the project, which says nothing of this machine."""
        holders = [root for root in self.roots if root in path.parents]
        root = min(holders, key=lambda item: len(item.parts), default=home_of(path))
        return path.relative_to(root).as_posix()

    def argument(self, path: Path) -> str:
        """Return a file's path as the user would give it to --code."""
        for source in self.sources:
            if source.path == path:
                return source.text
            if source.path in path.parents and os.path.isdir(source.text):
                return os.path.join(source.text, path.relative_to(source.path))
        return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)

    def folder_with(self, top: str, importer: Path) -> Path | None:
        """Return the nearest folder around a file from which `import top` works, within its project."""
        home = home_of(importer)
        around = [home, *home.parents]
        marked = (item for item in around[:4] if any((item / mark).exists() for mark in _PROJECT_MARKS))
        bounds = [home, *self._trees, next(marked, home)]
        for folder in around:
            is_inside = any(_is_within(folder, bound) for bound in bounds)
            if (is_inside and module_in(folder, [top])) or folder / top in importer.parents:
                return folder
        return None

    def named_files(self) -> list[Path]:
        """Return the files that --code names, and those in the folders that it names."""
        files: list[Path] = []
        for source in self.sources:
            found = [source.file] if source.file else _python_files(source.path)
            if found is None:
                raise Refusal(
                    "too-large",
                    f"--code {source.text} holds more than {MOST_FILES} Python files or {MOST_FOLDERS} folders. "
                    "Name the package or the file that defines the model. --code may be repeated.",
                )
            files += found
        return list(dict.fromkeys(files))

    def sibling_files(self) -> list[Path]:
        """Return the files in the trees around what --code names. Of a huge tree, only the nearest count."""
        files: list[Path] = []
        for source in self.sources:
            if source.tree.is_dir():
                files += _python_files(source.tree) or sorted(source.path.parent.glob("*.py"))[:MOST_FILES]
        return list(dict.fromkeys(files))


def home_of(file: Path) -> Path:
    """Return the folder that holds a file's outermost package, or else the file."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def module_in(folder: Path, parts: Sequence[str]) -> Path | None:
    """Return the file of the module with this name below a folder, or a namespace package's folder."""
    place = folder.joinpath(*parts)
    files = [place / "__init__.py", *([place.with_name(f"{place.name}.py")] if parts else [])]
    for file in files:
        if os.path.isfile(file):
            return file.resolve()
    has_code = os.path.isdir(place) and (any(place.glob("*.py")) or any(place.glob("*/*.py")))
    return place if has_code else None


def _is_within(path: Path, folder: Path) -> bool:
    return path.parts[: len(folder.parts)] == folder.parts


def _python_files(tree: Path) -> list[Path] | None:
    """Return a tree's Python files, outside hidden folders, environments and checkpoints. None if too many."""
    files: list[Path] = []
    for count, (folder, folders, names) in enumerate(os.walk(tree)):
        if count and any(mark in names or mark in folders for mark in _FOREIGN_MARKS):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _SKIPPED)
        found = (Path(folder, name) for name in sorted(names) if name.endswith(".py") and name[0] != ".")
        files += [file.resolve() for file in found if os.path.isfile(file)]
        if len(files) > MOST_FILES or count > MOST_FOLDERS:
            return None
    return files
