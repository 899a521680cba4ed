"""The protocol of Text Generation Inference."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import causeway
from causeway.base.errors import CausewayError, RequestError, must_be
from causeway.base.validation import Integer, Value, option
from causeway.handlers.details import details, finish_reason, token_json
from causeway.handlers.payload import Payload
from causeway.protocols.base import Answer, Context, Incoming, Json, Protocol, Route, Stream, Whole
from causeway.protocols.refusals import status_of
from causeway.protocols.shapes import CHAT, TEXT, Message, Shape, WrittenParameters
from causeway.service.exchange import Exchange
from causeway.service.generation import Generation
from causeway.service.parameters import MOST_ALTERNATIVES, Parameters
from causeway.service.request import Request
from causeway.service.results import Completion, Delta, Token
from causeway.text.detokenizer import spans
from causeway.text.prompts import Chat, Prompt, Prompter

_DEFAULTS = Parameters(do_sample=False, top_k=0)
_FILTERS_OFF = {"temperature": 1, "top_k": -1, "top_p": 1, "typical_p": 1}
_NO_TOKEN = Token(0, "", 0.0, special=True)  # every event has one, even that of an empty reply


class Extras(Value):
    best_of: Integer = option(
        1, "Sample this many replies, and return the likeliest per token.", ge=1
    )
    stream: bool = False


class _AllParameters(WrittenParameters, Extras):
    pass


class Body(Shape):
    inputs: str
    parameters: _AllParameters | None = None


class ChatBody(Shape):
    messages: list[Message]


class _Token(Shape):
    id: int
    text: str
    logprob: float | None


class _Ending(Shape):
    finish_reason: str
    generated_tokens: int
    seed: int


class _Details(_Ending):
    prefill: list[_Token]
    tokens: list[_Token]


class _Reply(Shape):
    generated_text: str
    details: _Details | None = None


class _StreamDetails(_Ending):
    input_length: int


class Event(Shape):
    index: int
    token: _Token
    top_tokens: list[_Token]
    generated_text: str | None
    details: _StreamDetails | None


class _Span(Shape):
    id: int
    text: str
    start: int
    stop: int


class _Templated(Shape):
    tokenize_response: list[_Span]
    templated_text: str


class _Info(Shape):
    model_id: str
    version: str


class Error(Shape):
    error: str
    error_type: str


def error_format(error: CausewayError) -> tuple[int, Json]:
    status = status_of(error, invalid=422, failed=424)
    kind = {429: "overloaded", 424: "generation", 500: "generation", 503: "healthcheck"}
    return status, {"error": str(error), "error_type": kind.get(status, "validation")}


def parse(body: object) -> tuple[Request, Extras]:
    payload = Payload.parse(body, Extras, lenient=False)
    if not isinstance(payload.inputs, str):
        raise must_be("inputs", "a string", payload.inputs)
    parameters = payload.parameters
    extras = payload.extras
    assert isinstance(extras, Extras)
    if (parameters.num_return_sequences or 1) > 1:
        raise RequestError("this route gives one reply: use best_of, or POST / for n of them", "n")
    return as_tgi_would(Request((payload.inputs,), parameters)), extras


def as_tgi_would(request: Request) -> Request:
    """A filter that is not neutral samples, even beside `do_sample: false`."""
    given = request.parameters.given()
    if any(given.get(name, off) not in (off, 0) for name, off in _FILTERS_OFF.items()):
        request = request.overriding(do_sample=True)
    return replace(request, defaults=_DEFAULTS, keep_stop=True)


def best_first(request: Request, best_of: int) -> Exchange[list[Completion]]:
    if best_of > 1:
        request = request.overriding(num_return_sequences=best_of, details=True)
    replies = [reply.raise_error() for reply in (yield request)]
    return sorted(replies, key=lambda r: -fmean([t.logprob or 0 for t in r.tokens] or [0]))


def _whole(request: Request, best_of: int, in_list: bool, with_reason: bool) -> Exchange[Whole]:
    best, *others = yield from best_first(request, best_of)
    reply: Json = {"generated_text": best.text}
    if with_reason:
        reply["finish_reason"] = best.finish_reason
    if request.parameters.wants_details:
        reply["details"] = details(best)
        if others:
            sequences = [{"generated_text": other.text, **details(other)} for other in others]
            reply["details"]["best_of_sequences"] = sequences
    headers = {
        "x-compute-time": f"{best.seconds:.3f}",  # in seconds, but the next two in milliseconds
        "x-queue-time": f"{best.queued_seconds * 1000:.0f}",
        "x-inference-time": f"{(best.seconds - best.queued_seconds) * 1000:.0f}",
        "x-prompt-tokens": str(best.prompt_length),
        "x-generated-tokens": str(len(best.tokens)),
    }
    return Whole([reply] if in_list else reply, headers)


def respond(body: object, streams: bool = False, in_list: bool = False) -> Answer:
    request, extras = parse(body)
    return answer(request, extras.model_copy(update={"stream": streams or extras.stream}), in_list)


def answer(request: Request, extras: Extras, in_list: bool, with_reason: bool = False) -> Answer:
    if not extras.stream:
        return _whole(request, extras.best_of, in_list, with_reason)
    if extras.best_of > 1:
        raise RequestError("best_of cannot be streamed: leave out one of the two", "best_of")
    return stream(request)


def stream(request: Request) -> Stream:
    """A token's text is what it adds to the reply, so that the texts add up to the whole."""
    if len(request.prompts) * request.samples > 1 or request.parameters.decoder_input_details:
        raise RequestError(
            "a stream carries the new tokens of one reply: leave out stream, or else the list of "
            "inputs, n and decoder_input_details",
            "stream",
        )
    indices = itertools.count(1)

    def events(delta: Delta, generation: Generation) -> Iterator[Json]:
        token = delta.token or _NO_TOKEN
        ending = delta.completion
        shown = replace(token, text=delta.text, special=token.special and not delta.text)
        event: Json = {"index": next(indices), "token": token_json(shown)}
        event |= {"generated_text": None, "details": None}
        event["top_tokens"] = [token_json(other) for other in token.alternatives]
        if ending:
            event["generated_text"] = ending.raise_error().text
            event["details"] = {
                "finish_reason": finish_reason(ending),
                "generated_tokens": len(ending.tokens),
                "input_length": ending.prompt_length,
                "seed": ending.seed,
            }
            if ending.trimmed_tokens:
                event["trimmed_tokens"] = ending.trimmed_tokens
        yield event

    return Stream(request.overriding(details=True), events, error_format)


