"""SageMaker's one route, which takes any of three bodies."""

import fastapi
from fastapi import APIRouter, Response

from causeway.server import openai, tgi
from causeway.server import openapi as api
from causeway.server.gateway import Gateway
from causeway.server.openai import schemas
from causeway.server.wire import json_response, read_object

PATH = "/invocations"


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["SageMaker"])
    bodies = api.either(
        tgi.body_schema(), api.record(messages=api.MESSAGES), api.record(prompt=api.PROMPTS)
    )

    @routes.post(
        PATH, **api.describe(api.ANY, api.either(tgi.ERROR, schemas.ERROR), bodies, api.ANY)
    )
    async def invoke(http: fastapi.Request) -> Response:
        """A body with `messages` or `prompt` is OpenAI's. Any other is TGI's, with a list reply."""
        body = await read_object(http, gateway.settings)
        for key, kind in (("messages", openai.ChatCall), ("prompt", openai.CompletionCall)):
            if key in body:
                http.state.wording = openai.wording
                return await openai.respond(gateway, kind(body, gateway.service), http)
        request, extras = tgi.parse(body)
        if extras.stream:
            return await tgi.respond(gateway, body, http)
        reply, _ = await tgi.generate(gateway, request, extras.best_of, http)
        return json_response([reply])

    return routes
