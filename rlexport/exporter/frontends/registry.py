"""The list of frontends, and what each must offer. A frontend is a module that turns one kind of source into IR."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlexport.errors import Error, brief
from rlexport.exporter.graph.ir import ArtifactIR
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.spec import PolicySpec, Source

# Asked in this order. RLlib's takes any path, and says what it found there if that is no checkpoint.
FRONTENDS = ("keras", "rllib.frontend")


class Inspection(NamedTuple):
    """What a source holds, and what converting each policy with no options would give."""

    source: Source
    policies: dict[str, PolicySpec]
    refusals: dict[str, Error]


class Frontend(Protocol):
    """A source is a local Path, or a live object that the user passed to `convert`."""

    def detect(self, source: object) -> bool:
        """Return whether the source is this frontend's. It is asked on every conversion, so it must be quick."""

    def inspect(self, source: Path) -> Inspection: ...

    def load(self, source: Any, options: ConvertOptions) -> ArtifactIR: ...


def find_frontend(source: object) -> Frontend:
    for name in FRONTENDS:
        frontend: Frontend = import_module(f"{__package__}.{name}")
        if frontend.detect(source):
            return frontend
    raise Error("bad-argument", f"Expected a checkpoint's path or a Keras model, but got {brief(source)}.")
