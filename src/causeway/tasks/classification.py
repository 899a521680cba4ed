"""Which of some labels a model would answer a prompt with, from the labels' likelihoods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from causeway.base.errors import RequestError, must_be
from causeway.base.prefixes import shared_length
from causeway.service.exchange import Exchange
from causeway.service.inputs import is_list_of
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.view import ModelView
from causeway.text.prompts import Chat, Prompt, TokensWithImages, Truncation

Tokens = tuple[int, ...]
PARAMETERS = ("adapter_id", "chat_template_kwargs", "cache_salt")  # that have a bearing on a label


@dataclass(frozen=True)
class Classification:
    label: str  # the likeliest
    probabilities: dict[str, float]  # of each label, given that the reply is one of them
    logits: dict[str, float] | None = None  # a trained head's own outputs, such as a reward


def check_labels(labels: object, name: str = "labels") -> list[str]:
    found = list(labels) if isinstance(labels, list | tuple) and is_list_of(labels, str) else []
    if len(found) < 2 or len(set(found)) < len(found) or not all(map(str.strip, found)):
        raise must_be(name, "two or more different texts, none of them blank", labels)
    return found


def classify(
    model: ModelView, prompts: Sequence[Prompt], labels: Sequence[str], asked: Parameters
) -> Exchange[list[Classification]]:
    """Score each prompt's labels in one batch, in which they share the prompt's KV blocks."""
    if stray := asked.model_fields_set - set(PARAMETERS):
        raise RequestError(f"labels are scored, not sampled: leave out {min(stray)}", min(stray))
    groups = [with_replies(model, prompt, labels, asked) for prompt in prompts]
    request = Request(
        [text for _, texts in groups for text in texts],
        Parameters(max_new_tokens=0, adapter_id=asked.adapter_id, cache_salt=asked.cache_salt),
        score_from=tuple(start for start, _ in groups for _ in labels),
    )
    completions = iter((yield request))
    found = []
    for _, texts in groups:
        scored = (next(completions).raise_error().prompt_tokens for _ in texts)
        logprobs = [math.fsum(token.logprob or 0 for token in tokens) for tokens in scored]
        chances = dict(zip(labels, _probabilities(texts, logprobs), strict=True))
        found.append(Classification(max(chances, key=chances.__getitem__), chances))
    return found


def with_replies(
    model: ModelView, prompt: Prompt, labels: Sequence[str], asked: Parameters
) -> tuple[int, list[Tokens]]:
    """Return where the labels begin, and the prompt's tokens with each label after them."""
    if isinstance(prompt, tuple):
        raise RequestError("a label follows a text or a chat, not token ids", "prompt")
    prompter = model.prompter
    encoded = prompter.encode(
        prompt, Truncation(prompter.context - 1, variables=asked.chat_template_kwargs or {})
    )
    codec = prompter.vocabulary.codec
    text = encoded.text
    is_chat = isinstance(prompt, Chat) or bool(encoded.images and not encoded.continues)
    alone = codec.encode(text)
    has_own_opening = is_chat or alone[: len(codec.opening)] == codec.opening
    opening = [] if has_own_opening else codec.opening
    gap = "" if is_chat or text[-1:].isspace() else " "
    joined = (text + gap * (not label[0].isspace()) + label for label in labels)
    framed = ((*opening, *prompter.vocabulary.encode(one, framed=False)) for one in joined)
    texts: list[Tokens] = [TokensWithImages.of(tokens, encoded.images) for tokens in framed]
    if len(set(texts)) < len(texts):
        raise RequestError("two labels are the same tokens to this model: change one", "labels")
    return max(1, shared_length((*opening, *alone), *texts)), texts


def _probabilities(texts: list[Tokens], logprobs: list[float]) -> list[float]:
    """Normalise the labels' likelihoods.

    If one label begins another, as "good" begins "good enough", the longer one's probability is
    taken out of the shorter one's.
    """
    best = max(logprobs)
    shares: dict[Tokens, float] = {}
    for text, logprob in sorted(zip(texts, logprobs, strict=True), key=lambda pair: -len(pair[0])):
        longer = sum(share for other, share in shares.items() if other[: len(text)] == text)
        shares[text] = max(0.0, math.exp(logprob - best) - longer)
    total = sum(shares.values())
    return [shares[text] / total for text in texts]
