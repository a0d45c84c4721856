"""The options of `rlexport verify --against`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlexport.exporter.options import code_sources, flatten_settings
from rlexport.options import Options, option


@dataclass(frozen=True)
class VerifyOptions(Options):
    """How to ask RLlib. Once made, `settings` has dotted keys."""

    python: str | None = option(None, "The training environment's Python, for --against.", "PATH")
    code: Sequence[str] | None = option(None, "As for convert.", "PATH", repeatable=True)
    wrappers: str | None = option(None, "As for convert, for an artifact with wrappers folded in.", "ENV")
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
        self.set(code=code_sources(self.code), settings=flatten_settings(self.settings or {}))
