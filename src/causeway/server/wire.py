"""Bodies in, and JSON or server-sent events out."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from causeway.base import jsonio
from causeway.base.errors import CausewayError, RequestError, must_be
from causeway.protocols.base import Json
from causeway.protocols.refusals import ClientGone, ErrorFormat, Refusal, over_limit
from causeway.server.settings import Settings
from causeway.server.workers import LARGE_BODY, workers_of

shutting_down = threading.Event()


async def read_object(http: Request, settings: Settings) -> dict[str, Any]:
    """The body as a JSON object, whatever its content type says."""
    most = int(settings.max_body_bytes)
    body = bytearray()

    def check(size: int) -> None:
        if size > most:
            raise Refusal(
                413, over_limit("the body's size", f"at least {size}", most, "max_body_bytes")
            )

    check(int(http.headers.get("content-length", 0)))
    try:
        async for piece in http.stream():
            body += piece
            check(len(body))
            workers_of(http).count(http, piece)
    except ClientDisconnect:
        raise ClientGone from None
    if len(body) <= LARGE_BODY:  # a thread would take longer to wake
        return _parse(bytes(body), settings.max_json_depth)
    return await workers_of(http).run(http, _parse, bytes(body), settings.max_json_depth)


def _parse(body: bytes, deepest: int) -> dict[str, Any]:
    too_deep = over_limit("the body's depth", f"at least {deepest + 1}", deepest, "max_json_depth")
    value = jsonio.loads(body, "the body", too_deep)
    if not isinstance(value, dict):
        raise must_be("the body", "a JSON object", value)
    level: list[Any] = [value]
    for _ in range(deepest):
        inside = (
            item for box in level for item in (box.values() if isinstance(box, dict) else box)
        )
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return value
    raise RequestError(too_deep)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(jsonio.dumps(value), status, headers, "application/json")


def error_response(error: CausewayError, error_format: ErrorFormat) -> Response:
    status, body = error_format(error)
    extra = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
    return json_response(body, status, extra.get(status))


def shutdown_refusal(cancelled: asyncio.CancelledError) -> Refusal:
    """uvicorn cancels the requests that outlast its deadline. Other cancellations pass on."""
    if not shutting_down.is_set():
        raise cancelled
    return Refusal(503, "the server shut down before the reply was finished: send it again")


class EventStream(StreamingResponse):
    """An error after the first event arrives as an event too. `closing` follows a whole stream."""

    def __init__(
        self, events: AsyncIterator[Json], error_format: ErrorFormat, closing: bytes, named: bool
    ) -> None:
        async def frames() -> AsyncIterator[bytes]:
            try:
                async for event in events:
                    yield _frame(event, named)
                yield closing
            except (CausewayError, asyncio.CancelledError) as error:
                refusal = error if isinstance(error, CausewayError) else shutdown_refusal(error)
                self.status_code, body = error_format(refusal)
                yield _frame(body, named)

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames(), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # the gateway watches for a client that leaves
        scope["state"]["status"] = self.status_code


def _frame(event: Json, named: bool) -> bytes:
    data = jsonio.dumps(event)
    if not data.isascii():  # some clients break lines at these too
        for char in "\x85\u2028\u2029":
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    name = f"event: {event['type']}\n" if named else ""
    return name.encode() + b"data: " + data + b"\n\n"
