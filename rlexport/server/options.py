"""What a server is told."""

from dataclasses import dataclass, field
from pathlib import Path

from rlexport.runtime.engines.base import EngineOptions


@dataclass(frozen=True)
class Settings:
    """For the ASGI app."""

    paths: tuple[Path, ...]  # Artifacts and model folders.
    engine: EngineOptions = field(default_factory=EngineOptions)
    strict: bool = False
    poll: float = 1.0  # Seconds between looks at the folders; 0 for never.
    keep: int = 1  # Earlier versions of each model that stay loaded.
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] | None = None  # Names besides localhost and addresses; None for any.
    max_body: int = 8 * 2**20
    max_batch: int = 1024
    max_queue: int = 4096
    access_log: bool = False
    cores: int | None = None  # This process's share, where several workers divide them.
    metrics_folder: Path | None = None  # Where several workers pool their metrics.


@dataclass(frozen=True)
class ProcessSettings:
    """For the processes that run the app."""

    host: str
    port: int
    workers: int
    timeout: float
    drain: float
    log_format: str
    log_level: str
