"""Token ids to text, one token at a time. Streamed and whole replies both come from here."""

import codecs
from collections.abc import Sequence

from causeway.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, continues: bool) -> None:
        """`continues` says that there is text before these tokens, so a first space is real."""
        self._vocabulary = vocabulary
        self._decoder = _Utf8Decoder(errors="replace")
        self._drop_space = vocabulary.opens_with_space and not continues

    def add(self, token: int) -> str:
        """The characters that this token completes. Special tokens have none."""
        if token in self._vocabulary.special:
            return ""
        data = self._vocabulary.bytes_of(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._decoder.decode(b"", final=True)


def decode(vocabulary: Vocabulary, tokens: Sequence[int]) -> str:
    detokenizer = Detokenizer(vocabulary, continues=False)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
