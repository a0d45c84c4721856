"""Who may make a request: the API key, and keeping other sites' pages out."""

import base64
import hashlib
import hmac
import ipaddress
from functools import lru_cache

from starlette.types import Scope

from rlexport.errors import Error, brief
from rlexport.server.options import ServerOptions

_HEALTH = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})


class Guard:
    def __init__(self, options: ServerOptions) -> None:
        self._key = None if options.api_key is None else _digest(options.api_key.encode())
        self._origins = {origin.encode() for origin in options.cors_origin}
        self._hosts = options.allow_host if options.allow_host or options.checks_host else None

    def check(self, scope: Scope, path: str) -> None:
        if path in _HEALTH:
            return
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost")
        if self._hosts is not None and not _is_own_host(host, self._hosts):
            # A site can point its own name at this address, and its pages then count as the same origin.
            raise Error(
                "forbidden",
                f"This server does not answer to the name {_shown(host)}. If it should, add --allow-host.",
            )
        if b"origin" in headers or b"sec-fetch-site" in headers:
            self._check_page(headers, host)
        if self._key is not None and not hmac.compare_digest(_digest(_offered_key(headers)), self._key):
            raise Error("unauthorized", "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")

    def _check_page(self, headers: dict[bytes, bytes], host: bytes) -> None:
        origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
        if site == b"same-origin" or b"*" in self._origins or origin in self._origins:
            return
        if origin is None and (site == b"none" or headers.get(b"sec-fetch-mode") == b"navigate"):
            return  # An address that was typed, or a link that was followed.
        if origin is None or origin.partition(b"://")[2].lower() != host.lower():
            raise Error(
                "forbidden",
                f"Requests from the page of {_shown(origin) if origin else 'another site'} are refused. "
                "To allow them, start the server with --cors-origin.",
            )


@lru_cache(maxsize=64)
def _is_own_host(header: bytes, allowed: tuple[str, ...]) -> bool:
    text = header.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rstrip(".") in ("localhost", *allowed)
    return True


def _offered_key(headers: dict[bytes, bytes]) -> bytes:
    if b"x-api-key" in headers:
        return headers[b"x-api-key"]
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip() if scheme.lower() == b"bearer" else b""


def _digest(key: bytes) -> bytes:
    """Hash a key.

    Comparing hashes hides the key's length too.
    """
    return hashlib.sha256(key).digest()


def _shown(header: bytes) -> str:
    return brief(header.decode("latin-1"))
