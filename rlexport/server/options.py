"""The options of `rlexport serve`. Ray Serve shares those of the app."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from rlexport.errors import Error, brief
from rlexport.options import Options, option, read_size
from rlexport.runtime.options import EngineOptions
from rlexport.storage.paths import as_url

_LEAST_RECORD_BYTES = 1000


@dataclass(frozen=True, repr=False)  # No repr, since it holds the key.
class ServerOptions(Options):
    """The options of the ASGI app."""

    paths: tuple[Path, ...]  # Artifacts and model folders.
    engine: EngineOptions = EngineOptions(device="auto")
    name: str | None = option(
        None,
        "The model's name, where the only PATH is one model. By default, its folder's.",
        "NAME",
        has_variable=True,
    )
    strict: bool = option(False, "Refuse an artifact that rests on an assumption.", has_variable=True)
    poll: float = option(
        1, "How often to look for new artifacts. 0 never does.", "SECONDS", low=0, has_variable=True
    )
    keep: int = option(1, "Earlier versions of a model that stay loaded.", "N", low=0, has_variable=True)
    same_spaces: bool = option(
        False, "Hold back a new version whose spaces differ, until the pin names it.", has_variable=True
    )
    record: str | None = option(None, "Write what is served to this folder.", "DIR", has_variable=True)
    record_share: float = option(
        1, "The share of episodes that are recorded.", "SHARE", low=0, high=1, has_variable=True
    )
    record_limit: str = option(
        "1GiB", "The most that a recording takes. Its oldest steps make room.", "SIZE", has_variable=True
    )
    api_key: str | None = option(
        None,
        "Require this key. Prefer the variable: others can read a command line.",
        "KEY",
        has_variable=True,
    )
    cors_origin: tuple[str, ...] = option(
        None, "Let this site's pages call the server. Repeatable.", "URL", repeatable=True, has_variable=True
    )
    allow_host: tuple[str, ...] = option(
        None,
        "A name by which clients reach the server. Repeatable.",
        "NAME",
        repeatable=True,
        has_variable=True,
    )
    max_body: int = option(8 * 2**20, "The largest request.", "BYTES", low=1, has_variable=True)
    max_batch: int = option(1024, "Observations in one request.", "N", low=1, has_variable=True)
    max_queue: int = option(4096, "Observations waiting for a policy.", "N", low=1, has_variable=True)
    access_log: bool = option(False, "Log every request.", has_variable=True)
    checks_host: bool = False  # Whether to refuse other hosts' names even without `allow_host`.
    cores: int | None = None  # This process's share, where several workers divide them.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is not None and not self.api_key.strip():
            raise Error("bad-argument", "The API key is empty. Give one, or unset RLEXPORT_API_KEY.")
        if self.name is not None and not (
            0 < len(self.name) <= 255 and self.name.isprintable() and "/" not in self.name
        ):
            raise Error("bad-argument", f"--name takes a name without a slash, not {brief(self.name)}.")
        if self.name is not None and len(self.paths) > 1:
            raise Error("bad-argument", "--name is for one model, and there are several paths.")
        if self.record is not None and (not self.record or as_url(self.record)):
            raise Error("bad-argument", "--record takes a local folder.")
        if self.record_bytes < _LEAST_RECORD_BYTES:
            raise Error(
                "bad-argument",
                f"--record-limit takes a size from 1kB up, such as 500MB or 2GiB, not {brief(self.record_limit)}.",
            )
        self.set(
            api_key=self.api_key and self.api_key.strip(),
            cors_origin=tuple(map(_read_origin, _split(self.cors_origin))),
            allow_host=tuple(name.lower() for name in _split(self.allow_host)),
        )

    @property
    def record_bytes(self) -> int:
        return read_size(self.record_limit) or 0


@dataclass(frozen=True)
class ProcessOptions(Options):
    """The options of the processes that run the app."""

    host: str = option("127.0.0.1", "The address to listen on.", "ADDRESS", has_variable=True)
    port: int = option(8000, "0 takes a free one.", "PORT", low=0, high=65535, has_variable=True)
    workers: int = option(
        1, "Processes that share the port, each with its own models.", "N", low=1, has_variable=True
    )
    timeout: float = option(
        30,
        "How long a client may take to send a request or read a reply.",
        "SECONDS",
        low=0.1,
        high=3600,
        has_variable=True,
    )
    drain: float = option(3, "How long to go on after SIGTERM.", "SECONDS", low=0, has_variable=True)
    log_format: Literal["text", "json"] = option("text", "The form of a line, on stderr.", has_variable=True)
    log_level: Literal["info", "warning", "error"] = option(
        "info", "The least that is logged.", has_variable=True
    )


def _read_origin(text: str) -> str:
    parts = urlsplit(text.lower())
    if text != "*" and not (parts.scheme and parts.netloc and parts.path in ("", "/")):
        raise Error(
            "bad-argument", f"--cors-origin takes a site such as https://example.com, not {brief(text)}."
        )
    return text if text == "*" else f"{parts.scheme}://{parts.netloc}"


def _split(values: str | tuple[str, ...] | None) -> list[str]:
    texts = [values] if isinstance(values, str) else values or ()
    return [item for text in texts for item in text.replace(",", " ").split()]
