"""Importing what --code names, and finding classes in it."""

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

from ..exchange import Refusal


def import_code(code: str, *, needs_tensorflow: bool = True) -> tuple[ModuleType, str | None]:
    """The module of `FILE[:Name]` or `MODULE[:Name]`, and that name."""
    source, colon, name = code.rpartition(":")
    if not (colon and name.isidentifier()):
        source, name = code, ""
    sys.path.append(os.getcwd())
    _guard_ray({} if needs_tensorflow else {"RLLIB_TEST_NO_TF_IMPORT": "1"})
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".py":
        module = _import_file(path.resolve())
    elif (path / "__init__.py").is_file():
        module = _import_file(path.resolve() / "__init__.py")
    elif not source.endswith(".py") and _is_module(source):
        module = importlib.import_module(source)
    else:
        raise Refusal("not-found", f"--code {source!r} is neither a .py file nor a module that imports.")
    if name and not callable(getattr(module, name, None)):
        found = ", ".join(item.__name__ for item in defined_in(module)) or "none"
        raise Refusal("not-found", f"{source} has no class or function {name}. It defines: {found}.")
    return module, name or None


def defined_in(module: ModuleType) -> list[Any]:
    """Its own classes and functions."""
    items = (item for item in vars(module).values() if inspect.isclass(item) or inspect.isfunction(item))
    return list(dict.fromkeys(item for item in items if item.__module__ == module.__name__))


def descends_from(item: Any, *bases: str) -> bool:
    """By the base's name, so that nothing need be imported to ask."""
    return inspect.isclass(item) and any(base.__name__ in bases for base in item.__mro__)


def find_class(request: dict[str, Any], module: ModuleType, base: str, recorded: str | None) -> Any:
    """The user's subclass of `base` that the checkpoint calls `recorded`.

    Neither :Name nor being the only candidate counts where the policies have different classes.
    """
    named = getattr(module, request["name"] or "", None)
    if request["has_one_model"] and descends_from(named, base):
        return named
    known = _registered(base, recorded or "") or getattr(module, (recorded or "").rpartition(".")[2], None)
    if descends_from(known, base):
        return known
    every = [item for item in vars(module).values() if descends_from(item, base)]
    own = [item for item in every if item in defined_in(module)]
    candidates = own or [item for item in every if not item.__module__.startswith("ray.")]
    if len(candidates) == 1 and request["has_one_model"] and "." not in (recorded or ""):
        return candidates[0]
    wanted = f"the checkpoint's {recorded!r}" if recorded else "the policy's"
    if not candidates:
        raise Refusal("needs-code", f"{request['code']} has no {base} subclass, so none is {wanted}.")
    one_policy = "" if request["has_one_model"] else ", with --policy for one policy at a time"
    raise Refusal(
        "needs-code",
        f"{request['code']} has {', '.join(item.__name__ for item in candidates)}, and nothing says which is "
        f"{wanted}. Choose with --code {request['code']}:Name{one_policy}.",
    )


def _registered(base: str, name: str) -> Any:
    from ray.tune import registry

    category = {"ModelV2": registry.RLLIB_MODEL, "ActionDistribution": registry.RLLIB_ACTION_DIST}.get(base)
    known = category and registry._global_registry.contains(category, name)
    return registry._global_registry.get(category, name) if known else None


def _is_module(name: str) -> bool:
    parts = name.split(".")
    return all(map(str.isidentifier, parts)) and all(
        importlib.util.find_spec(".".join(parts[: at + 1])) for at in range(len(parts))
    )


def _import_file(path: Path) -> ModuleType:
    """Its neighbours import as when it is run, and as a part of its package it can import relatively."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))
    is_importable = all(map(str.isidentifier, parts)) and parts[0] not in sys.modules
    name = ".".join(parts) if is_importable else "_user_code"
    if "." in name:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(
        compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module)
    )  # Leaves no __pycache__.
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
