"""`POST /detokenize`, with the keys of both vLLM's reply and llama.cpp's."""

from pydantic import Field

from causeway.base.validation import Integer, Value, validate
from causeway.protocols import endpoints
from causeway.protocols.base import Context, Incoming, Protocol, Route, Whole
from causeway.protocols.shapes import Shape
from causeway.text.detokenizer import decode


class _Body(Value):
    tokens: list[Integer] = Field(title="a list of token ids")
    skip_special_tokens: bool = False
    model: str | None = None


class _Reply(Shape):
    prompt: str
    content: str


def detokenize(context: Context, incoming: Incoming) -> Whole:
    body = validate(_Body, incoming.body, "parameter")
    prompter = context.model.prompter
    prompter.check_tokens("tokens", body.tokens)
    shown = () if body.skip_special_tokens else prompter.vocabulary.special_texts
    text = decode(prompter.vocabulary, body.tokens, shown)
    return Whole({"prompt": text, "content": text})


_ROUTES = [Route("/detokenize", detokenize, _Body, _Reply, example={"tokens": [40, 41]})]
PROTOCOL = Protocol("Tokens", _ROUTES, endpoints.error_format, endpoints.Error)
