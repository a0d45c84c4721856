"""Importing the user's code: what --code names, and the FILE:NAME or MODULE:NAME of an environment."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import Refusal


def import_code(code: str, *, needs_tensorflow: bool = True) -> tuple[ModuleType, str | None]:
    """Import `FILE[:Name]` or `MODULE[:Name]`, and return the module and that name."""
    source, colon, name = code.rpartition(":")
    if not (colon and name.isidentifier()):
        source, name = code, ""
    sys.path.append(os.getcwd())
    _guard_ray({} if needs_tensorflow else {"RLLIB_TEST_NO_TF_IMPORT": "1"})
    module = import_source(source, in_package=True)
    if module is None:
        raise Refusal("not-found", f"--code {source!r} is neither a .py file nor a module that imports.")
    if name and not callable(getattr(module, name, None)):
        found = ", ".join(item.__name__ for item in defined_in(module)) or "none"
        raise Refusal("not-found", f"{source} has no class or function {name}. It defines: {found}.")
    return module, name or None


def defined_in(module: ModuleType) -> list[Any]:
    """Return the classes and functions that a module itself defines."""
    items = (item for item in vars(module).values() if inspect.isclass(item) or inspect.isfunction(item))
    return list(dict.fromkeys(item for item in items if item.__module__ == module.__name__))


def import_source(source: str, *, in_package: bool) -> ModuleType | None:
    """Import a .py file or a module. Return None if there is neither.

    With `in_package`, a file is imported as a part of the package around it, so that it can import relatively,
    and a package's folder may be named. Otherwise a file keeps its own name, by which pickles find it.
    """
    importlib.invalidate_caches()
    path = Path(source).expanduser()
    if in_package and (path / "__init__.py").is_file():
        return _import_file(path.resolve() / "__init__.py", in_package)
    if source.endswith(".py"):
        file = path.resolve() if in_package else Path(os.path.abspath(path))
        return _import_file(file, in_package) if file.is_file() else None
    try:
        return importlib.import_module(source) if all(source.split(".")) else None
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            return None
        raise


def _import_file(path: Path, in_package: bool) -> ModuleType:
    root, parts = path.parent, [] if in_package and path.stem == "__init__" else [path.stem]
    while in_package and (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path or in_package:
        sys.path.insert(0, str(root))
    if str(path.parent) not in sys.path:  # Its neighbours import as when it is run.
        sys.path.append(str(path.parent))
    name = ".".join(parts)
    if not in_package and name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None) or "Python itself"
        if os.path.realpath(found) != os.path.realpath(path):
            raise Refusal(
                "bad-argument", f"The module name {name!r} is taken by {found}. Rename {str(path)!r}."
            )
        return sys.modules[name]
    if in_package and not (parts and all(map(str.isidentifier, parts)) and parts[0] not in sys.modules):
        name = "_user_code"
    elif len(parts) > 1:
        return importlib.import_module(name)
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


def _guard_ray(environment: dict[str, str]) -> None:
    """Disarm `ray.init` as soon as something imports Ray. Code that needs no Ray doesn't pay for it.

    `environment` holds only while Ray's modules import, so the user's own `try_import_tf` still works.
    """
    plain_import = builtins.__import__

    def guarded_import(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] != "ray":
            return plain_import(name, *arguments, **options)
        added = {key: value for key, value in environment.items() if key not in os.environ}
        os.environ.update(added)
        try:
            module = plain_import(name, *arguments, **options)
        finally:
            for key in added:
                os.environ.pop(key, None)
        for owner in ("ray", "ray.worker", "ray._private.worker"):
            if "init" in getattr(sys.modules.get(owner), "__dict__", ()):
                vars(sys.modules[owner])["init"] = _refuse_cluster
        return module

    builtins.__import__ = guarded_import


def _refuse_cluster(*_: Any, **__: Any) -> None:
    frames = traceback.extract_stack()[:-1]
    caller = [frame for frame in frames if frame.name == "<module>"][-1]
    raise Refusal(
        "code-failed",
        f"The code would start Ray, from {caller.filename}, line {caller.lineno}. "
        'Put training under `if __name__ == "__main__":`, or move the model to a file of its own.',
    )
