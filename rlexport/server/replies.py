"""Replies, and the status of each error."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from rlexport.formats.codecs import encode_json
from rlexport.formats.errors import Error

log = logging.getLogger("rlexport")

_STATUS = {
    "bad-request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not-found": 404,
    "gone": 409,
    "too-large": 413,
    "internal": 500,
    "busy": 503,
    "no-device": 503,
}
_HEADERS = {
    # Basic makes a browser ask for the key.
    401: {"www-authenticate": 'Basic realm="rlexport: the API key is the password", charset="UTF-8"'},
    503: {"retry-after": "1"},
}


def status_of(error: Error) -> int:
    return _STATUS.get(error.code, 422)


def as_error(error: Exception) -> Error:
    """What a client may be told. Anything unexpected goes to the log alone."""
    if isinstance(error, Error):
        return error
    log.error("A request failed", exc_info=error)
    return Error("internal", "The server failed on this request. Its log says why.")


def error_body(error: Error) -> dict[str, str]:
    return {"error": error.message, "code": error.code}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def error_response(error: Error) -> Response:
    status = status_of(error)
    return json_response(error_body(error), status, _HEADERS.get(status))
