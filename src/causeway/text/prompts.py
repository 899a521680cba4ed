"""The three kinds of prompt, and how each becomes tokens that fit the context."""

import bisect
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from causeway.base.errors import PromptTooLongError, RequestError, must_be
from causeway.base.prefixes import shared_length
from causeway.text.detokenizer import decode
from causeway.text.messages import IMAGE, Image, Message, images_in, read_message
from causeway.text.template import CONTINUE, ChatTemplate
from causeway.text.vocabulary import Vocabulary

# What may be cut from a prompt that overflows the context.
Trim = Literal["nothing", "earlier turns", "anything"]

_INSTRUCTING = ("system", "developer")
_GAP = " ... "  # stands for the middle of a message that was cut


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    # The caller's own prompt, if an operator's system prompt was added, which they must not see.
    as_sent: "str | Chat | None" = None

    @classmethod
    def parse(cls, messages: object, name: str = "messages") -> "Chat":
        if not isinstance(messages, list | tuple) or not messages:
            raise must_be(name, "a non-empty list of messages", messages)
        return cls(tuple(read_message(m, f"{name}[{i}]") for i, m in enumerate(messages)))

    @classmethod
    def of_text(cls, text: str) -> "Chat":
        return cls(({"role": "user", "content": text},))

    def with_system(self, system: str) -> "Chat":
        """Put a system message first, unless the chat has its own."""
        if self.messages[0]["role"] in _INSTRUCTING:
            return self
        return replace(self, messages=({"role": "system", "content": system}, *self.messages))


class TokensWithImages(tuple[int, ...]):
    """Token ids in which the placeholders of some images have been expanded already."""

    images: Sequence[Image]

    @classmethod
    def of(cls, tokens: Sequence[int], images: Sequence[Image]) -> "TokensWithImages":
        made = cls(tokens)
        made.images = images
        return made


Prompt = str | Chat | tuple[int, ...]


def images_of(prompt: Prompt) -> list[Image]:
    contents = [m["content"] for m in prompt.messages] if isinstance(prompt, Chat) else [prompt]
    return [image for content in contents for image in images_in(content)]


class ImageReader(Protocol):
    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""

    def text_of(self, image: Image) -> str:
        """Return what takes that placeholder's place."""


@dataclass(frozen=True)
class Truncation:
    """How long a prompt may be, and what becomes of a longer one."""

    longest: int
    trim: Trim = "nothing"
    trim_to: int = 0  # the length that an overlong prompt is cut to
    truncate: int | None = None  # the caller's own limit, which keeps the last tokens
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    spell: Callable[[], str]  # token ids are decoded only if their text is wanted
    continues: bool  # whether the reply carries on this text, or opens a turn of its own
    trimmed: int = 0  # tokens that were cut to fit the context
    private: int = 0  # the first tokens, which hold an operator's system prompt
    public_text: str | None = None  # the text without that system prompt, if there is one
    images: Sequence[Image] = ()

    @functools.cached_property
    def text(self) -> str:
        return self.spell()

    @property
    def echo(self) -> str:
        """The text that the caller may be shown."""
        return self.text if self.public_text is None else self.public_text


class _Tokenized(NamedTuple):
    spell: Callable[[], str]
    tokens: list[int]  # only the first and the last ones, if the prompt is far too long
    length: int  # of the whole prompt; an estimate if it is above len(tokens)
    images: Sequence[Image] = ()


