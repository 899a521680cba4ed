"""`/v1/embeddings`."""

import base64
from typing import Literal

from pydantic import Field

from causeway.base.validation import validate
from causeway.embedding import Embedding, embed
from causeway.protocols.base import Context, Incoming, Whole
from causeway.protocols.openai.bodies import adapter_named
from causeway.protocols.shapes import Prompts, Shape
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_texts


class _Fields(Embedding):
    model: str | None = Field(default=None, title="a string")
    encoding_format: Literal["float", "base64"] = Field(default="float", title="float or base64")
    user: str | None = Field(default=None, title="a string")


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
    body = dict(incoming.body)
    texts, _ = parse_texts(body.pop("input", None), "input")
    context.limits.check("the number of inputs", len(texts), "max_prompts")
    fields = validate(_Fields, body, "parameter")
    adapter = fields.adapter_id or adapter_named(fields.model, context.model)
    asked = fields.model_copy(update={"adapter_id": adapter})
    vectors, tokens = yield from embed(context.model, texts, asked)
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
    name = adapter or context.model.public_name
    return Whole({"object": "list", "data": data, "model": name, "usage": usage})
