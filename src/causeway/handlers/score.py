"""Scoring as a dialect, which is what `POST /score` and `causeway score` call."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import must_be
from causeway.base.validation import validate
from causeway.handlers.dialect import Dialect
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_texts
from causeway.service.results import Token
from causeway.tasks.scoring import Score, Scoring, score, total_length
from causeway.text.vocabulary import Vocabulary


def _spelt(token: Token, vocabulary: Vocabulary) -> dict[str, Any]:
    """Part of a character has no text of its own, so its bytes are given too."""
    found: dict[str, Any] = {"id": token.id, "text": token.text}
    if (data := vocabulary.bytes_of(token.id)) != token.text.encode():
        found["bytes"] = list(data)
    return found


def _token_json(token: Token, vocabulary: Vocabulary) -> dict[str, Any]:
    found = _spelt(token, vocabulary)
    found |= {key: getattr(token, key) for key in ("start", "end", "logprob", "rank")}
    if token.alternatives:
        found["top_tokens"] = [
            _spelt(other, vocabulary) | {"logprob": other.logprob} for other in token.alternatives
        ]
    return found


def _score_json(scored: Score, vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "logprob": scored.logprob,
        "perplexity": scored.perplexity,
        "bits_per_byte": scored.bits_per_byte,
        "scored_tokens": len(scored.logprobs),
        "tokens": [_token_json(token, vocabulary) for token in scored.tokens],
    }


class ScoreDialect(Dialect):
    columns = ("logprob", "perplexity", "bits_per_byte", "scored_tokens", "tokens")

    def exchange(self, data: object) -> Exchange[Any]:
        inner = data.get("parameters") or {} if isinstance(data, Mapping) else None
        if not isinstance(data, Mapping) or not isinstance(inner, Mapping):
            raise must_be("the payload and its parameters", "objects", data)
        outer = {key: value for key, value in data.items() if key in Scoring.model_fields}
        options = validate(Scoring, {**outer, **inner}, "parameter")
        texts, several = parse_texts(data.get("inputs"), "inputs")
        vocabulary = self._model.prompter.vocabulary
        vocabulary.check_length(total_length(texts, options))
        scores = yield from score(self._model, texts, options)
        replies = [_score_json(one, vocabulary) for one in scores]
        return replies if several else replies[0]