class Prompter:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, table_size: int, context: int
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.table_size = table_size  # rows of the embedding table
        self.context = context
        self.images: ImageReader | None = None

    def encode(self, prompt: Prompt, fit: Truncation) -> Encoded:
        spell, tokens, length, images = self._tokenize(prompt, fit.variables, self.context)
        if images and fit.truncate and length > min(fit.truncate, fit.longest):
            raise RequestError("truncate could cut an image: leave it out", "truncate")
        if not tokens:
            raise RequestError("the prompt is empty: give at least one token of text", "prompt")
        if fit.truncate:
            tokens = self._keep_end(tokens, fit.truncate)
            length = min(length, fit.truncate)
        if length > fit.longest:
            tokens, images = self._shorten(prompt, tokens, length, fit)
        self.check_tokens("prompt", tokens)
        has_text = not self.vocabulary.special.issuperset(tokens)
        opens_turn = isinstance(prompt, Chat) and not fit.variables.get(CONTINUE)
        continues = has_text and not opens_turn
        encoded = Encoded(tokens, spell, continues, length - len(tokens), images=images)
        if not isinstance(prompt, Chat) or prompt.as_sent is None:
            return encoded
        public = self._tokenize(Chat(prompt.messages[1:]), fit.variables, self.context)
        private = len(tokens) - shared_length(tokens[::-1], public.tokens[::-1])
        sent = prompt.as_sent if isinstance(prompt.as_sent, str) else public.spell()
        return replace(encoded, private=private, public_text=sent)

    def tokenize(self, prompt: Prompt, variables: Mapping[str, Any]) -> tuple[str, list[int]]:
        """Return a prompt's text and tokens, at any length."""
        found = self._tokenize(prompt, variables, sys.maxsize)
        return found.spell(), found.tokens

    def _tokenize(self, prompt: Prompt, variables: Mapping[str, Any], count: int) -> _Tokenized:
        """A prompt that is far longer than `count` tokens is tokenised only at its end."""
        images = images_of(prompt)
        if images and isinstance(prompt, str) and self._reader().placeholder not in prompt:
            prompt = Chat.of_text(prompt)
        if isinstance(prompt, Chat):
            messages = _latest(prompt.messages, count)
            images = images_of(Chat(messages))
            text = self._expanded(self.template.render(messages, variables), images)
            tokens, length = self.vocabulary.encode_end(text, count, framed=False)
            length = length * len(prompt.messages) // len(messages)
            return _Tokenized(lambda: text, tokens, length, images)
        if isinstance(prompt, tuple):
            ids = prompt
            self.check_tokens("prompt", ids)
            return _Tokenized(lambda: decode(self.vocabulary, ids), list(ids), len(ids), images)
        text = self._expanded(prompt.replace(f"{IMAGE}\n", ""), images) if images else prompt
        tokens, length = self.vocabulary.encode_end(text, count)
        bos = self.vocabulary.bos
        # A text that the caller templated has its own BOS, after the one that was just added.
        doubled = self.vocabulary.codec.opening == [bos] and tokens[:2] == [bos, bos]
        return _Tokenized(lambda: text, tokens[doubled:], length - doubled, images)

    def _reader(self) -> ImageReader:
        if self.images is None:
            raise RequestError("an image is read only by a loaded model: leave it out")
        return self.images

    def _expanded(self, text: str, images: Sequence[Image]) -> str:
        """Replace each placeholder by the tokens that the processor gives its image."""
        if not images:
            return text
        reader = self._reader()
        first, *rest = text.split(reader.placeholder)
        if len(rest) != len(images):
            raise RequestError(
                f"the prompt has {len(images)} images and {len(rest)} of {reader.placeholder}: "
                "put images in a user's message, and take that token out of the text",
                "messages",
            )
        return first + "".join(
            reader.text_of(i) + after for i, after in zip(images, rest, strict=True)
        )

    def check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.table_size:
                allowed = f"made of token ids from 0 to {self.table_size - 1}"
                raise must_be(name, allowed, token)

    def _shorten(
        self, prompt: Prompt, tokens: list[int], length: int, fit: Truncation
    ) -> tuple[list[int], Sequence[Image]]:
        is_text = not isinstance(prompt, Chat) and not images_of(prompt)
        if fit.truncate or (fit.trim == "anything" and is_text):
            return self._keep_end(tokens, fit.trim_to or fit.longest), ()
        if fit.trim != "nothing" and isinstance(prompt, Chat):
            trimmed = self._trim_chat(prompt, fit)
            if len(trimmed.tokens) <= fit.longest:
                return trimmed.tokens, trimmed.images
        raise PromptTooLongError(
            f"the prompt has {'about ' * (length > len(tokens))}{length} tokens, which leaves no "
            f"room in the context of {self.context}: shorten it, or set truncate to keep only its "
            "last tokens",
            "prompt",
        )

    def _keep_end(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) > count > 1 and tokens[0] == self.vocabulary.bos:
            return [tokens[0], *tokens[1 - count :]]  # models degrade badly without a BOS
        return tokens[-count:]

    def _trim_chat(self, chat: Chat, fit: Truncation) -> _Tokenized:
        """Drop the oldest turns. If the newest still overflows, cut its longest text's middle."""
        messages = _latest(chat.messages, self.context)
        turns = [i for i, m in enumerate(messages) if m["role"] == "user"] or [0]

        def tokenized(kept: Sequence[Message]) -> _Tokenized:
            return self._tokenize(Chat(tuple(kept)), fit.variables, self.context)

        def fits(turn: int) -> bool:
            return len(tokenized(_from_turn(messages, turn)).tokens) <= fit.trim_to

        first = min(bisect.bisect(turns, False, key=fits), len(turns) - 1)
        kept = list(_from_turn(messages, turns[first]))
        whole = tokenized(kept)
        spoken = [i for i, m in enumerate(kept) if m["role"] not in _INSTRUCTING]
        if len(whole.tokens) <= fit.longest or fit.trim != "anything" or whole.images or not spoken:
            return whole

        # An instruction usually opens a message and a question closes it, so both ends stay.
        longest = max(spoken, key=lambda i: len(kept[i]["content"]))
        text = kept[longest]["content"]

        def keeping(characters: int) -> _Tokenized:
            ends = text[:characters] + _GAP + text[-characters:]
            kept[longest] = {**kept[longest], "content": ends}
            return tokenized(kept)

        sizes = range(1, min(len(text) // 2, 8 * fit.trim_to))
        size = bisect.bisect(sizes, False, key=lambda size: len(keeping(size).tokens) > fit.trim_to)
        return keeping(size) if size else whole


def _from_turn(messages: tuple[Message, ...], start: int) -> tuple[Message, ...]:
    """Return the messages from `start` on, after every earlier system or developer message."""
    return (*(m for m in messages[:start] if m["role"] in _INSTRUCTING), *messages[start:])


def _latest(messages: tuple[Message, ...], count: int) -> tuple[Message, ...]:
    """Drop the turns that could not fit in `count` tokens even at one token a message."""
    older = range(len(messages) - count - 1, 0, -1)
    return _from_turn(messages, next((i for i in older if messages[i]["role"] == "user"), 0))
