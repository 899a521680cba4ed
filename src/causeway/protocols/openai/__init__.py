"""OpenAI's protocol: chat, completions, responses, embeddings and the list of models."""

from typing import Any

from causeway.protocols.base import Answer, Context, Incoming, Json, Protocol, Route, Whole
from causeway.protocols.openai import (
    calls,
    chat,
    completions,
    embeddings,
    older,
    responses,
    responses_body,
)
from causeway.protocols.refusals import Refusal
from causeway.protocols.shapes import CHAT, Shape


class _Model(Shape):
    id: str
    object: str
    created: int
    owned_by: str


class _Models(Shape):
    data: list[_Model]


def chat_completions(context: Context, incoming: Incoming) -> Answer:
    return older.chat_call(incoming.body, context.model).answer()


def text_completions(context: Context, incoming: Incoming) -> Answer:
    return completions.CompletionCall(incoming.body, context.model).answer()


def _models(context: Context) -> dict[str, Json]:
    card = {"object": "model", "created": context.started, "owned_by": "causeway"}
    names = (context.model.public_name, *context.model.adapters)
    return {name: {"id": name, **card} for name in names}


def list_models(context: Context, incoming: Incoming) -> Whole:
    return Whole({"object": "list", "data": list(_models(context).values())})


def get_model(context: Context, incoming: Incoming) -> Whole:
    models = _models(context)
    if incoming.path["model"] not in models:
        raise Refusal(404, f"there is no such model: use one of {', '.join(models)}", "model")
    return Whole(models[incoming.path["model"]])


_ROUTES = [
    Route("/v1/chat/completions", chat_completions, chat.Body, chat.Reply, chat.Chunk, CHAT),
    Route(
        "/v1/completions",
        text_completions,
        completions.Body,
        completions.Reply,
        completions.Reply,
        {"prompt": "Once upon a time"},
    ),
    Route(
        "/v1/responses",
        responses.responses,
        responses_body.Body,
        responses.Reply,
        Any,
        {"input": "Hello", "max_output_tokens": 16},
    ),
    Route(
        "/v1/embeddings",
        embeddings.embeddings,
        embeddings.Body,
        embeddings.Reply,
        example={"input": "Hello"},
    ),
    Route("/v1/models", list_models, reply=_Models),
    Route("/v1/models/{model:path}", get_model, reply=_Model),
]
PROTOCOL = Protocol("OpenAI", _ROUTES, calls.error_format, calls.Error, prefix="/v1/")
