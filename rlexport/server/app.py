"""The ASGI app: guards and metrics around /act, /ws and FastAPI's routes."""

from functools import partial
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import rlexport
from rlexport.errors import Error, brief
from rlexport.server.http import status as status_routes
from rlexport.server.http.act import answer_act, answer_socket
from rlexport.server.http.guards import Guard
from rlexport.server.http.messages import (
    REQUEST_ID_HEADER,
    as_error,
    error_body,
    error_response,
    json_response,
    read_request_id,
)
from rlexport.server.http.openapi import openapi_document
from rlexport.server.kserve import routes as kserve_routes
from rlexport.server.options import ServerOptions
from rlexport.server.page import routes as page_routes
from rlexport.server.reports import Reporter
from rlexport.server.service import REQUEST_ID_KEY, Service


def create_app(options: ServerOptions, reporter: Reporter | None = None) -> "App":
    """Load and warm the models. The app's lifespan follows their folders."""
    return App(Service(options, reporter))


class App:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._guard = Guard(service.options)
        self._routes = _routes(service)
        self._entry: ASGIApp = self._dispatch
        if origins := service.options.cors_origin:
            self._entry = CORSMiddleware(
                self._dispatch,
                origins,
                ["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["retry-after", "x-request-id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._entry(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await (self._socket if scope["type"] == "websocket" else self._routes)(scope, receive, send)
            return
        start, path, status, route = perf_counter(), _own_path(scope), 200, "other"
        if request_id := read_request_id(dict(scope["headers"])):
            scope[REQUEST_ID_KEY], send = (
                request_id.decode(errors="replace"),
                partial(_echo, request_id, send),
            )
        try:
            self._guard.check(scope, path)
            if path == "/act" and scope["method"] == "POST":
                route = path
                status = await answer_act(self.service, scope, receive, send)
            else:
                status = await self._route(scope, receive, send)
                route = getattr(scope.get("route"), "path", route)
        except Exception as error:
            response = error_response(as_error(error))
            status = response.status_code
            await response(scope, receive, send)
        self.service.count(scope, route, status, start)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> int:
        status = 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._routes(scope, receive, noting_status)
        except Exception:  # Starlette raises it again after `_on_error` has logged and answered it.
            return 500
        return status

    async def _socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, path = perf_counter(), _own_path(scope)
        try:
            self._guard.check(scope, path)
            if path != "/ws":
                raise Error("not-found", "The WebSocket is at /ws.")
        except Error as error:
            response = error_response(error)
            self.service.count(scope, "/ws", response.status_code, start)
            await receive()
            if "websocket.http.response" in scope.get("extensions", {}):
                # The server adds these.
                del response.headers["content-length"], response.headers["content-type"]
                await response(scope, receive, send)
            else:
                await send({"type": "websocket.close", "code": 1008})
        else:
            await answer_socket(self.service, scope, receive, send)


async def _echo(request_id: bytes, send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message = {**message, "headers": [*message["headers"], (REQUEST_ID_HEADER, request_id)]}
    await send(message)


def _routes(service: Service) -> FastAPI:
    api = FastAPI(
        title="rlexport",
        version=rlexport.__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=lambda _: service.running(),
    )
    api.state.service = service
    api.openapi = partial(openapi_document, api, service)  # type: ignore[method-assign]
    for kind in (Error, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(kind, _on_error)
    api.include_router(status_routes.router)
    api.include_router(kserve_routes.router)
    api.include_router(page_routes.router)
    return api


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = Error("bad-argument", f"The request is not valid: {brief(error.errors()[0]['msg'])}.")
    if not isinstance(error, HTTPException):
        return error_response(as_error(error))
    path = _own_path(request.scope)
    if error.status_code == 404 and path != "/act":
        return error_response(
            Error("not-found", f"There is nothing at {brief(path)}. /docs lists the routes.")
        )
    headers = {"allow": "POST"} if path == "/act" else error.headers
    refusal = Error("bad-request", f"{brief(path)} does not take {request.method}. /docs lists the routes.")
    return json_response(error_body(refusal), 405, headers)


def _own_path(scope: Scope) -> str:
    """Return the request's path without the prefix under which the app is mounted."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "").rstrip("/"))
