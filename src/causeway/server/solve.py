"""`POST /solve`: the math handler, whichever handler answers `POST /`."""

import fastapi
from fastapi import APIRouter, Response

from causeway.handlers.math import MathHandler
from causeway.math.solving import Method
from causeway.server import endpoints
from causeway.server import openapi as api
from causeway.server.gateway import Gateway
from causeway.server.wire import json_response, read_object


def router(gateway: Gateway, handler: MathHandler) -> APIRouter:
    routes, maybe = APIRouter(tags=["Math"]), api.nullable
    reply = api.record(answer=api.TEXT, final_answer=maybe(api.TEXT), confidence=maybe(api.NUMBER))
    body = api.record(
        api.parameters() | api.fields(Method), inputs=api.either(api.TEXT, api.array(api.TEXT))
    )

    @routes.post(
        "/solve", **api.describe(api.either(reply, api.array(reply)), endpoints.ERROR, body)
    )
    async def solve(http: fastapi.Request) -> Response:
        """A solution, its votes and its confidence."""
        payload = await read_object(http, gateway.settings)
        return json_response(await gateway.exchange(handler._exchange(payload), http))

    return routes
