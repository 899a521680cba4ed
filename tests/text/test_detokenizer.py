import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from causeway.checkpoint.tokenizer import TokenizerFiles
from causeway.text.detokenizer import Detokenizer, decode
from causeway.text.vocabulary import Vocabulary
from tests.support import tokenizers

KINDS = pytest.mark.parametrize(
    "vocabulary",
    [
        Vocabulary(TokenizerFiles(make(), {}, {}))
        for make in (tokenizers.byte_level, tokenizers.sentencepiece)
    ],
    ids=["byte-level", "sentencepiece"],
)


@KINDS
@given(text=st.text() | st.text(" \nthecat🦙龘한"))
@example(text="🦙 龘 한국어 <s> the")
def test_valid_text_decodes_as_the_tokenizer_does(vocabulary, text):
    tokens = vocabulary.encode(text)
    assert decode(vocabulary, tokens) == vocabulary.tokenizer.decode(tokens)


@KINDS
@given(tokens=st.lists(st.integers(0, 400)))
def test_any_tokens_decode_as_their_bytes_do(vocabulary, tokens):
    detokenizer = Detokenizer(vocabulary, continues=True)
    streamed = "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
    data = b"".join(vocabulary.bytes_of(t) for t in tokens if t not in vocabulary.special)
    assert streamed == data.decode(errors="replace")


@KINDS
def test_a_character_arrives_once_and_whole(vocabulary):
    detokenizer = Detokenizer(vocabulary, continues=False)
    assert [piece for piece in map(detokenizer.add, vocabulary.encode("🦙")) if piece] == ["🦙"]
