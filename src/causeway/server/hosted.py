"""A user's own handler, behind the routes that take any payload."""

import copy
import inspect
import logging
import re
from dataclasses import replace
from typing import Any

import fastapi
from fastapi import Response

from causeway.base.errors import RequestError
from causeway.handlers.loading import Called
from causeway.protocols import endpoints, vertex
from causeway.protocols.base import Incoming, Json, Protocol, Route
from causeway.protocols.shapes import Shape
from causeway.server.metrics import Metrics
from causeway.server.settings import Settings
from causeway.server.wire import json_response
from causeway.server.workers import Lane

logger = logging.getLogger("causeway")


class _Body(Shape):
    inputs: Any = None


def protocol() -> Protocol:
    """The runtime's routes, SageMaker's and Vertex AI's."""
    first = replace(endpoints.PROTOCOL.routes[0], body=_Body, event=None)
    paths = dict.fromkeys([*endpoints.PATHS, "/invocations"])
    (predict,) = vertex.protocol().routes
    routes = [replace(first, path=path) for path in paths if path != predict.path]
    return replace(endpoints.PROTOCOL, routes=[*routes, replace(predict, reply=Any)])


def _reads_instances(handler: Called) -> bool:
    """The runtime gives Vertex's whole body to a handler, so some are written for that."""
    try:
        return bool(re.search("[\"']instances[\"']", inspect.getsource(type(handler))))
    except (OSError, TypeError):
        return False


class Host:
    """Calls it on a worker thread: by default one call at a time, as its author assumed."""

    def __init__(self, handler: Called, settings: Settings) -> None:
        self._handler = handler
        self._reads_instances = _reads_instances(handler)
        self.settings = settings
        self._threads = Lane(settings.handler_threads, settings.max_queue)
        self.metrics = Metrics(lambda: self._threads.waiting, lambda: self._threads.running)

    def check_health(self) -> None:
        """A user's handler has no health to report beyond having loaded."""

    async def respond(self, route: Route, incoming: Incoming, http: fastapi.Request) -> Response:
        payload = endpoints.payload_of(incoming)
        has_instances = route.answer is vertex.predict and "instances" in payload
        work = self._each if has_instances and not self._reads_instances else self._handler
        return await self._threads.run(http, self._call, work, payload)

    def _each(self, body: Json) -> Json:
        instances, shared = vertex.read_instances(body, self.settings)
        common = {"parameters": shared} if shared else {}
        return {"predictions": [self._handler(copy.deepcopy(common) | one) for one in instances]}

    def _call(self, work: Called, body: Json) -> Response:
        try:
            return json_response(work(body))
        except Exception as error:  # the runtime answers any with 400 and its message
            logger.debug("the handler raised", exc_info=True)
            raise RequestError(str(error).encode(errors="replace").decode()) from None
