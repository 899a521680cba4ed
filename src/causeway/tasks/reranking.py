"""How well each document answers a query, by a trained head or by a model's "yes" or "no"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from causeway.base.errors import RequestError, must_be
from causeway.base.validation import Integer, Value, option
from causeway.service.exchange import Exchange
from causeway.service.inputs import is_list_of
from causeway.service.parameters import Parameters, cache_salt_field
from causeway.service.view import ModelView
from causeway.tasks.heads import classify, pair
from causeway.text.prompts import Chat, Prompt

# The prompt that Qwen3's rerankers were trained on, which must be kept to the letter.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_HAS_ROLES = re.compile(r"""["']query["'].*["']document["']""", re.DOTALL)


class Reranking(Value):
    top_n: Integer | None = option(None, "Return only this many of the best.", ge=1)
    instruction: str | None = option(None, "What makes a document relevant.")
    adapter_id: str | None = option(None, allowed="an adapter's name")
    cache_salt: str | None = cache_salt_field()


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents that were given
    score: float


def rerank(
    model: ModelView, query: object, documents: Sequence[str], asked: Reranking
) -> Exchange[list[Ranked]]:
    """Return the documents, most relevant first."""
    if not isinstance(query, str) or not query:
        raise must_be("query", "a non-empty string", query)
    if not is_list_of(documents, str):
        raise must_be("documents", "a non-empty list of strings", documents)
    head = model.head(asked.adapter_id)
    if head and len(head.labels) > 2:
        raise RequestError(f"{model.public_name} has {len(head.labels)} labels: use it to classify")
    prompts = [_prompt(model, query, one, asked.instruction, bool(head)) for one in documents]
    parameters = Parameters(
        adapter_id=asked.adapter_id,
        cache_salt=asked.cache_salt,
        chat_template_kwargs={"enable_thinking": False, "add_generation_prompt": True},
    )
    found = yield from classify(model, prompts, None if head else ["no", "yes"], parameters)
    ranked = [Ranked(n, [*one.probabilities.values()][-1]) for n, one in enumerate(found)]
    return sorted(ranked, key=lambda one: -one.score)[: asked.top_n]


def _prompt(
    model: ModelView, query: str, document: str, instruction: str | None, has_head: bool
) -> Prompt:
    template = model.prompter.template
    if template.exists and _HAS_ROLES.search(template.source):  # as sentence-transformers has it
        roles = {"system": instruction, "query": query, "document": document}
        return Chat(tuple({"role": k, "content": v} for k, v in roles.items() if v is not None))
    if has_head and instruction is None:
        return pair(model, query, document)
    fields = {"Instruct": instruction or _USUAL_INSTRUCTION, "Query": query, "Document": document}
    text = "\n".join(f"<{name}>: {value}" for name, value in fields.items())
    return Chat.of_text(text).with_system(_JUDGE)
