"""Where a server is, and what gets a caller in."""

import math
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from rlexport.errors import Error, brief

_SCHEMES = ("http", "https", "ws", "wss")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    root: str  # The host, the port and any path that a proxy puts in front.
    api_key: str | None = field(repr=False)
    timeout: float

    @classmethod
    def parse(cls, url: str, api_key: str | None, timeout: float) -> Self:
        try:
            parts = urlsplit(url.strip())
            host = parts.hostname if parts.scheme in _SCHEMES and parts.port != 0 else None
        except (ValueError, AttributeError):
            host = None
        if not host:
            raise Error(
                "bad-argument",
                "Expected a server's URL, such as http://127.0.0.1:8000 or ws://127.0.0.1:8000, "
                f"but got {brief(str(url).rpartition('@')[2])}.",
            )
        if "@" in parts.netloc or parts.query:
            raise Error("bad-argument", "The URL takes no password or query. Pass `api_key` and `model`.")
        if api_key is not None:
            api_key = api_key.strip() if isinstance(api_key, str) else ""  # A key file ends with a newline.
            if not api_key or not api_key.isprintable():
                raise Error("bad-argument", "api_key must be one line of text, or None.")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise Error("bad-argument", f"timeout must be a number of seconds above 0, not {brief(timeout)}.")
        path = parts.path.rstrip("/").removesuffix("/act").removesuffix("/ws")
        return cls(parts.scheme, host, parts.netloc + path, api_key, timeout)

    def url(self, protocol: str, path: str) -> str:
        """Return the URL of a path.

        `protocol` is "http" or "ws".
        """
        return f"{protocol}{'s' if self.scheme in ('https', 'wss') else ''}://{self.root}{path}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def is_local(self) -> bool:
        """A proxy from the environment would look for these on its own machine."""
        return self.host in ("localhost", "127.0.0.1", "::1", "0.0.0.0")

    def unreachable(self, cause: Exception) -> Error:
        return Error(
            "io",
            f"No answer from {self.scheme}://{self.root}: {brief(str(cause) or type(cause).__name__, 200)}. "
            "Check the address, and that `rlexport serve` runs there.",
        )

    def protocol_error(self, found: str) -> Error:
        return Error(
            "io", f"{self.scheme}://{self.root} does not answer as an rlexport server does: {found}."
        )
