"""The protocol of Text Generation Inference."""

from collections.abc import AsyncIterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

import causeway
from causeway.base.errors import CausewayError, RequestError, must_be
from causeway.base.validation import Integer, Value
from causeway.handlers.details import details, finish_reason, token_json
from causeway.handlers.payload import Payload
from causeway.server import openapi as api
from causeway.server.gateway import Gateway, Run
from causeway.server.refusals import Wording, status_of
from causeway.server.wire import EventStream, json_response, read_object
from causeway.service.parameters import MOST_ALTERNATIVES, Parameters
from causeway.service.request import Request
from causeway.service.results import Completion, Token
from causeway.text.detokenizer import spans
from causeway.text.prompts import Chat, Prompt

PATHS = ("/generate", "/generate_stream", "/info", "/tokenize", "/chat_tokenize")
_DEFAULTS = Parameters(do_sample=False, top_k=0)
_NO_TOKEN = Token(0, "", 0.0, special=True)  # every event has one, even that of an empty reply

ERROR = api.record(error=api.TEXT, error_type=api.TEXT)
_TOKEN = api.record(id=api.WHOLE, text=api.TEXT, logprob=api.nullable(api.NUMBER))
_ENDING = {"finish_reason": api.TEXT, "generated_tokens": api.WHOLE, "seed": api.WHOLE}
_DETAILS = api.record(None, **_ENDING, prefill=api.array(_TOKEN), tokens=api.array(_TOKEN))
REPLY = api.record({"details": _DETAILS}, generated_text=api.TEXT)
EVENT = api.record(
    index=api.WHOLE,
    token=_TOKEN,
    top_tokens=api.array(_TOKEN),
    generated_text=api.nullable(api.TEXT),
    details=api.nullable(api.record(None, **_ENDING, input_length=api.WHOLE)),
)
_SPANS = api.array(api.record(id=api.WHOLE, text=api.TEXT, start=api.WHOLE, stop=api.WHOLE))


class Extras(Value):
    best_of: Integer = Field(
        default=1,
        ge=1,
        title="a whole number, 1 or more",
        description="Sample this many replies, and return the likeliest per token.",
    )
    stream: bool = Field(default=False, title="true or false")


def body_schema() -> api.Schema:
    parameters = api.record(api.parameters() | api.fields(Extras))
    return api.record({"parameters": api.nullable(parameters)}, inputs=api.TEXT)


def wording(error: CausewayError) -> tuple[int, dict[str, Any]]:
    status = status_of(error, invalid=422, failed=424)
    kind = {429: "overloaded", 424: "generation", 500: "generation", 503: "healthcheck"}
    return status, {"error": str(error), "error_type": kind.get(status, "validation")}


def parse(body: object) -> tuple[Request, Extras]:
    payload = Payload.parse(body, Extras, lenient=False)
    if not isinstance(payload.inputs, str):
        raise must_be("inputs", "a string", payload.inputs)
    parameters, extras = payload.parameters, payload.extras
    assert isinstance(extras, Extras)
    if (parameters.num_return_sequences or 1) > 1:
        raise RequestError("this route gives one reply: use best_of, or POST / for n of them", "n")
    return Request((payload.inputs,), parameters, _DEFAULTS, keep_stop=True), extras


async def generate(
    gateway: Gateway, request: Request, best_of: int, http: fastapi.Request
) -> tuple[dict[str, Any], Completion]:
    asked = request.parameters.wants_details
    if best_of > 1:
        request = request.overriding(num_return_sequences=best_of, details=True)
    replies = [reply.raise_error() for reply in await gateway.complete(request, http)]
    best, *others = sorted(replies, key=lambda r: -fmean([t.logprob or 0 for t in r.tokens] or [0]))
    reply: dict[str, Any] = {"generated_text": best.text}
    if asked:
        reply["details"] = details(best)
    if asked and others:
        sequences = [{"generated_text": other.text, **details(other)} for other in others]
        reply["details"]["best_of_sequences"] = sequences
    return reply, best


