"""Real unpickling, which runs what a file names. Only what a sampler can do without is left out."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .release import lookup, replace

# Python 3.7 reads protocol 5 with the backport that importing Ray has loaded.
_PICKLE: Any = sys.modules.get("pickle5", pickle)
# They point into a cluster that is gone, and RLlib's own restore dies on them.
_HANDLES = ("_actor_handle_deserializer", "_object_ref_deserializer", "_deserialization_helper")


def _compiled_code(*fields: Any) -> types.CodeType:
    """Return a pickled function's code. Its fields differ between versions of Python."""
    try:
        return types.CodeType(*fields)
    except TypeError:
        raise Refusal(
            "code-failed",
            f"The checkpoint holds functions from another Python than this {sys.version_info[0]}."
            f"{sys.version_info[1]}, so RLlib can't restore it here. Name the training environment with "
            "--python PATH, or one with the same versions of Python and Ray.",
        ) from None


class Loader:
    def __init__(self) -> None:
        self.absent: set[str] = set()  # Names that did not import, such as the environment's class.
        self._loading = False

    def stand_in_for_rllibs_pickle(self) -> None:
        """Make RLlib's `restore_from_path` unpickle as this does, while it still chooses the files."""
        tolerant = types.SimpleNamespace(load=lambda file: self.bytes(file.read()))
        replace(lookup("utils.checkpoints"), "pickle", tolerant)

    def file(self, path: Path) -> Any:
        if not path.suffix.startswith(".msgp"):
            return self.bytes(path.read_bytes())
        msgpack = lookup("utils.checkpoints:try_import_msgpack")(error=True)
        return msgpack.loads(path.read_bytes(), strict_map_key=False)

    def bytes(self, data: Any) -> Any:
        stand_in = self._stand_in

        def import_or_stand_in(module: str) -> Any:
            """Return a module that a pickled function uses."""
            try:
                return importlib.import_module(module)
            except ImportError:
                return type("Absent", (), {"__getattr__": lambda _, name: stand_in(module, name)})()

        class Unpickler(_PICKLE.Unpickler):  # type: ignore[misc]
            def find_class(self, module: str, name: str) -> Any:
                if module.startswith("ray.") and name.endswith(_HANDLES):
                    return lambda *_: None
                if module.startswith("ray.cloudpickle") and name == "subimport":
                    return import_or_stand_in
                if module.startswith("ray.cloudpickle") and name == "_builtin_type":
                    named = super().find_class(module, name)
                    return lambda kind: _compiled_code if kind == "CodeType" else named(kind)
                try:
                    return super().find_class(module, name)
                except (ImportError, AttributeError):
                    return stand_in(module, name)

        self._loading = True
        try:
            return Unpickler(io.BytesIO(data)).load()
        finally:
            self._loading = False

    def _stand_in(self, module: str, name: str) -> type:
        """Return a class that can be unpickled, and that refuses to be used afterwards."""
        self.absent.add(f"{module}.{name}")

        def only_while_loading(*_: Any, **__: Any) -> None:
            if not self._loading:
                raise Refusal(
                    "needs-code",
                    f"RLlib's sampler needs {module}.{name}, which does not import. Give its file with "
                    "--code, or name the training environment with --python PATH.",
                )

        members = dict.fromkeys(("__init__", "__call__"), only_while_loading)
        ignored = {"__setstate__": lambda *_: None, "__new__": lambda kind, *_, **__: object.__new__(kind)}
        return type(name.rpartition(".")[2], (), {**members, **ignored, "__module__": module})
