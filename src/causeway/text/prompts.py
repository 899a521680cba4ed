"""The three kinds of prompt, and how each becomes tokens that fit the context."""

import bisect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from causeway.base.errors import PromptTooLongError, RequestError, must_be
from causeway.text.detokenizer import decode
from causeway.text.template import ChatTemplate, Message
from causeway.text.vocabulary import Vocabulary

logger = logging.getLogger("causeway")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]

    @classmethod
    def parse(cls, messages: object, name: str = "messages") -> "Chat":
        if not isinstance(messages, list | tuple) or not messages:
            raise must_be(name, "a non-empty list of messages", messages)
        return cls(tuple(_message(m, f"{name}[{i}]") for i, m in enumerate(messages)))


Prompt = str | Chat | tuple[int, ...]


def _message(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise must_be(name, "an object with a role and content", message)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise must_be(f"{name}.role", "a role such as 'user'", message.get("role"))
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "".join(_part(part, f"{name}.content[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise must_be(f"{name}.content", "a string or a list of text parts", content)
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }


def _part(part: object, name: str) -> str:
    is_text = isinstance(part, Mapping) and part.get("type", "text") == "text"
    text = part.get("text") if is_text and isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise must_be(name, "a text part, {'type': 'text', 'text': ...}", part)
    return text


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
        text, tokens = self.tokenize(prompt, fit.variables)
        if not tokens:
            raise RequestError("the prompt is empty: give at least one token of text", "prompt")
        if fit.truncate:
            tokens = self._keep_end(tokens, fit.truncate)
        if len(tokens) > fit.longest:
            tokens = self._shorten(prompt, tokens, fit)
        self.check_tokens("prompt", tokens)
        has_text = not self.vocabulary.special.issuperset(tokens)
        return Encoded(tokens, text, has_text and not isinstance(prompt, Chat))

    def tokenize(self, prompt: Prompt, variables: Mapping[str, Any]) -> tuple[str, list[int]]:
        """A prompt's text and tokens, at any length."""
        if isinstance(prompt, Chat):
            text = self.template.render(prompt.messages, variables)
            return text, self.vocabulary.encode(text, framed=False)
        if isinstance(prompt, tuple):
            self.check_tokens("prompt", prompt)
            return decode(self.vocabulary, prompt), list(prompt)
        tokens = self.vocabulary.encode(prompt)
        bos = self.vocabulary.bos
        # A text that the caller templated has its own BOS, after the one that was just added.
        doubled = self.vocabulary.codec.opening == [bos] and tokens[:2] == [bos, bos]
        return prompt, tokens[1:] if doubled else tokens

    def check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.table_size:
                allowed = f"made of token ids from 0 to {self.table_size - 1}"
                raise must_be(name, allowed, token)

    def _shorten(self, prompt: Prompt, tokens: list[int], fit: Fit) -> list[int]:
        if fit.trim_to is None:
            raise PromptTooLongError(
                f"the prompt has {len(tokens)} tokens, which leaves no room in the context of "
                f"{self.context}: shorten it, or set truncate to keep only its last tokens",
                "prompt",
            )
        before = len(tokens)
        if isinstance(prompt, Chat) and not fit.truncate:
            tokens = self._drop_turns(prompt, fit, fit.trim_to)
        if len(tokens) > fit.longest or not isinstance(prompt, Chat):
            tokens = self._keep_end(tokens, fit.trim_to)
        logger.warning("trimmed a prompt from %d to %d tokens to fit", before, len(tokens))
        return tokens

    def _keep_end(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count > 1 and tokens[0] == self.vocabulary.bos:
            return [tokens[0], *tokens[1 - count :]]  # models degrade badly without a BOS
        return tokens[-count:]

    def _drop_turns(self, chat: Chat, fit: Fit, count: int) -> list[int]:
        """Drop the oldest turns. If the newest alone overflows the context, cut its start."""
        messages = chat.messages
        system = messages[:1] if messages[0]["role"] == "system" else ()
        turns = [i for i, m in enumerate(messages) if m["role"] == "user"] or [len(system)]

        def tokens_of(kept: Sequence[Message]) -> list[int]:
            return self.tokenize(Chat((*system, *kept)), fit.variables)[1]

        first = bisect.bisect(turns, False, key=lambda i: len(tokens_of(messages[i:])) <= count)
        kept = messages[turns[min(first, len(turns) - 1)] :]
        tokens = tokens_of(kept)
        if len(tokens) <= fit.longest or not kept:
            return tokens
        content = self.vocabulary.encode(kept[0]["content"], framed=False)
        while len(tokens) > count and (content := content[len(tokens) - count :]):
            text = decode(self.vocabulary, content).lstrip("\ufffd")
            tokens = tokens_of([{**kept[0], "content": text}, *kept[1:]])
        return tokens
