"""Text to token ids, and each token's bytes."""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Encoding

from causeway.checkpoint.tokenizer import TokenizerFiles
from causeway.errors import RequestError

_LONG_TEXT = 10_000  # characters
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, files: TokenizerFiles) -> None:
        self.tokenizer = files.tokenizer
        self._added = self.tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self.bos, self.eos = (
            self.tokenizer.token_to_id(files.named_tokens[name])
            if name in files.named_tokens
            else None
            for name in ("bos_token", "eos_token")
        )
        decoder = self.tokenizer.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": None}
        self._spell = self._speller(described.get("decoders", [described]))
        self._bytes: dict[int, bytes] = {}
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        sample = [token for token in self.encode("a", framed=False) if token not in self.special]
        spelt = b"".join(map(self.bytes_of, sample))
        self.opens_with_space = spelt == b" a" and self.tokenizer.decode(sample) == "a"

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """`framed` adds what the tokenizer puts around a text, such as BOS."""
        return list(self.encoding(text, framed).ids)

    def encoding(self, text: str, framed: bool = True) -> Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text holds half of a surrogate pair, {text[error.start]!r}, at character "
                f"{error.start}: send the whole character or remove it"
            ) from None
        if len(text) < _LONG_TEXT:
            return self.tokenizer.encode(text, add_special_tokens=framed)
        # Only the batch call lets other threads run meanwhile.
        return self.tokenizer.encode_batch([text], add_special_tokens=framed)[0]

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Nothing, if the tokenizer lacks it."""
        found = self._bytes.get(token)
        if found is None:
            piece = self.tokenizer.id_to_token(token) or ""
            found = piece.encode() if token in self.special else self._spell(token, piece)
            self._bytes[token] = found
        return found

    def text_of(self, token: int) -> str:
        """A token alone, for display. Part of a character shows as U+FFFD."""
        return self.bytes_of(token).decode(errors="replace")

    def _speller(self, steps: list[dict[str, Any]]) -> Callable[[int, str], bytes]:
        kinds = {step["type"] for step in steps}

        def byte_level(token: int, piece: str) -> bytes:
            if token in self._added or not all(char in _BYTE_OF for char in piece):
                return piece.encode()
            return bytes(_BYTE_OF[char] for char in piece)

        def in_context(token: int, piece: str) -> bytes:
            if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(piece)):
                return bytes.fromhex(byte[1])
            before = self.encode("a", framed=False)
            whole: str = self.tokenizer.decode([*before, token])
            return whole[len(self.tokenizer.decode(before)) :].encode()

        return byte_level if "ByteLevel" in kinds else in_context
