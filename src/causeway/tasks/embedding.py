"""A text's embedding: its last hidden states, pooled as sentence-transformers would."""

from collections.abc import Callable, Sequence

import numpy as np

from causeway.base.errors import RequestError, must_be
from causeway.base.prefixes import shared_length
from causeway.base.validation import Integer, Value, option
from causeway.checkpoint.pooling import Floats, normalized
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters, cache_salt_field
from causeway.service.request import Request
from causeway.service.view import ModelView
from causeway.text.prompts import Chat, Prompt

# Each takes the states to pool, [tokens, width], and how many were skipped before them.
_POOLS: dict[str, Callable[[Floats, int], Floats]] = {
    "lasttoken": lambda states, _: states[-1],
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, at: np.average(states, 0, np.arange(len(states)) + at + 1),
}


class Embedding(Value):
    dimensions: Integer | None = option(None, "Keep this many of the first dimensions.", ge=1)
    normalize: bool | None = option(
        None, "Scale to length 1. Default: as the checkpoint's files say."
    )
    truncate: Integer | None = option(None, "Cut a longer text to this many tokens.", ge=1)
    prompt_name: str | None = option(None, "One of the checkpoint's prompts, such as query.")
    prompt: str | None = option(None, "A prompt of your own.")
    adapter_id: str | None = option(None, allowed="an adapter's name")
    cache_salt: str | None = cache_salt_field()


def embed(
    model: ModelView, texts: Sequence[Prompt], asked: Embedding
) -> Exchange[tuple[Floats, int]]:
    """Return the vectors, [texts, width], and the number of tokens that were read."""
    pooling = model.pooling
    prompt = _prompt(model, asked)
    inputs = [_tokens(model, text, prompt, asked.truncate) for text in texts]
    skipped = _unpooled(model, prompt)
    if any(len(tokens) <= skipped for tokens in inputs):
        raise RequestError("a text is empty: give at least one token", "text")
    only_last = pooling.modes == ("lasttoken",)
    completions = yield Request(
        inputs,
        Parameters(max_new_tokens=0, adapter_id=asked.adapter_id, cache_salt=asked.cache_salt),
        score_from=tuple(len(tokens) if only_last else skipped + 1 for tokens in inputs),
        keep_hidden=True,
    )
    states = (completion.raise_error().hidden for completion in completions)
    pooled = [
        [_POOLS[mode](one, skipped) for mode in pooling.modes] for one in states if one is not None
    ]
    vectors = np.array(pooled, np.float32).reshape(len(inputs), -1)
    for layer in pooling.layers:
        vectors = layer(vectors)
    if (asked.dimensions or 0) > vectors.shape[1]:
        raise must_be("dimensions", f"at most the model's {vectors.shape[1]}", asked.dimensions)
    kept = asked.dimensions or pooling.dimensions
    if asked.normalize or (asked.normalize is None and pooling.normalize):
        # The checkpoint's own cut comes after its normalisation, and a caller's before it.
        vectors = normalized(vectors[:, :kept] if asked.normalize or asked.dimensions else vectors)
    return np.ascontiguousarray(vectors[:, :kept], np.float32), sum(map(len, inputs))


def _prompt(model: ModelView, asked: Embedding) -> str:
    prompts = model.pooling.prompts
    if asked.prompt_name is None:
        return model.pooling.default_prompt if asked.prompt is None else asked.prompt
    if asked.prompt is not None:
        raise RequestError("prompt and prompt_name are one setting: give one", "prompt_name")
    if asked.prompt_name not in prompts:
        raise must_be("prompt_name", f"one of the checkpoint's {list(prompts)}", asked.prompt_name)
    return prompts[asked.prompt_name] or ""


def _unpooled(model: ModelView, prompt: str) -> int:
    """Return how many of the first tokens are the prompt's, if the pooling leaves those out."""
    pooling = model.pooling
    if pooling.pools_prompt or not prompt or pooling.template_variables is not None:
        return 0
    tokens = _tokens(model, "", prompt, None)
    return len(tokens) - (tokens[-1] in model.prompter.vocabulary.special)


def _tokens(model: ModelView, text: Prompt, prompt: str, truncate: int | None) -> tuple[int, ...]:
    """Tokenise a text and cut it to length, keeping the tokens that frame it."""
    pooling = model.pooling
    vocabulary = model.prompter.vocabulary
    longest = min(filter(None, (truncate, pooling.longest)), default=None)

    def whole(text: str) -> list[int]:
        joined, variables = prompt + text, pooling.template_variables
        if variables is not None:
            chat = Chat.of_text(text).with_system(prompt) if prompt else Chat.of_text(text)
            joined = model.prompter.template.render(chat.messages, variables)
        vocabulary.check_length(len(joined))
        joined = joined.lower() if pooling.lower_case else joined
        return vocabulary.encode(joined, framed=variables is None)

    if isinstance(text, str):
        tokens = whole(text)
        opening, closing = len(vocabulary.codec.opening), len(vocabulary.codec.closing)
    elif isinstance(text, tuple):
        tokens, opening, closing = list(text), int(text[0] == vocabulary.bos), 0
    else:
        raise RequestError("an embedding is of a text, not of a chat", "text")
    if longest is None or len(tokens) <= longest:
        return tuple(tokens)
    if isinstance(text, str) and pooling.template_variables is not None:
        opening, closing = 0, shared_length(whole("0")[::-1], whole("1 2")[::-1])
    first = max(0, longest - closing) if pooling.keeps_start else min(opening, longest - 1)
    return (*tokens[:first], *tokens[len(tokens) - (longest - first) :])
