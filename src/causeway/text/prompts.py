"""The three kinds of prompt, and how each becomes tokens that fit the context."""

import bisect
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from causeway.base.errors import PromptTooLongError, RequestError, must_be
from causeway.text.detokenizer import decode
from causeway.text.messages import Message, read_message
from causeway.text.template import CONTINUE, ChatTemplate
from causeway.text.vocabulary import Vocabulary

logger = logging.getLogger("causeway")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]

    @classmethod
    def parse(cls, messages: object, name: str = "messages") -> "Chat":
        if not isinstance(messages, list | tuple) or not messages:
            raise must_be(name, "a non-empty list of messages", messages)
        return cls(tuple(read_message(m, f"{name}[{i}]") for i, m in enumerate(messages)))

    @classmethod
    def of_text(cls, text: str) -> "Chat":
        return cls(({"role": "user", "content": text},))

    def with_system(self, system: str) -> "Chat":
        """Unless it has a system message of its own."""
        if self.messages[0]["role"] in ("system", "developer"):
            return self
        return replace(self, messages=({"role": "system", "content": system}, *self.messages))


Prompt = str | Chat | tuple[int, ...]


@dataclass(frozen=True)
class Fit:
    """How long a prompt may be, and what becomes of a longer one."""

    longest: int
    trim_to: int | None = None  # the length that an overlong prompt is cut to; None refuses it
    truncate: int | None = None  # the caller's own limit, which keeps the last tokens
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    text: str
    continues: bool  # whether the reply carries on this text, or opens a turn of its own


class Prompter:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, table_size: int, context: int
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.table_size = table_size  # rows of the embedding table
        self.context = context

    def encode(self, prompt: Prompt, fit: Fit) -> Encoded:
        text, tokens, is_whole = self._tokenize(prompt, fit.variables, self.context)
        if not tokens:
            raise RequestError("the prompt is empty: give at least one token of text", "prompt")
        if fit.truncate:
            tokens = self._keep_end(tokens, fit.truncate)
        if len(tokens) > fit.longest:
            tokens = self._shorten(prompt, tokens, is_whole, fit)
        self.check_tokens("prompt", tokens)
        has_text = not self.vocabulary.special.issuperset(tokens)
        opens_turn = isinstance(prompt, Chat) and not fit.variables.get(CONTINUE)
        return Encoded(tokens, text, has_text and not opens_turn)

    def tokenize(self, prompt: Prompt, variables: Mapping[str, Any]) -> tuple[str, list[int]]:
        """A prompt's text and tokens, at any length."""
        return self._tokenize(prompt, variables, sys.maxsize)[:2]

    def _tokenize(
        self, prompt: Prompt, variables: Mapping[str, Any], count: int
    ) -> tuple[str, list[int], bool]:
        """And whether that is all of it. Far beyond `count` tokens, only the end is worked out."""
        if isinstance(prompt, Chat):
            messages = _latest(prompt.messages, count)
            text = self.template.render(messages, variables)
            tokens, is_whole = self.vocabulary.encode_end(text, count, framed=False)
            return text, tokens, is_whole and len(messages) == len(prompt.messages)
        if isinstance(prompt, tuple):
            self.check_tokens("prompt", prompt)
            return decode(self.vocabulary, prompt), list(prompt), True
        tokens, is_whole = self.vocabulary.encode_end(prompt, count)
        bos = self.vocabulary.bos
        # A text that the caller templated has its own BOS, after the one that was just added.
        doubled = self.vocabulary.codec.opening == [bos] and tokens[:2] == [bos, bos]
        return prompt, tokens[1:] if doubled else tokens, is_whole

    def check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.table_size:
                allowed = f"made of token ids from 0 to {self.table_size - 1}"
                raise must_be(name, allowed, token)

    def _shorten(self, prompt: Prompt, tokens: list[int], is_whole: bool, fit: Fit) -> list[int]:
        before = f"{'' if is_whole else 'over '}{len(tokens)}"
        if fit.trim_to is None:
            raise PromptTooLongError(
                f"the prompt has {before} tokens, which leaves no room in the context of "
                f"{self.context}: shorten it, or set truncate to keep only its last tokens",
                "prompt",
            )
        if isinstance(prompt, Chat) and not fit.truncate:
            tokens = self._drop_turns(prompt, fit, fit.trim_to)
        if len(tokens) > fit.longest or not isinstance(prompt, Chat):
            tokens = self._keep_end(tokens, fit.trim_to)
        logger.warning("trimmed a prompt from %s to %d tokens to fit", before, len(tokens))
        return tokens

    def _keep_end(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count > 1 and tokens[0] == self.vocabulary.bos:
            return [tokens[0], *tokens[1 - count :]]  # models degrade badly without a BOS
        return tokens[-count:]

    def _drop_turns(self, chat: Chat, fit: Fit, count: int) -> list[int]:
        """Drop the oldest turns. If the newest alone overflows the context, cut its start."""
        messages = _latest(chat.messages, self.context)
        system = messages[:1] if messages[0]["role"] == "system" else ()
        turns = [i for i, m in enumerate(messages) if m["role"] == "user"] or [len(system)]

        def tokens_of(kept: Sequence[Message]) -> list[int]:
            return self._tokenize(Chat((*system, *kept)), fit.variables, self.context)[1]

        first = bisect.bisect(turns, False, key=lambda i: len(tokens_of(messages[i:])) <= count)
        kept = messages[turns[min(first, len(turns) - 1)] :]
        tokens = tokens_of(kept)
        if len(tokens) <= fit.longest or not kept:
            return tokens

        def tokens_with(content: list[int]) -> list[int]:
            text = decode(self.vocabulary, content).lstrip("\ufffd")
            return tokens_of([{**kept[0], "content": text}, *kept[1:]])

        content, is_whole = self.vocabulary.encode_end(kept[0]["content"], self.context, False)
        if not is_whole:
            content = content[-self.context :]
            tokens = tokens_with(content)
        while len(tokens) > count and (content := content[len(tokens) - count :]):
            tokens = tokens_with(content)
        return tokens


def shared_length(*sequences: Sequence[Any]) -> int:
    """Of the opening that they all have."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((n for n, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def _latest(messages: tuple[Message, ...], count: int) -> tuple[Message, ...]:
    """The system turn, and enough of the last turns to overflow `count` tokens at one a message."""
    older = range(len(messages) - count - 1, 0, -1)
    start = next((i for i in older if messages[i]["role"] == "user"), 0)
    has_system = start > 0 and messages[0]["role"] == "system"
    return (*messages[:has_system], *messages[start:])
