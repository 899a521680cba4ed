"""The protocol of the Inference Endpoints runtime: a handler behind `POST /`."""

import re
from typing import Any

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from causeway.base.errors import CausewayError, RequestError
from causeway.base.validation import Value, validate
from causeway.handlers.base import GeneratingHandler, Handler
from causeway.server import openapi as api
from causeway.server import tgi
from causeway.server.gateway import Gateway
from causeway.server.refusals import status_of
from causeway.server.settings import Settings
from causeway.server.wire import large_json_response, read_object

_TEXTS = ("stop", "stop_sequences", "stop_strings", "adapter_id")
ERROR = api.record(error=api.TEXT)


class Delivery(Value):
    stream: bool = Field(default=False, title="true or false", description="Send TGI's events.")


def wording(error: CausewayError) -> tuple[int, dict[str, Any]]:
    return status_of(error, invalid=400, failed=400), {"error": str(error)}


def body_schema() -> api.Schema:
    parameters = api.parameters() | api.fields(Delivery)
    prompts = {"inputs": api.either(api.PROMPTS, api.MESSAGES), "messages": api.MESSAGES}
    return api.record(prompts | {"parameters": api.nullable(api.record(parameters))} | parameters)


async def read_payload(http: fastapi.Request, settings: Settings) -> dict[str, Any]:
    """Query parameters stand in for absent `parameters`, converted as the runtime converts them."""
    body = await read_object(http, settings)
    if http.query_params and "parameters" not in body:
        switches = {"true": True, "false": False}
        body["parameters"] = {
            name: int(text)
            if re.fullmatch("0|[1-9][0-9]{0,19}", text) and name not in _TEXTS
            else switches.get(text, text)
            for name, text in http.query_params.items()
        }
    return body


def _wants_stream(body: dict[str, Any]) -> bool:
    """Takes the key out, since it is the server's and not the handler's."""
    inner, stream = body.get("parameters"), body.pop("stream", None)
    if isinstance(inner, dict) and (own := inner.pop("stream", None)) is not None:
        stream = own
    return validate(Delivery, {"stream": stream}, "parameter").stream


def router(gateway: Gateway, handler: Handler) -> APIRouter:
    routes = APIRouter(tags=["Inference Endpoints"])
    described = api.describe(api.ANY, ERROR, body_schema(), tgi.EVENT)

    @routes.post("/", **described)
    @routes.post("/predict", **described)
    async def predict(http: fastapi.Request) -> Response:
        """The reply of the handler that `--handler` names."""
        body = await read_payload(http, gateway.settings)
        if not _wants_stream(body):
            reply = await gateway.exchange(handler._exchange(body), http)
            return await large_json_response(reply)
        if not isinstance(handler, GeneratingHandler):
            raise RequestError(
                "this handler generates nothing to stream: leave out stream", "stream"
            )
        request = await run_in_threadpool(handler._streamed, body)
        return await tgi.stream(gateway, request, http, tgi.wording)

    return routes
