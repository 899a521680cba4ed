"""OpenAI's protocol: chat and completions."""

import time

import fastapi
from fastapi import APIRouter, Response

from causeway.server import openapi as api
from causeway.server.gateway import Gateway
from causeway.server.openai import schemas
from causeway.server.openai.calls import Call, wording
from causeway.server.openai.chat import ChatCall
from causeway.server.openai.completions import CompletionCall
from causeway.server.refusals import Refusal
from causeway.server.wire import EventStream, json_response, read_object

__all__ = ["ChatCall", "CompletionCall", "respond", "router", "wording"]


async def respond(gateway: Gateway, call: Call, http: fastapi.Request) -> Response:
    run = await gateway.start(call.request, http, call.streams)
    if not call.streams:
        return json_response(call.reply(await run.completions()))
    chunks = (chunk async for delta in run.deltas() for chunk in call.chunks(delta, run.generation))
    return EventStream(chunks, wording, closing=b"data: [DONE]\n\n")


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"])
    service, name = gateway.service, gateway.service.public_name
    card = {"object": "model", "created": int(time.time()), "owned_by": "causeway"}
    models = {model: {"id": model, **card} for model in (name, *service.checkpoint.adapter_numbers)}

    @routes.post("/chat/completions", **schemas.chat())
    async def chat_completions(http: fastapi.Request) -> Response:
        body = await read_object(http, gateway.settings)
        return await respond(gateway, ChatCall(body, service), http)

    @routes.post("/completions", **schemas.completions())
    async def complete(http: fastapi.Request) -> Response:
        body = await read_object(http, gateway.settings)
        return await respond(gateway, CompletionCall(body, service), http)

    @routes.get("/models", **api.describe(api.record(data=api.array(schemas.MODEL)), schemas.ERROR))
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(models.values())})

    @routes.get("/models/{model:path}", **api.describe(schemas.MODEL, schemas.ERROR))
    async def get_model(model: str) -> Response:
        if model not in models:
            raise Refusal(404, f"there is no such model: use one of {', '.join(models)}", "model")
        return json_response(models[model])

    return routes
