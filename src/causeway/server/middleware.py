"""Middleware: a request id, the API key check, errors in the protocol's format, and a log line."""

import asyncio
import hashlib
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from causeway.base.errors import CausewayError
from causeway.protocols.refusals import ErrorFormat, Refusal
from causeway.server.gateway import Backend
from causeway.server.origins import check_origin
from causeway.server.wire import error_response, shutdown_refusal

logger = logging.getLogger("causeway")


def _route(scope: Scope) -> str:
    """The path, less any prefix that the application is mounted under."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        backend: Backend,
        open_paths: Collection[str],
        error_format_for: Callable[[str], ErrorFormat],
    ) -> None:
        self._app = app
        self._backend = backend
        self._open_paths = open_paths
        self._error_format_for = error_format_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        state = scope.setdefault("state", {})
        state.update(id=secrets.token_hex(8), status=None, closers=[], sequences=[], pins={})
        state.update(departure=None, body_bytes=0, body_memory=0, is_unread=False)
        state["error_format"] = self._error_format_for(_route(scope))

        def drop(task: "asyncio.Task[Any]") -> None:
            state["is_unread"] = True
            task.cancel()

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", state["id"].encode())]
            patience, task = self._backend.settings.unread_seconds, asyncio.current_task()
            assert task is not None
            timer = task.get_loop().call_later(patience, drop, task)
            try:
                await send(message)
            finally:
                timer.cancel()

        try:
            self._check_access(scope)
            await self._app(scope, receive, stamp)
        except (Exception, asyncio.CancelledError) as error:
            if state["is_unread"]:
                logger.warning("request %s is dropped, as its client stopped reading", state["id"])
                state["status"] = 499
                return None
            if isinstance(error, asyncio.CancelledError):
                error = shutdown_refusal(error)
            elif not isinstance(error, CausewayError):
                logger.exception("request %s failed", state["id"])
                error = Refusal(500, f"the server failed: its log has request {state['id']}")
            if state["status"] is None:
                await error_response(error, state["error_format"])(scope, receive, stamp)
        finally:
            for close in state.pop("closers"):
                close()
            self._record(scope, time.perf_counter() - began)

    def _is_open(self, scope: Scope) -> bool:
        return scope["method"] in ("GET", "HEAD") and _route(scope) in self._open_paths

    def _check_access(self, scope: Scope) -> None:
        key = self._backend.settings.api_key
        if self._is_open(scope):
            return None
        if key is None:
            return check_origin(scope, self._backend.settings)
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        if not any(offered):
            raise Refusal(401, "the API key is missing: send it as 'Authorization: Bearer KEY'")
        # Compared as digests, so that not even the key's length shows in the time taken.
        wanted = hashlib.sha256(key.encode()).digest()
        digests = (hashlib.sha256(given.encode("latin-1")).digest() for given in offered)
        if not any(hmac.compare_digest(digest, wanted) for digest in digests):
            raise Refusal(
                401, "the API key is wrong: send the one that the server was started with"
            )

    def _record(self, scope: Scope, seconds: float) -> None:
        state = scope["state"]
        status = scope["state"]["status"] or 499
        self._backend.metrics.count_request(getattr(scope.get("route"), "path", "other"), status)
        sequences = state.pop("sequences")
        prompt = sum(sequence.params.prompt_length for sequence in sequences)
        logger.log(
            logging.DEBUG if self._is_open(scope) and status == 200 else logging.INFO,
            "%s %s %s %d %.0f ms, %d + %d tokens%s",
            state["id"],
            scope["method"],
            quote(scope["path"][:200]),
            status,
            seconds * 1000,
            prompt,
            sum(sequence.generated for sequence in sequences),
            "".join(f", adapter {quote(name)}" for name in state.pop("pins") if name),
        )
