"""Importing the FILE or MODULE of an environment. `project/` imports what --code names."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from .errors import Refusal


def import_source(source: str) -> ModuleType | None:
    """Import a .py file or a module. Return None if there is neither.

    A file keeps its own name, by which pickles find it.
    """
    importlib.invalidate_caches()
    if source.endswith(".py"):
        file = Path(os.path.abspath(Path(source).expanduser()))
        return _import_file(file) if file.is_file() else None
    try:
        return importlib.import_module(source) if all(source.split(".")) else None
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            return None
        raise


def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None) or "Python itself"
        if os.path.realpath(found) != os.path.realpath(path):
            raise Refusal(
                "bad-argument", f"The module name {name!r} is taken by {found}. Rename {str(path)!r}."
            )
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not the spec's loader, which would leave a __pycache__ folder.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
