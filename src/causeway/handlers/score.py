"""Scoring as a dialect, which is what `POST /score` and `causeway score` call."""

from collections.abc import Mapping
from typing import Any

from causeway.base.errors import must_be
from causeway.base.validation import validate
from causeway.handlers.dialect import Dialect
from causeway.scoring import Score, Scoring, score, total_length
from causeway.service.exchange import Exchange
from causeway.service.inputs import parse_texts
from causeway.service.results import Token


def _token_json(token: Token) -> dict[str, Any]:
    found = {key: getattr(token, key) for key in ("id", "text", "start", "end", "logprob", "rank")}
    if token.alternatives:
        found["top_tokens"] = [
            {"id": t.id, "text": t.text, "logprob": t.logprob} for t in token.alternatives
        ]
    return found


def _score_json(scored: Score) -> dict[str, Any]:
    return {
        "logprob": scored.logprob,
        "perplexity": scored.perplexity,
        "bits_per_byte": scored.bits_per_byte,
        "scored_tokens": len(scored.logprobs),
        "tokens": list(map(_token_json, scored.tokens)),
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
        self._model.prompter.vocabulary.check_length(total_length(texts, options))
        replies = list(map(_score_json, (yield from score(self._model, texts, options))))
        return replies if several else replies[0]
