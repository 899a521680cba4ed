"""How likely a model finds a text: alone, after a context, or through a sliding window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import RequestError, must_be
from causeway.base.prefixes import shared_length
from causeway.base.validation import Integer, Value, option
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_texts
from causeway.service.parameters import Parameters, alternatives_count, cache_salt_field
from causeway.service.request import Request
from causeway.service.results import Token
from causeway.service.view import ModelView
from causeway.text.detokenizer import decode, spans
from causeway.text.prompts import Prompt


@dataclass(frozen=True)
class Score:
    """A text's tokens with their scores. One with nothing before it has none."""

    tokens: list[Token]
    scored_bytes: int

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return np.array([t.logprob for t in self.tokens if t.logprob is not None], np.float32)

    @property
    def logprob(self) -> float:
        """The sum of the tokens' log-probabilities."""
        return math.fsum(token.logprob or 0.0 for token in self.tokens)

    @property
    def perplexity(self) -> float | None:
        count = len(self.logprobs)
        return math.exp(min(-self.logprob / count, 700)) if count else None

    @property
    def bits_per_byte(self) -> float | None:
        return -self.logprob / math.log(2) / self.scored_bytes if self.scored_bytes else None


class Scoring(Value):
    context: Any = option(None, "What precedes the texts: one, or one for each.")
    stride: Integer | None = option(
        None, "Tokens scored in each later window of a long text. Default: half the context.", ge=1
    )
    top_n_tokens: Integer = alternatives_count(
        "Report this many of the likeliest tokens at each position.", default=0
    )
    adapter_id: str | None = option(None, "Which LoRA adapter scores.", "an adapter's name")
    cache_salt: str | None = cache_salt_field()


@dataclass(frozen=True)
class _Passage:
    tokens: list[int]
    first: int  # the first that belongs to the text, and not to its context
    text: str  # both together
    text_start: int


def score(model: ModelView, texts: Sequence[Prompt], options: Scoring) -> Exchange[list[Score]]:
    window = model.prompter.context
    stride = options.stride or max(1, window // 2)
    if stride >= window:
        raise must_be("stride", f"below the context's {window} tokens", stride)
    passages = [_join(model, context, text) for context, text in _with_contexts(texts, options)]
    ends = [_window_ends(passage, window, stride) for passage in passages]
    windows = _Windows(passages, ends, window, model.prompter.vocabulary.bos)
    asked = Parameters(
        max_new_tokens=0,
        top_n_tokens=options.top_n_tokens,
        adapter_id=options.adapter_id,
        cache_salt=options.cache_salt,
    )
    completions = iter((yield Request(windows, asked, score_from=windows.score_from)))
    scores = []
    for passage, several in zip(passages, ends, strict=True):
        read = (next(completions).raise_error().prompt_tokens for _ in several)
        scores.append(
            _place(model, passage, [t for tokens in read for t in tokens if t.logprob is not None])
        )
    return scores


def total_length(texts: Sequence[Prompt], options: Scoring) -> int:
    """Count the characters or token ids, with a shared context counted once for each text."""
    parts = (part for pair in _with_contexts(texts, options) for part in pair)
    return sum(len(part) for part in parts if isinstance(part, str | tuple))


def _with_contexts(texts: Sequence[Prompt], options: Scoring) -> list[tuple[Prompt | None, Prompt]]:
    contexts = (
        [None] if options.context in (None, "") else parse_texts(options.context, "context")[0]
    )
    if len(contexts) not in (1, len(texts)):
        raise RequestError(
            f"there are {len(contexts)} contexts for {len(texts)} texts: give one, or one for each",
            "context",
        )
    return [(contexts[n % len(contexts)], text) for n, text in enumerate(texts)]


def _join(model: ModelView, context: Prompt | None, text: Prompt) -> _Passage:
    """Tokenise a context and its text together. A token across the join belongs to the text."""
    vocabulary = model.prompter.vocabulary
    if not text:
        raise RequestError("the text is empty: give at least one token", "text")
    if isinstance(text, str) and not isinstance(context, tuple):
        before = str(context or "")
        tokens = vocabulary.encode(before + text)
        alone = vocabulary.encode(before)
        first = shared_length(tokens, alone) if before else 0
        model.prompter.check_tokens("text", tokens)
        return _Passage(tokens, first, before + text, len(before))
    if not isinstance(text, tuple) or isinstance(context, str):
        raise RequestError(
            "a text and its context must both be strings, or both token ids", "context"
        )
    opening = list(context) if isinstance(context, tuple) else []
    model.prompter.check_tokens("text", tokens := [*opening, *text])
    return _Passage(
        tokens, len(opening), decode(vocabulary, tokens), len(decode(vocabulary, opening))
    )


def _window_ends(passage: _Passage, window: int, stride: int) -> list[int]:
    length = len(passage.tokens)
    return [*range(max(window, max(1, passage.first) + stride), length, stride), length]


class _Windows(Sequence[tuple[int, ...]]):
    """Each window's tokens, made on demand: with a small stride they are many times the text."""

    def __init__(
        self, passages: list[_Passage], ends: list[list[int]], window: int, bos: int | None
    ) -> None:
        self._window = window
        self._bos = bos
        self._ends: list[tuple[list[int], int]] = []
        score_from = []
        for passage, several in zip(passages, ends, strict=True):
            for scored, end in pairwise([max(1, passage.first), *several]):
                self._ends.append((passage.tokens, end))
                score_from.append(scored - max(0, end - window))
        self.score_from = tuple(score_from)  # the first token of each that it scores

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        tokens, end = self._ends[index]
        start = max(0, end - self._window)
        head = tokens[0] if tokens[:1] == [self._bos] else tokens[start]  # a BOS opens every window
        return (head, *tokens[start + 1 : end])


def _place(model: ModelView, passage: _Passage, scored: list[Token]) -> Score:
    vocabulary = model.prompter.vocabulary
    shift = passage.text_start
    size = sum(len(vocabulary.bytes_of(token.id)) for token in scored if not token.special)
    if passage.first == 0:
        first = passage.tokens[0]
        scored = [
            Token(first, vocabulary.text_of(first), special=first in vocabulary.special),
            *scored,
        ]
    places = spans(vocabulary, passage.tokens, passage.text)[passage.first :]
    tokens = [
        replace(token, start=max(0, start - shift), end=max(0, end - shift))
        for token, (start, end) in zip(scored, places, strict=True)
    ]
    return Score(tokens, size)
