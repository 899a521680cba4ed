"""`/v1/embeddings`."""

import base64
from typing import Literal

from causeway.base.validation import validate
from causeway.protocols.base import Context, Incoming, Json, Whole, whole
from causeway.protocols.limits import Limits
from causeway.protocols.openai.bodies import adapter_named, without_inert
from causeway.protocols.shapes import Prompts, Shape
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_texts
from causeway.service.view import ModelView
from causeway.tasks.embedding import Embedding, embed


class _Fields(Embedding):
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"


class Body(_Fields):
    input: Prompts


class _Item(Shape):
    index: int
    embedding: list[float] | str


class Reply(Shape):
    model: str
    data: list[_Item]


def embeddings(context: Context, incoming: Incoming) -> Exchange[Whole]:
    """The last hidden state, pooled as the checkpoint says, or else the last token's."""
    return whole(exchange(incoming.body, context.model, context.limits))


def exchange(given: Json, model: ModelView, limits: Limits | None = None) -> Exchange[Json]:
    body = without_inert(given)
    texts, _ = parse_texts(body.pop("input", None), "input")
    if limits:
        limits.check("the number of inputs", len(texts), "max_prompts")
    if most := body.pop("truncate_prompt_tokens", None):  # vLLM's name, where -1 is the context
        body.setdefault("truncate", model.prompter.context if most == -1 else most)
    fields = validate(_Fields, body, "parameter")
    adapter = fields.adapter_id or adapter_named(fields.model, model)
    vectors, tokens = yield from embed(
        model, texts, fields.model_copy(update={"adapter_id": adapter})
    )
    as_text = fields.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if as_text else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": adapter or model.public_name, "usage": usage}
