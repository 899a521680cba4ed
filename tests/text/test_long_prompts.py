"""A prompt far beyond the context is refused or trimmed without being tokenised whole."""

from dataclasses import replace

import pytest

from causeway import LLM, RequestError
from causeway.text import prompts, vocabulary
from causeway.text.prompts import Chat, Truncation
from testbed import tiny, tokenizers

TEXT = " ".join(f"word {n}, " for n in range(60_000))
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(6001)]
PROMPTS = {
    "text": TEXT,
    "one turn": Chat((SYSTEM, {"role": "user", "content": TEXT})),
    "many turns": Chat((SYSTEM, *TURNS)),
}


@pytest.fixture
def prompter(tmp_path):
    folder = tiny.random_model(tmp_path, tokenizers.byte_level(bos=True))
    return LLM(folder, max_context=200)._service.prompter


def watch(prompter):
    sizes, codec = [], prompter.vocabulary.codec
    prompter.vocabulary.codec = replace(
        codec, encode=lambda text: sizes.append(len(text)) or codec.encode(text)
    )
    return sizes


@pytest.mark.parametrize("kind", PROMPTS)
def test_it_is_refused_from_its_end_alone(prompter, kind):
    sizes = watch(prompter)
    with pytest.raises(RequestError, match=r"the prompt has about \d+ tokens"):
        prompter.encode(PROMPTS[kind], Truncation(199))
    assert sum(sizes) < 70_000


@pytest.mark.parametrize("kind", PROMPTS)
@pytest.mark.parametrize(
    "fit", [Truncation(199, "anything", 150), Truncation(199, "anything", 150, 90)]
)
@pytest.mark.slow
def test_it_is_trimmed_as_if_it_had_been_read_whole(prompter, monkeypatch, kind, fit):
    sizes = watch(prompter)
    trimmed = prompter.encode(PROMPTS[kind], fit).tokens
    assert max(sizes) < 70_000
    monkeypatch.setattr(vocabulary, "_LONG_TEXT", 2**40)
    monkeypatch.setattr(prompts, "_latest", lambda messages, _: messages)
    assert trimmed == prompter.encode(PROMPTS[kind], fit).tokens