async def respond(
    gateway: Gateway, body: object, http: fastapi.Request, streams: bool = False
) -> Response:
    request, extras = parse(body)
    if streams or extras.stream:
        if extras.best_of > 1:
            raise RequestError("best_of cannot be streamed: leave out one of the two", "best_of")
        return await stream(gateway, request, http, wording)
    reply, best = await generate(gateway, request, extras.best_of, http)
    headers = {
        "x-compute-time": f"{best.seconds:.3f}",  # in seconds, but the next two in milliseconds
        "x-queue-time": f"{best.queued_seconds * 1000:.0f}",
        "x-inference-time": f"{(best.seconds - best.queued_seconds) * 1000:.0f}",
        "x-prompt-tokens": str(best.prompt_length),
        "x-generated-tokens": str(len(best.tokens)),
    }
    return json_response(reply, headers=headers)


async def stream(
    gateway: Gateway, request: Request, http: fastapi.Request, words: Wording
) -> Response:
    if len(request.prompts) * request.samples > 1 or request.parameters.decoder_input_details:
        raise RequestError(
            "a stream carries the new tokens of one reply: leave out stream, or else the list of "
            "inputs, n and decoder_input_details",
            "stream",
        )
    run = await gateway.start(request.overriding(details=True), http, streaming=True)
    return EventStream(_events(run), words)


async def _events(run: Run) -> AsyncIterator[dict[str, Any]]:
    """A token's text is what it adds to the reply, so that the texts add up to the whole."""
    index = 0
    async for delta in run.deltas():
        index += 1
        token, ending = delta.token or _NO_TOKEN, delta.completion
        shown = replace(token, text=delta.text, special=token.special and not delta.text)
        event = {
            "index": index,
            "token": token_json(shown),
            "generated_text": None,
            "details": None,
        }
        event["top_tokens"] = [token_json(other) for other in token.alternatives]
        if ending:
            event["generated_text"] = ending.raise_error().text
            event["details"] = {
                "finish_reason": finish_reason(ending),
                "generated_tokens": len(ending.tokens),
                "input_length": ending.prompt_length,
                "seed": ending.seed,
            }
        yield event


def router(gateway: Gateway) -> APIRouter:
    routes, service, settings = APIRouter(tags=["TGI"]), gateway.service, gateway.settings

    def tokenize(prompt: Prompt, parameters: Parameters) -> tuple[str, list[dict[str, Any]]]:
        text, tokens = service.prompter.spell(prompt, parameters.chat_template_kwargs or {})
        placed = zip(tokens, spans(service.vocabulary, tokens, text), strict=True)
        found = [{"id": t, "text": text[a:b], "start": a, "stop": b} for t, (a, b) in placed]
        return text, found[-(parameters.truncate or 0) :]

    @routes.post("/generate", **api.describe(REPLY, ERROR, body_schema(), EVENT))
    async def generate_whole(http: fastapi.Request) -> Response:
        return await respond(gateway, await read_object(http, settings), http)

    @routes.post("/generate_stream", **api.describe(api.ANY, ERROR, body_schema(), EVENT))
    async def generate_stream(http: fastapi.Request) -> Response:
        return await respond(gateway, await read_object(http, settings), http, streams=True)

    @routes.post("/tokenize", **api.describe(_SPANS, ERROR, body_schema()))
    async def tokenize_text(http: fastapi.Request) -> Response:
        request, _ = parse(await read_object(http, settings))
        _, found = await run_in_threadpool(tokenize, request.prompts[0], request.parameters)
        return json_response(found)

    templated = api.record(tokenize_response=_SPANS, templated_text=api.TEXT)

    @routes.post(
        "/chat_tokenize", **api.describe(templated, ERROR, api.record(messages=api.MESSAGES))
    )
    async def tokenize_chat(http: fastapi.Request) -> Response:
        payload = Payload.parse(await read_object(http, settings), Extras, lenient=False)
        chat = Chat.parse(payload.messages)
        text, found = await run_in_threadpool(tokenize, chat, payload.parameters)
        return json_response({"tokenize_response": found, "templated_text": text})

    @routes.get("/info", **api.describe(api.record(model_id=api.TEXT, version=api.TEXT), ERROR))
    async def info() -> Response:
        folder = service.checkpoint.folder
        facts = {
            "model_id": service.public_name,
            "model_sha": folder.path.name if folder.on_hub else None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": settings.max_queue,
            "max_best_of": settings.max_n,
            "max_stop_sequences": settings.max_stop_strings,
            "max_top_n_tokens": MOST_ALTERNATIVES,
            "max_input_tokens": service.capacity.context - 1,
            "max_total_tokens": service.capacity.context,
            "max_client_batch_size": settings.max_prompts,
            "router": "causeway",
            "version": causeway.__version__,
        }
        return json_response(facts)

    return routes
