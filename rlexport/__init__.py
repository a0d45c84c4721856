"""Convert RLlib checkpoints to portable artifacts, and run them without Ray.

The names here are the whole public API. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

if _TYPE_CHECKING:
    from rlexport.exporter.convert import convert as convert
    from rlexport.formats.artifact import Artifact as Artifact
    from rlexport.formats.errors import Error as Error
    from rlexport.runtime.local import load as load
    from rlexport.runtime.policy import Decision as Decision
    from rlexport.runtime.policy import Episode as Episode
    from rlexport.runtime.policy import Policy as Policy

# Imported on first use, so that `load` never pays for the exporter or the server.
_HOMES = {
    "Artifact": "formats.artifact",
    "Decision": "runtime.policy",
    "Episode": "runtime.policy",
    "Error": "formats.errors",
    "Policy": "runtime.policy",
    "convert": "exporter.convert",
    "load": "runtime.local",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlexport' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"rlexport.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
