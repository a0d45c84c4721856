"""The options of `rlexport verify --against`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlexport.exporter.options import flatten_settings
from rlexport.options import Options, option


@dataclass(frozen=True)
class VerifyOptions(Options):
    """How to ask RLlib. Once made, `settings` has dotted keys."""

    python: str | None = option(None, "The training environment's Python, for --against.", "PATH")
    code: str | None = option(None, "The file or module that defines a custom model. It is run.", "FILE")
    settings: Mapping[str, Any] = option(
        None,
        "RLlib config that the checkpoint lacks. Repeatable.",
        "KEY=VALUE",
        flag="--set",
        repeatable=True,
    )
    episodes: int = option(4, "Episodes for each policy.", "N", low=1, high=1000)
    seed: int = option(0, "What the episodes are drawn from.", "N", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set(settings=flatten_settings(self.settings or {}))
