"""Token ids to text, one token at a time. Streamed and whole replies both come from here."""

import codecs
from collections.abc import Collection, Sequence

import numpy as np

from causeway.text.vocabulary import Vocabulary

_LOOK_AHEAD = 32  # bytes that a tokenizer may have dropped or rewritten before a token
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self, vocabulary: Vocabulary, continues: bool, markers: Collection[str] = ()
    ) -> None:
        """`continues` means that text precedes these tokens, so a leading space is kept.

        `markers` are special tokens that are shown all the same.
        """
        self._markers = markers
        self._vocabulary = vocabulary
        self._decoder = _Utf8Decoder(errors="replace")
        self._drop_space = vocabulary.opens_with_space and not continues

    def add(self, token: int) -> str:
        """Return the characters that this token completes. Special tokens have none."""
        if (
            token in self._vocabulary.special
            and self._vocabulary.text_of(token) not in self._markers
        ):
            return ""
        data = self._vocabulary.bytes_of(token)
        if self._drop_space and data:
            data = data.removeprefix(b" ")
            self._drop_space = False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """Return U+FFFD if the tokens ended inside a character, or else nothing."""
        return self._decoder.decode(b"", final=True)


def decode(vocabulary: Vocabulary, tokens: Sequence[int], markers: Collection[str] = ()) -> str:
    detokenizer = Detokenizer(vocabulary, False, markers)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


def spans(vocabulary: Vocabulary, tokens: Sequence[int], text: str) -> list[tuple[int, int]]:
    """Return the range of characters in `text` that each of its tokens covers.

    Tokens that share a character each cover it. One that the tokenizer added covers none, and so
    does one whose text it normalised beyond recognition.
    """
    data = text.encode()
    begins = (np.frombuffer(data, np.uint8) & 0xC0) != 0x80
    begun = [0, *np.cumsum(begins).tolist()]  # characters that begin before each byte
    found = []
    at = 0
    for token in tokens:
        piece = vocabulary.bytes_of(token)
        if not data.startswith(piece, at):
            piece = piece.removeprefix(b" ")  # SentencePiece's opening space
        added = token in vocabulary.special and not data.startswith(piece, at)
        start = -1 if added else data.find(piece, at, at + len(piece) + _LOOK_AHEAD)
        if start < 0 or not piece:
            found.append((begun[at], begun[at]))
        else:
            at = start + len(piece)
            found.append((begun[start + 1] - 1, begun[at]))
    return found
