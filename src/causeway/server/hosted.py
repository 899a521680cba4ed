"""A user's own handler, behind the Inference Endpoints routes and no others."""

import logging
from typing import Any

import anyio
import fastapi
from fastapi import APIRouter, Response

from causeway.base.errors import RequestError
from causeway.handlers.loading import Called
from causeway.server import endpoints
from causeway.server import openapi as api
from causeway.server.metrics import Metrics
from causeway.server.refusals import queue_full
from causeway.server.settings import Settings
from causeway.server.wire import json_response

logger = logging.getLogger("causeway")


class Host:
    """Calls it on a worker thread: by default one call at a time, as its author assumed."""

    def __init__(self, handler: Called, settings: Settings) -> None:
        self._handler, self.settings = handler, settings
        self._threads = anyio.CapacityLimiter(settings.handler_threads)
        self.metrics = Metrics(self._queued, lambda: self._threads.borrowed_tokens)

    def check_health(self) -> None:
        """It has loaded, which is all that can be known of it."""

    def router(self) -> APIRouter:
        routes = APIRouter(tags=["Inference Endpoints"])
        described = api.describe(api.ANY, endpoints.ERROR, api.record({"inputs": api.ANY}))

        @routes.post("/", **described)
        @routes.post("/predict", **described)
        async def predict(http: fastapi.Request) -> Response:
            body = await endpoints.read_payload(http, self.settings)
            if self._queued() >= self.settings.max_queue:
                raise queue_full(self.settings.max_queue)
            return await anyio.to_thread.run_sync(self._call, body, limiter=self._threads)

        return routes

    def _queued(self) -> int:
        return self._threads.statistics().tasks_waiting

    def _call(self, body: dict[str, Any]) -> Response:
        try:
            return json_response(self._handler(body))
        except Exception as error:  # the runtime answers any with 400 and its message
            logger.debug("the handler raised", exc_info=True)
            raise RequestError(str(error).encode(errors="replace").decode()) from None
