"""`POST /score`."""

import fastapi
from fastapi import APIRouter, Response

from causeway.handlers.score import ScoreHandler
from causeway.scoring import Scoring
from causeway.server import endpoints
from causeway.server import openapi as api
from causeway.server.gateway import Gateway
from causeway.server.wire import large_json_response, read_object


def router(gateway: Gateway, handler: ScoreHandler) -> APIRouter:
    routes, maybe = APIRouter(tags=["Scoring"]), api.nullable(api.NUMBER)
    token = api.record(
        id=api.WHOLE, text=api.TEXT, start=api.WHOLE, end=api.WHOLE, logprob=maybe, rank=maybe
    )
    reply = api.record(
        logprob=api.NUMBER, perplexity=maybe, bits_per_byte=maybe, tokens=api.array(token)
    )
    body = api.record(api.fields(Scoring) | {"context": api.PROMPTS}, inputs=api.PROMPTS)

    @routes.post(
        "/score", **api.describe(api.either(reply, api.array(reply)), endpoints.ERROR, body)
    )
    async def score(http: fastapi.Request) -> Response:
        """The log-probability of each token of a text, or of each text in a list."""
        payload = await read_object(http, gateway.settings)
        return await large_json_response(await gateway.exchange(handler._exchange(payload), http))

    return routes
