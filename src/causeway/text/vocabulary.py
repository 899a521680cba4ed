"""Text to token ids, and each token's bytes."""

import functools
import os
import re
import sys

from causeway.base.errors import RequestError
from causeway.base.threads import heavy_thread
from causeway.checkpoint.tokenizer import TokenizerFiles

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONG_TEXT = 2**18  # characters
_CUT_MARGIN = 256
_ANCHOR = "\x02"  # no tokenizer merges it with what follows

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, files: TokenizerFiles) -> None:
        self.codec = codec = files.codec
        self.special = frozenset(token for token, special in codec.added.items() if special)
        self.bos, self.eos = (
            codec.id_of(files.named_tokens[name]) if name in files.named_tokens else None
            for name in ("bos_token", "eos_token")
        )
        self.longest_text = sys.maxsize  # characters
        self._bytes: dict[int, bytes] = {}
        self._special_in: dict[str, tuple[str, ...]] = {}
        self._sample = codec.encode("a")
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        spelt = b"".join(map(self.bytes_of, self._sample))
        self.opens_with_space = spelt == b" a" and codec.decode(self._sample) == "a"

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """Tokenise a text. `framed` adds what the tokenizer puts around it, such as BOS."""
        self.check_whole(text)
        if len(text) > _LONG_TEXT:  # a tokenizer takes 200 times a text's size
            tokens = heavy_thread(os.getpid()).submit(self.codec.encode, text).result()
        else:
            tokens = self.codec.encode(text)
        return [*self.codec.opening, *tokens, *self.codec.closing] if framed else tokens

    @staticmethod
    def check_whole(text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text holds half of a surrogate pair, {text[error.start]!r}, at character "
                f"{error.start}: send the whole character or remove it"
            ) from None

    def encode_continuation(self, text: str) -> list[int]:
        """Encode a text as it would stand in the middle of a reply, with no opening space."""
        return self.codec.encode(_ANCHOR + text)[len(self.codec.encode(_ANCHOR)) :]

    def check_length(self, characters: int) -> None:
        """Refuse a request whose texts are too long to tokenise within the memory limit."""
        if characters > self.longest_text:
            raise RequestError(
                f"the text has {characters} characters, and there is memory to tokenise "
                f"{self.longest_text}: send it in parts, or raise max_request_memory"
            )

    def encode_end(self, text: str, count: int, framed: bool = True) -> tuple[list[int], int]:
        """Return a text's tokens and their number.

        A text far longer than `count` tokens gives only its first token and over `count` of its
        last ones, with an estimate of the number.
        """
        size = max(_LONG_TEXT // 4, 6 * count)
        while 2 * size < len(text):
            # Tokens near the cut may differ from the whole text's.
            end = self.encode(text[-size:], framed)[_CUT_MARGIN:]
            if len(end) > count:
                estimate = (len(end) + _CUT_MARGIN) * len(text) // size
                return [*self.encode(text[:_CUT_MARGIN], framed)[:1], *end], estimate
            size *= 2
        tokens = self.encode(text, framed)
        return tokens, len(tokens)

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. An unknown one adds none."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._spell(token)
        return found

    @functools.cached_property
    def special_texts(self) -> frozenset[str]:
        return frozenset(filter(None, map(self.text_of, self.special)))

    def special_in(self, text: str) -> tuple[str, ...]:
        """Return the special tokens that a text holds."""
        if text not in self._special_in:
            self._special_in[text] = tuple(one for one in self.special_texts if one in text)
        return self._special_in[text]

    def text_of(self, token: int) -> str:
        """Return a token's own text, for display. Part of a character shows as U+FFFD."""
        return self.bytes_of(token).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        codec = self.codec
        piece = codec.piece_of(token) or b""
        if isinstance(piece, bytes):  # as tokenizers that wrap tiktoken have them
            return piece
        byte_level = "ByteLevel" in codec.decoders
        if token in self.special or (byte_level and token in codec.added):
            return piece.encode()
        if byte_level and all(char in _BYTE_OF for char in piece):
            return bytes(_BYTE_OF[char] for char in piece)
        falls_back = "ByteFallback" in codec.decoders or not codec.decoders
        if falls_back and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return codec.decode([*self._sample, token])[len(codec.decode(self._sample)) :].encode()
