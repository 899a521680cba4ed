"""`/v1/completions`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from causeway.base.validation import Integer, option
from causeway.protocols import shapes
from causeway.protocols.base import Json
from causeway.protocols.openai.calls import Call, Choice, Envelope, Fields
from causeway.service.generation import Generation
from causeway.service.inputs import Prompts, parse_texts
from causeway.service.parameters import alternatives_count
from causeway.service.results import Completion, Delta, Token
from causeway.service.view import ModelView


class CompletionFields(Fields):
    logprobs: Integer | None = alternatives_count(
        "Report scores, and this many of the likeliest tokens."
    )
    echo: bool = option(False, "Include the prompt.")


class Body(shapes.WrittenParameters, CompletionFields):
    prompt: shapes.Prompts


class _Choice(Choice):
    text: str


class Reply(Envelope):
    choices: list[_Choice]


class CompletionCall(Call):
    _kind = CompletionFields
    _prompt_key = "prompt"
    _new_tokens = 16
    _objects = ("cmpl", "text_completion", "text_completion")

    def __init__(self, body: Mapping[str, Any], model: ModelView) -> None:
        super().__init__(body, model)
        self._offsets: dict[int, int] = {}  # how much of each streamed choice's tokens has gone

    def _prompts(self, value: object) -> Prompts:
        return parse_texts(value, "prompt")[0]

    def _reports(self) -> Json:
        echo = self.fields.echo or None
        count = self.fields.logprobs
        scored = None if count is None else echo
        return {"return_full_text": echo, "top_n_tokens": count, "decoder_input_details": scored}

    def _whole(self, index: int, completion: Completion) -> Json:
        tokens = [*completion.prompt_tokens, *completion.tokens]
        return {"text": completion.text, "logprobs": self._logprobs(tokens, 0)}

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        tokens = [delta.token] if delta.token else []
        offset = self._offsets.get(delta.index, 0)
        if first and self.fields.echo:
            reply = generation.replies[delta.index]
            delta = replace(delta, text=reply.prompt.text + delta.text)
            tokens = [*reply.prompt_tokens, *tokens]
        self._offsets[delta.index] = offset + sum(map(self._length, tokens))
        return {"text": delta.text, "logprobs": self._logprobs(tokens, offset)}

    def _length(self, token: Token) -> int:
        """The characters that begin in a token."""
        data = b"" if token.special else self._vocabulary.bytes_of(token.id)
        return sum(byte & 0xC0 != 0x80 for byte in data)

    def _logprobs(self, tokens: Sequence[Token], offset: int) -> Json | None:
        def likeliest(token: Token) -> Json | None:
            # Parts of characters all look alike, so the likeliest of them is written last.
            ranked = sorted((*token.alternatives, token), key=lambda t: t.logprob or 0)
            return None if token.logprob is None else {t.text: t.logprob for t in ranked}

        if self.fields.logprobs is None:
            return None
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": list(accumulate(map(self._length, tokens), initial=offset))[:-1],
        }