def generate(context: Context, incoming: Incoming) -> Answer:
    return respond(incoming.body)


def generate_stream(context: Context, incoming: Incoming) -> Answer:
    return respond(incoming.body, streams=True)


def _spans(prompter: Prompter, prompt: Prompt, parameters: Parameters) -> tuple[str, list[Json]]:
    texts = [m["content"] for m in prompt.messages] if isinstance(prompt, Chat) else [prompt]
    prompter.vocabulary.check_length(sum(map(len, texts)))
    text, tokens = prompter.tokenize(prompt, parameters.chat_template_kwargs or {})
    placed = zip(tokens, spans(prompter.vocabulary, tokens, text), strict=True)
    found = [{"id": t, "text": text[a:b], "start": a, "stop": b} for t, (a, b) in placed]
    return text, found[-(parameters.truncate or 0) :]


def tokenize(context: Context, incoming: Incoming) -> Whole:
    request, _ = parse(incoming.body)
    return Whole(_spans(context.model.prompter, request.prompts[0], request.parameters)[1])


def chat_tokenize(context: Context, incoming: Incoming) -> Whole:
    payload = Payload.parse(incoming.body, Extras, lenient=False)
    text, found = _spans(context.model.prompter, Chat.parse(payload.messages), payload.parameters)
    return Whole({"tokenize_response": found, "templated_text": text})


def info(context: Context, incoming: Incoming) -> Whole:
    model = context.model
    limits = context.limits
    facts = {
        "model_id": model.public_name,
        "model_sha": model.commit,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": limits.max_queue,
        "max_best_of": limits.max_n,
        "max_stop_sequences": limits.max_stop_strings,
        "max_top_n_tokens": MOST_ALTERNATIVES,
        "max_input_tokens": model.prompter.context - 1,
        "max_total_tokens": model.prompter.context,
        "max_client_batch_size": limits.max_prompts,
        "router": "causeway",
        "version": causeway.__version__,
    }
    return Whole(facts)


_ROUTES = [
    Route("/generate", generate, Body, _Reply, Event, TEXT),
    Route("/generate_stream", generate_stream, Body, Any, Event, TEXT),
    Route("/tokenize", tokenize, Body, list[_Span], example=TEXT),
    Route("/chat_tokenize", chat_tokenize, ChatBody, _Templated, example=CHAT),
    Route("/info", info, reply=_Info),
]
PROTOCOL = Protocol("TGI", _ROUTES, error_format, Error)
