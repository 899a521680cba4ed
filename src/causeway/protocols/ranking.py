"""`POST /classify`, as vLLM has it, and `/v1/rerank`, as Cohere and Jina do."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from causeway.base.validation import Value, option, validate
from causeway.protocols import endpoints
from causeway.protocols.base import Context, Incoming, Protocol, Route, Whole
from causeway.protocols.openai.bodies import adapter_named, without_inert
from causeway.protocols.shapes import Shape
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_inputs
from causeway.service.parameters import cache_salt_field, parse_parameters
from causeway.tasks import heads, reranking
from causeway.tasks.classification import check_labels


class _Classify(Value):
    model: str | None = None
    input: Any = option(None, "A text or a conversation, or a list of either.")
    messages: Any = option(None, "A conversation, in place of input.")
    choices: list[str] | None = option(None, "A generator's labels.", "a list of strings")
    truncate_prompt_tokens: Any = option(None, "Keep only this many of a text's last tokens.")
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = cache_salt_field()


class _Class(Shape):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class _Classes(Shape):
    model: str
    labels: list[str]
    data: list[_Class]


def classify(context: Context, incoming: Incoming) -> Exchange[Whole]:
    """A trained head's labels, or the likeliest of `choices` as a generator's reply."""
    body, model = validate(_Classify, without_inert(incoming.body), "parameter"), context.model
    prompts, _ = parse_inputs(body.input if body.messages is None else body.messages, "input")
    context.limits.check("the number of inputs", len(prompts), "max_prompts")
    adapter, most = adapter_named(body.model, model), body.truncate_prompt_tokens
    asked = parse_parameters(
        body.model_dump(include={"chat_template_kwargs", "cache_salt"}),
        {"adapter_id": adapter, "truncate": model.prompter.context if most == -1 else most},
    )
    labels = None if body.choices is None else check_labels(body.choices, "choices")
    found = yield from heads.classify(model, prompts, labels, asked)
    names = list(found[0].probabilities)
    data = [
        {"index": n, "label": one.label, "probs": [*one.probabilities.values()]}
        | {"num_classes": len(names)}
        for n, one in enumerate(found)
    ]
    name = adapter or model.public_name
    return Whole({"object": "list", "model": name, "labels": names, "data": data})


class _Rerank(reranking.Reranking):
    model: str | None = None
    query: str
    documents: list[Any] = Field(title="a list of strings, or of objects with a text")
    return_documents: bool = True


class _Result(Shape):
    index: int
    relevance_score: float


class _Results(Shape):
    model: str
    results: list[_Result]


def rerank(context: Context, incoming: Incoming) -> Exchange[Whole]:
    """The documents in order of how well each answers the query."""
    body, model = validate(_Rerank, without_inert(incoming.body), "parameter"), context.model
    context.limits.check("the number of documents", len(body.documents), "max_prompts")
    texts: list[Any] = [d.get("text") if isinstance(d, Mapping) else d for d in body.documents]
    adapter = body.adapter_id or adapter_named(body.model, model)
    asked = body.model_copy(update={"adapter_id": adapter})
    results = [
        {"index": one.index, "relevance_score": one.score}
        | ({"document": {"text": texts[one.index]}} if body.return_documents else {})
        for one in (yield from reranking.rerank(model, body.query, texts, asked))
    ]
    return Whole({"model": adapter or model.public_name, "results": results})


_LABELLED = {"input": "Hello there", "choices": ["yes", "no"]}
_RANKED = {"query": "When is high water?", "documents": ["At noon.", "It is blue."]}
_ROUTES = [
    Route("/classify", classify, _Classify, _Classes, example=_LABELLED),
    *(Route(f"{v}/rerank", rerank, _Rerank, _Results, example=_RANKED) for v in ("/v1", "/v2")),
]
PROTOCOL = Protocol("Classifying and reranking", _ROUTES, endpoints.error_format, endpoints.Error)
