"""The usual POST /act, answered without ASGI, whose task for each request takes longer than a small network.

The single steps that arrive in one turn of the event loop are checked as one batch and run as one. A request that
is unusual or wrong in any way is left to the app, so that each refusal has one source.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import httptools
from msgspec import UNSET
from starlette.types import Scope

from rlexport.errors import Error
from rlexport.formats.bounded import PIECE_BYTES
from rlexport.formats.state import State
from rlexport.runtime.runner import StepBatch, StepResult, overflow_error, overflowed_rows
from rlexport.server.http.act import echoed, encode_reply, is_binary, read_request
from rlexport.server.http.guards import Guard
from rlexport.server.http.messages import error_body, read_request_id, status_of
from rlexport.server.inference.request import ActRequest
from rlexport.server.inference.step import find_current_step, prepare_steps, recorded_row, step_reply
from rlexport.server.model import ServedPolicy
from rlexport.server.recorder import Row
from rlexport.server.service import NAMES_KEY, REQUEST_ID_KEY, Service

REQUEST_LINE = b"POST /act HTTP/1.1\r\n"
MAX_HEAD_BYTES = 2**12
_UNUSUAL = {b"content-encoding", b"expect", b"origin", b"transfer-encoding", b"upgrade"}


class Head(NamedTuple):
    body_bytes: int
    binary: bool
    request_id: bytes | None


class Caller(Protocol):
    """A connection, which has one request here at a time."""

    scope: Scope
    started: float

    def answer(self, status: int, binary: bool, body: bytes, request_id: bytes | None) -> None: ...

    def leave_to_app(self) -> None: ...


_Step = tuple[Caller, Head, ActRequest, State]


class FastPath:
    def __init__(self, service: Service) -> None:
        self.service, self._guard = service, Guard(service.options)
        self.vary = (
            b"vary: Origin\r\n" if service.options.cors_origin else b""
        )  # As the app's CORS layer says.
        self._waiting: dict[tuple[ServedPolicy, bool, bool], list[_Step]] = {}
        # A client's heads differ in little but the body's length, and the guard's verdict depends on nothing else.
        self.read_head: Callable[[bytes], Head | None] = lru_cache(1024)(self._read_head)

    def _read_head(self, head: bytes) -> Head | None:
        found = _Headers()
        parser = httptools.HttpRequestParser(found)
        try:
            parser.feed_data(head)
            self._guard.check({"headers": found.headers}, "/act")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, Error):
            return None
        headers = dict(found.headers)
        if not (found.are_whole and parser.should_keep_alive() and _UNUSUAL.isdisjoint(headers)):
            return None
        length = int(headers.get(b"content-length", 0))
        is_small = 0 < length <= min(PIECE_BYTES, self.service.options.max_body)
        return Head(length, is_binary(headers), read_request_id(headers)) if is_small else None

    def take(self, caller: Caller, body: bytes, head: Head) -> bool:
        """Return whether the request is a single step of a current version. If so, the caller will hear of it."""
        try:
            request = read_request(body, head.binary)
            found = find_current_step(self.service.repository, request)
        except Exception:
            return False
        if found is None:
            return False
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._submit)
        kind = found[0], bool(request.explore), request.wants_value
        self._waiting.setdefault(kind, []).append((caller, head, request, found[1]))
        return True

    def _submit(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for (policy, _, _), steps in waiting.items():
            most = policy.batcher.largest_batch
            for start in range(0, len(steps), most):
                self._submit_batch(policy, steps[start : start + most])

    def _submit_batch(self, policy: ServedPolicy, steps: list[_Step]) -> None:
        try:
            batch = prepare_steps(policy.runner, [step[2] for step in steps], [step[3] for step in steps])
            policy.batcher.submit(batch, partial(self._answer, policy, steps, batch))
        except Exception:
            if len(steps) == 1:
                steps[0][0].leave_to_app()
            else:  # So that one client's mistakes don't slow the others down.
                self._submit_batch(policy, steps[: len(steps) // 2])
                self._submit_batch(policy, steps[len(steps) // 2 :])

    def _answer(
        self, policy: ServedPolicy, steps: list[_Step], batch: StepBatch, result: StepResult | Exception
    ) -> None:
        if isinstance(result, Exception):
            for caller, *_ in steps:
                caller.leave_to_app()
            return
        overflowed, count, recorder = overflowed_rows(result), self.service.count, self.service.recorder
        recorded: list[Row | None] = [None] * len(steps)
        for row, (caller, (_, binary, header_id), request, state) in enumerate(steps):
            request_id = header_id.decode(errors="replace") if header_id else None
            if request.request_id is not None:
                request_id = str(request.request_id)
            if row in overflowed:
                status, binary, reply = status_of(overflow_error()), False, error_body(overflow_error())
            else:
                status, reply = 200, step_reply(policy, request, result, row)
                if recorder:
                    noted = recorded[row] = recorded_row(recorder, request, state, request_id)
                    state = noted.state or state
                if request.state is not UNSET:
                    reply["state"] = policy.runner.states.encode(result.next_state(state, row))
            if request_id is not None:
                reply |= echoed(request)
            caller.scope[NAMES_KEY], caller.scope[REQUEST_ID_KEY] = policy.names, request_id
            count(caller.scope, "/act", status, caller.started)
            caller.answer(status, binary, encode_reply(reply, binary), header_id)
        if recorder:
            recorder.add(policy, batch, result, recorded)


class _Headers:
    """Collects a request's headers as uvicorn does."""

    def __init__(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.are_whole = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.are_whole = True
