"""A user's own handler, behind the Inference Endpoints routes and no others."""

import logging
from dataclasses import replace
from typing import Any

import anyio
import fastapi
from fastapi import Response

from causeway.base.errors import RequestError
from causeway.handlers.loading import Called
from causeway.protocols import endpoints
from causeway.protocols.base import Incoming, Route
from causeway.protocols.refusals import queue_full
from causeway.protocols.shapes import Shape
from causeway.server.metrics import Metrics
from causeway.server.settings import Settings
from causeway.server.wire import json_response

logger = logging.getLogger("causeway")


class _Body(Shape):
    inputs: Any = None


PROTOCOL = replace(
    endpoints.PROTOCOL,
    routes=[replace(route, body=_Body, event=None) for route in endpoints.PROTOCOL.routes],
)


class Host:
    """Calls it on a worker thread: by default one call at a time, as its author assumed."""

    def __init__(self, handler: Called, settings: Settings) -> None:
        self._handler = handler
        self.settings = settings
        self._threads = anyio.CapacityLimiter(settings.handler_threads)
        self.metrics = Metrics(self._queued, lambda: self._threads.borrowed_tokens)

    def check_health(self) -> None:
        """A user's handler has no health to report beyond having loaded."""

    async def respond(self, route: Route, incoming: Incoming, http: fastapi.Request) -> Response:
        if self._queued() >= self.settings.max_queue:
            raise queue_full(self.settings.max_queue)
        payload = endpoints.payload_of(incoming)
        return await anyio.to_thread.run_sync(self._call, payload, limiter=self._threads)

    def _queued(self) -> int:
        return self._threads.statistics().tasks_waiting

    def _call(self, body: dict[str, Any]) -> Response:
        try:
            return json_response(self._handler(body))
        except Exception as error:  # the runtime answers any with 400 and its message
            logger.debug("the handler raised", exc_info=True)
            raise RequestError(str(error).encode(errors="replace").decode()) from None
