"""Vertex AI's prediction route: instances in, predictions out."""

import asyncio
import os
from typing import Any

import fastapi
from fastapi import APIRouter, Response

from causeway.base.errors import RequestError, must_be
from causeway.server import openapi as api
from causeway.server import tgi
from causeway.server.gateway import Gateway
from causeway.server.openai import ChatCall
from causeway.server.wire import json_response, read_object
from causeway.service.inputs import is_list_of


def predict_path() -> str:
    return os.environ.get("AIP_PREDICT_ROUTE") or "/vertex"


def health_paths() -> list[str]:
    return [path] if (path := os.environ.get("AIP_HEALTH_ROUTE")) else []


def router(gateway: Gateway) -> APIRouter:
    routes = APIRouter(tags=["Vertex AI"])
    instance = api.either(tgi.body_schema(), api.record(messages=api.MESSAGES))
    body_schema = api.record(
        {"parameters": api.record(api.parameters())}, instances=api.array(instance)
    )

    async def predict_one(instance: dict[str, Any], http: fastapi.Request) -> str:
        if "messages" in instance:
            own = instance.pop("parameters", None) or {}
            if not isinstance(own, dict):
                raise must_be("parameters", "an object", own)
            instance.pop("@requestFormat", None)  # Vertex's own mark of a chat
            call = ChatCall(instance | own, gateway.service)
            request, best_of, streams = call.request, 1, call.streams
        else:
            request, extras = tgi.parse(instance)
            best_of, streams = extras.best_of, extras.stream
        if streams or request.samples > 1 or request.parameters.wants_details:
            raise RequestError("a prediction is one text: leave out stream, n and details")
        return (await tgi.generate(gateway, request, best_of, http))[1].text

    predictions = api.record(predictions=api.array(api.TEXT))

    @routes.post(predict_path(), **api.describe(predictions, tgi.ERROR, body_schema))
    async def predict(http: fastapi.Request) -> Response:
        """The body's own `parameters` apply to every instance that does not set them."""
        body = await read_object(http, gateway.settings)
        instances, shared = body.get("instances"), body.get("parameters") or {}
        if not isinstance(instances, list) or not is_list_of(instances, dict):
            raise must_be("instances", "a non-empty list of objects", instances)
        if not isinstance(shared, dict):
            raise must_be("parameters", "an object", shared)
        gateway.check_limit("the number of instances", len(instances), "max_prompts")
        tasks = [asyncio.create_task(predict_one(shared | one, http)) for one in instances]
        try:
            return json_response({"predictions": await asyncio.gather(*tasks)})
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    return routes
