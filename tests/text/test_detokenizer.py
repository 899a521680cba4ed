import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from causeway.text.detokenizer import Detokenizer, decode
from causeway.text.vocabulary import Vocabulary
from testbed import tokenizers


@pytest.fixture(scope="module", params=[tokenizers.byte_level, tokenizers.sentencepiece])
def vocabulary(request, tmp_path_factory):
    folder = tokenizers.save(request.param(), tmp_path_factory.mktemp("tokenizer"))
    return Vocabulary(tokenizers.read(folder))


@given(text=st.text() | st.text(" \nthecat🦙龘한"))
@example(text="🦙 龘 한국어 <s> the")
def test_valid_text_decodes_as_the_tokenizer_does(vocabulary, text):
    tokens = vocabulary.encode(text)
    assert decode(vocabulary, tokens) == vocabulary.codec.decode(tokens)


@given(tokens=st.lists(st.integers(0, 400)))
def test_any_tokens_decode_as_their_bytes_do(vocabulary, tokens):
    detokenizer = Detokenizer(vocabulary, continues=True)
    streamed = "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
    data = b"".join(vocabulary.bytes_of(t) for t in tokens if t not in vocabulary.special)
    assert streamed == data.decode(errors="replace")


def test_a_character_arrives_once_and_whole(vocabulary):
    detokenizer = Detokenizer(vocabulary, continues=False)
    assert [piece for piece in map(detokenizer.add, vocabulary.encode("🦙")) if piece] == ["🦙"]
